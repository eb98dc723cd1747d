"""The dense mlp's fused training step on sm_90."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from grouped_gemm import mlp
from layer_support import ACTIVATIONS, reference_mlp, weights
from support import (
    assert_matches,
    assert_same,
    capture,
    each_gpu_backend,
    no_synchronisation,
    on_hopper,
    on_hopper_in_both_types,
    saving_in_another_layout,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("large")
each_kind = pytest.mark.parametrize(
    ("activation", "meaning", "ratio"), [ACTIVATIONS[i] for i in (3, 5)]
)


def ours(x, up, down, up_bias=None, down_bias=None, activation="swiglu"):
    return mlp(x, up, down, up_bias=up_bias, down_bias=down_bias, activation=activation)


def layer(target, rows=100, ratio=2, hidden=72, intermediate=40):
    return [target.randn(rows, hidden), *weights(target, ratio, (), hidden, intermediate)]


def assert_right(inputs, activation, meaning):
    assert_matches(
        partial(ours, activation=activation), partial(reference_mlp, activation=meaning), inputs
    )


@on_hopper_in_both_types
@pytest.mark.parametrize(("activation", "meaning", "ratio"), ACTIVATIONS[:-2])
def test_edge_each_activation(target, activation, meaning, ratio):
    up, down, up_bias, down_bias = weights(target, ratio, (), hidden=136, intermediate=200)
    inputs = [target.randn(2, 203, 136), up, down[:72], up_bias, down_bias[:72]]
    assert_right(inputs, activation, meaning)


@on_hopper
@each_kind
@pytest.mark.parametrize("rows", [1, 129, 257, 513, 1025, 2049, 70_001])  # each plan of the sums
def test_any_number_of_rows(target, activation, meaning, ratio, rows):
    assert_right(layer(target, rows, ratio), activation, meaning)


@on_hopper
@pytest.mark.parametrize(("hidden", "fused"), [(72, True), (70, False)])
def test_it_takes_whole_vectors_and_leaves_the_rest(target, hidden, fused, steps):
    x, up, down, *_ = layer(target, hidden=hidden)
    inputs = [x.requires_grad_(), up, down[:64]]
    ours(*inputs).backward(target.randn(100, 64))
    assert any(name.startswith("torch.") for name in steps) != fused
    assert_matches(ours, reference_mlp, inputs)


@on_hopper
@each_kind
@pytest.mark.parametrize(
    "lay_out",
    [
        pytest.param(lambda x: x.t().contiguous().t(), id="transposed"),
        pytest.param(lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]], id="apart"),
        pytest.param(lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1], id="unaligned"),
        pytest.param(lambda x: torch.stack([x, x], -1)[..., 0], id="spread"),
        pytest.param(lambda x: x[:1].expand_as(x), id="broadcast"),
        pytest.param(lambda x: torch.cat([x.t()] * 2, -1)[..., : len(x)].t(), id="columns apart"),
        pytest.param(lambda x: torch.stack([x.t()] * 2, -1)[..., 0].t(), id="columns spread"),
    ],
)
def test_any_layout(target, activation, meaning, ratio, lay_out):
    inputs = [lay_out(x) for x in layer(target, 101, ratio)]
    grad, function = lay_out(target.randn(101, 72)), partial(ours, activation=activation)
    actual, _ = with_gradients(function, inputs, grad)
    expected, _ = with_gradients(function, [x.contiguous() for x in inputs], grad.contiguous())
    for x, y in zip(actual, expected, strict=True):
        assert (x - y).float().norm() <= 0.01 * y.float().norm()
    for weight, gradient in zip(inputs[1:3], actual[2:4], strict=True):
        assert gradient.T.is_contiguous() == (0 < weight.stride(0) < weight.stride(1))


@on_hopper
@each_kind
def test_any_inputs_may_be_frozen(target, activation, meaning, ratio):
    inputs, function = layer(target, ratio=ratio), partial(ours, activation=activation)
    (_, *expected), grad = with_gradients(function, inputs)
    for needs in list(itertools.product([True, False], repeat=5))[:-1]:
        leaves = [x.detach().requires_grad_(n) for x, n in zip(inputs, needs, strict=True)]
        function(*leaves).backward(grad)
        wanted = [x if needed else None for x, needed in zip(expected, needs, strict=True)]
        assert_same([x.grad for x in leaves], wanted)


@on_hopper
@pytest.mark.parametrize("index", range(4))
def test_it_has_a_second_derivative(target, index):
    def gradient(function):
        def result(x, up, down, up_bias, grad):
            inputs = x, up, down, up_bias
            return torch.autograd.grad(function(*inputs), inputs[index], grad, create_graph=True)[0]

        return result

    inputs = [*layer(target)[:4], target.randn(100, 72)]
    assert_matches(gradient(ours), gradient(reference_mlp), inputs)


@on_hopper
def test_a_step_does_not_synchronise_and_replays_from_a_graph(target):
    inputs, grad = layer(target, 3000, 1), target.randn(3000, 72)
    step = partial(with_gradients, partial(ours, activation="gelu"), inputs, grad)
    graph, (replayed, _) = capture(step)
    for x in (*inputs, grad):
        x.normal_()
    graph.replay()
    with no_synchronisation():
        expected, _ = step()
    assert_same(replayed, expected)


@on_hopper
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_dispatch_mode_in_either_pass_changes_nothing(target, watched):
    inputs = [x.requires_grad_() for x in layer(target)]
    expected, grad = with_gradients(ours, inputs)
    with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
        out = ours(*inputs)
    with FlopCounterMode(display=False) if watched == "backward" else nullcontext():
        assert_same([out, *torch.autograd.grad(out, inputs, grad)], expected)


@on_hopper
def test_checkpointing_and_offloading_change_nothing(target):
    x, up, *rest = layer(target)
    inputs = [x, up.T.contiguous().T, *rest]
    expected, grad = with_gradients(ours, inputs)
    recomputed = partial(checkpoint, ours, use_reentrant=False)
    assert_same(with_gradients(recomputed, inputs, grad)[0], expected)
    with torch.autograd.graph.save_on_cpu():
        assert_same(with_gradients(ours, inputs, grad)[0], expected)


@on_hopper
def test_a_hook_may_give_saved_tensors_back_in_another_layout(target):
    inputs = layer(target)
    expected, grad = with_gradients(ours, inputs)
    with saving_in_another_layout():
        assert_same(with_gradients(ours, inputs, grad)[0], expected)


@each_gpu_backend
@each_kind
@pytest.mark.parametrize("frozen", [False, True])
def test_a_forced_backend_writes_the_biases_gradients(target, activation, meaning, ratio, frozen):
    x, up, down, *biases = layer(target, 300, ratio, hidden=64, intermediate=4096)

    def forced(x, up, up_bias, down_bias, own=down):
        named = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation}
        return mlp(x, up, own, **named, backend=target.backend)

    def reference(x, up, up_bias, down_bias, own=down):
        return reference_mlp(x, up, own.to(x.dtype), up_bias, down_bias, meaning)

    assert_matches(forced, reference, [x, up, *biases, *[down] * (not frozen)])
