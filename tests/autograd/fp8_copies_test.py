"""keep_fp8_weights: each weight is cast once within it, and never stale outside it."""

import contextlib
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.checkpoint import checkpoint

from grouped_gemm import keep_fp8_weights, nn
from grouped_gemm.autograd import _fp8_copies
from layer_support import TRACED_GATE
from support import BF16, FP32, assert_same, capture, on_hopper, targets

each_backend = targets(("hopper", "cuda", BF16), ("torch", "cpu", BF16))


def make(target, dtype=BF16, **options):
    options |= {"precision": "fp8", "device": target.device, "dtype": dtype}
    return nn.MoE(72, 32, 4, 2, **{"activation": TRACED_GATE} | options)


def casts(steps):
    count = sum(name.endswith("cast_weight") for name in steps)
    steps.clear()
    return count


def train_step(module, run, batches, scope):
    module.zero_grad()
    with scope():
        for x in batches:
            run(x.detach().requires_grad_()).float().square().sum().backward()
    return [p.grad.clone() for p in module.parameters()]


def autocast(module, x):
    with torch.autocast(x.device.type, BF16):
        return module(x)


@each_backend
@pytest.mark.parametrize("way", ["eager", "autocast", "checkpoint", "both", "compiled"])
@pytest.mark.parametrize("activation", [TRACED_GATE, torch.tanh])
def test_each_weight_is_cast_once_in_each_direction(target, way, activation, steps):
    module = make(target, FP32 if way in ("autocast", "both") else BF16, activation=activation)
    torch.compiler.reset()
    run = {
        "autocast": partial(autocast, module),
        "checkpoint": partial(checkpoint, module, use_reentrant=False),
        "both": partial(checkpoint, autocast, module, use_reentrant=False),
        "compiled": torch.compile(module, fullgraph=True, backend="aot_eager"),
    }.get(way, module)
    step = partial(train_step, module, run, target.randn(3, 20, 72))
    for _ in range(2):
        expected = step(contextlib.nullcontext)
        assert casts(steps) >= 12
        assert_same(step(keep_fp8_weights), expected)
        # Compiled code hands the backward pass views that no longer know their parameter.
        assert casts(steps) == (8 if way == "compiled" and callable(activation) else 4)
        for parameter in module.parameters():
            parameter.data.mul_(1.3)  # which, like a fused optimiser, leaves no mark


@each_backend
def test_a_change_that_torch_sees_is_followed_even_within(target):
    module, x = make(target), target.randn(20, 72)
    with torch.no_grad():
        with keep_fp8_weights():
            module(x)
            module.experts.down_proj.neg_()
            found = module(x)
        assert_same(found, module(x))


@each_backend
def test_an_optimisers_step_is_followed_even_within(target, steps):
    x, results = target.randn(20, 72), []
    for scope in (contextlib.nullcontext, keep_fp8_weights):
        torch.manual_seed(0)
        module = make(target)
        optimizer = torch.optim.AdamW(module.parameters(), 0.01, fused=True)
        steps.clear()
        with scope():
            for _ in range(3):
                train_step(module, module, [x, x], contextlib.nullcontext)
                optimizer.step()
            results.append(module(x))
    assert_same(*results)
    assert casts(steps) == 3 * 4 + 2
    assert not _global_optimizer_post_hooks


@each_backend
def test_layers_that_take_turns_at_one_address_keep_their_own(target):
    first, second, x = make(target), make(target), target.randn(20, 72)
    with torch.no_grad():
        expected, values = [first(x), second(x)], []
        room = torch.empty_like(first.experts.down_proj)
        for module in (first, second):
            values.append(module.experts.down_proj.data)
            module.experts.down_proj.data = room
        with keep_fp8_weights():
            for index in (0, 1, 0, 1):
                room.data.copy_(values[index])
                assert_same((first, second)[index](x), expected[index])


def test_it_reaches_a_backward_pass_on_another_thread_and_nothing_else_there(steps):
    def elsewhere(function):
        (thread := threading.Thread(target=function)).start()
        thread.join()

    module, other = (nn.MoE(72, 32, 4, 2, precision="fp8") for _ in range(2))
    x = torch.randn(20, 72, requires_grad=True)
    with keep_fp8_weights():
        for _ in range(2):
            elsewhere(checkpoint(autocast, module, x, use_reentrant=False).sum().backward)
        assert casts(steps) == 4
        elsewhere(lambda: autocast(module, x))
        assert casts(steps) == 2
        for _ in range(2):
            elsewhere(lambda: other(x).sum().backward())
        assert casts(steps) == 8


def test_scopes_nest_and_the_outermost_drops_the_copies_even_on_an_error(steps):
    module, x, made = nn.MoE(72, 32, 4, 2, precision="fp8"), torch.randn(20, 72), []

    def fail():
        with keep_fp8_weights():
            with keep_fp8_weights():
                module(x)
            module(x)
            for uses in _fp8_copies.scopes[0].copies.values():
                made.extend(weakref.ref(copy[0]) for _, copy in uses.values())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    gc.collect()
    assert casts(steps) == 2
    assert [copy() for copy in made] == [None, None]


@on_hopper
@pytest.mark.parametrize("inside", [False, True])
def test_a_graph_casts_anew_on_each_replay(target, inside):
    module, x = make(target).requires_grad_(False), target.randn(20, 72)

    def twice():
        with keep_fp8_weights() if inside else contextlib.nullcontext():
            return module(module(x))

    with contextlib.nullcontext() if inside else keep_fp8_weights():
        graph, y = capture(twice)
    module.experts.down_proj.data.mul_(1.3)
    graph.replay()
    assert_same(y, module(module(x)))
