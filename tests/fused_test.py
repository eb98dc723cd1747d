"""What is particular to the fused mlp and moe. layer_test.py holds them to the common contract."""

import copy
import ctypes
import math

import pytest
import torch

from grouped_gemm import Activation, mlp, nn
from grouped_gemm.dispatch import fused, hopper
from grouped_gemm.functional import _fused
from grouped_gemm.functional._routing import sort_slots
from layer_support import ACTIVATIONS, E, keywords, reference_moe, routed, routing, swiglu, weights
from support import (
    assert_matches,
    assert_same,
    capture,
    on_hopper,
    on_hopper_in_both_types,
    reference_gmm,
    with_gradients,
)

NAMED = [entry for entry in ACTIVATIONS if isinstance(entry[0], str | Activation)]
each_gathering = pytest.mark.parametrize("in_load", [False, True])


@pytest.fixture
def launches(monkeypatch):
    """The names of the Hopper products that run."""
    names, launch = [], hopper.launch
    monkeypatch.setattr(hopper, "launch", lambda n, *a, **k: names.append(n) or launch(n, *a, **k))
    return names


def gather_everywhere(monkeypatch, in_load):
    monkeypatch.setattr(fused, "gathering", lambda *_: fused.Gathering(in_load, in_load, in_load))


def transposed(weight):
    return weight.mT.contiguous().mT


@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
def test_the_cxx_activation_is_the_python_one(host_code, activation, meaning, ratio):
    named = Activation(activation) if isinstance(activation, str) else activation
    special = torch.tensor([0, 1.5, -1.5, 100, -100])
    x, up = (torch.cat([3 * torch.randn(200), special]) for _ in range(2))
    x = torch.cat([x, torch.tensor([math.nan])])
    up = torch.cat([up, torch.ones(1)])
    actual = torch.empty(3, len(x))
    function, gate, *numbers = fused.encode(*named._parts())
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in (x, up, actual))
    host_code.activate(function, gate, *map(ctypes.c_float, numbers), len(x), *pointers)

    def python(x, up):
        pair = [up, x] if named.order == "up_first" else [x, up]
        return named(torch.stack(pair, -1))[:, 0]

    # At the limit itself we pass the gradient on, which torch's clamp does only up to 2.13.
    inside = [t.double() * (1 - 1e-12) for t in (x, up)]
    expected, _ = with_gradients(python, inside, torch.ones_like(x))
    count = 3 if named.gated else 2
    torch.testing.assert_close(
        actual[:count, :-1], torch.stack(expected)[:count, :-1].float(), rtol=1e-4, atol=1e-5
    )
    assert actual[0, -1].isnan()


@on_hopper
@each_gathering
@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
def test_edge_each_activation(target, activation, meaning, ratio, in_load, monkeypatch, launches):
    gather_everywhere(monkeypatch, in_load)
    ids, w = routing(target, 300, 3)
    parameters = weights(target, ratio, hidden=136, intermediate=200)
    assert_matches(
        routed(target, ids, activation=activation),
        lambda x, *rest: reference_moe(x, ids, *rest, activation=meaning),
        [target.randn(300, 136), w, *parameters[:3]],
    )
    assert {"activate", "differentiate"} <= set(launches)


@on_hopper_in_both_types
@each_gathering
@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(1, 64, 8), (1500, 584, 328)])
def test_edge_shapes_and_layouts(
    target, in_load, layout, tokens, hidden, intermediate, monkeypatch
):
    gather_everywhere(monkeypatch, in_load)
    ids, w = routing(target, tokens, 4)
    up, down = map(layout, weights(target, hidden=hidden, intermediate=intermediate)[:2])
    inputs = [target.randn(tokens, hidden + 8)[:, 8:], w, up, down]
    if tokens > 1:  # a handful of values is too few to compare errors on
        assert_matches(routed(target, ids), lambda x, *rest: reference_moe(x, ids, *rest), inputs)
    actual, grad = with_gradients(routed(target, ids), inputs)
    composed, _ = with_gradients(routed(target, ids, activation=swiglu), inputs, grad)
    for ours, theirs in zip(actual, composed, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03 * theirs.abs().max().item())
    assert [x.stride() for x in actual[3:]] == [up.stride(), down.stride()]


@on_hopper
def test_mlp_at_every_tile_width_with_row_weights(target):
    sizes = [*range(1, 290, 29), 0, 1000]
    rows = sum(sizes) + 40

    def ours(x, w, *rest):
        return mlp(x, batch_sizes=target.sizes(sizes), row_weights=w, **keywords(target, *rest))

    def reference(x, w, up, down):
        hidden = swiglu(reference_gmm(x, up, sizes, "trans_b"))
        return reference_gmm(hidden, down, sizes, "trans_b") * w[:, None]

    parameters = weights(target, experts=(len(sizes),), hidden=264, intermediate=136)[:2]
    assert_matches(ours, reference, [target.randn(rows, 264), target.randn(rows), *parameters])


@on_hopper
def test_gathering_in_the_load_gives_a_passes_bits_on_a_full_gpu(target, monkeypatch):
    ids = torch.randint(64, (8192, 4), device="cuda")
    parameters = weights(target, experts=(64,), hidden=1024, intermediate=256)[:2]
    inputs = [target.randn(8192, 1024), torch.rand(8192, 4, device="cuda"), *parameters]
    gather_everywhere(monkeypatch, False)
    expected, grad = with_gradients(routed(target, ids), inputs)
    gather_everywhere(monkeypatch, True)
    for _ in range(50):
        assert all(map(torch.equal, with_gradients(routed(target, ids), inputs, grad)[0], expected))


@on_hopper
@pytest.mark.parametrize(
    ("needed", "products"),
    [
        (0, ["differentiate", "gmm"]),
        (1, ["differentiate", "gmm"]),  # the second is the bias's share
        (2, ["differentiate", "gmm"]),
        (3, ["gmm"]),
        (4, ["differentiate", "gmm"]),
        (5, ["gmm"]),
    ],
)
def test_frozen_inputs_skip_their_products(target, needed, products, launches):
    ids, w = routing(target, 100, 2)
    inputs = [target.randn(100, 72), w, *weights(target)]
    (_, *expected), grad = with_gradients(routed(target, ids), inputs)
    inputs[needed].requires_grad_()
    out = routed(target, ids)(*inputs)
    launches.clear()
    out.backward(grad)
    assert launches == products
    scale = expected[needed].abs().max().item()
    torch.testing.assert_close(inputs[needed].grad, expected[needed], rtol=0, atol=0.02 * scale)


@on_hopper
def test_keeps_only_the_pre_activation_and_the_routing(target):
    ids, w = routing(target, 4096, 4)
    inputs = [target.randn(4096, 512), w, *weights(target, hidden=512, intermediate=256)[:2]]
    pre = 4096 * 4 * 512 * 2

    def held():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out = routed(target, ids)(*(x.requires_grad_() for x in inputs))
        return (
            torch.cuda.memory_allocated() - before - out.nbytes,
            torch.cuda.max_memory_allocated(),
        )

    kept, peak = held()
    with torch.no_grad():
        nothing, lower_peak = held()
    assert pre <= kept <= 1.05 * pre
    assert nothing == 0
    assert lower_peak <= peak - pre


@on_hopper
@pytest.mark.parametrize("with_routing", [False, True])
def test_opcheck(target, with_routing):
    ids, w = routing(target, 30, 2)
    slots, rows, sizes = sort_slots(ids, E, None)
    up, down, *biases = weights(target)
    x, w = (target.randn(30, 72), w) if with_routing else (target.randn(60, 72), w.flatten())
    leaves = [t.requires_grad_() for t in (x, transposed(up), down, *biases, w)]
    moves = (slots, rows) if with_routing else (None, None)
    options = ("swiglu", "interleaved", 1.702, 7.0, 1.0)
    torch.library.opcheck(_fused.forward.op, (True, *leaves, sizes, *moves, *options))


@on_hopper
def test_a_training_step_replays_from_a_graph_with_new_routing(target):
    layer = nn.MoE(64, 32, 8, 2, device="cuda", dtype=target.dtype)
    x = target.randn(500, 64)

    def stepper(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            y, aux = module(x, return_aux=True)
            (y.float().square().sum() / 50 + aux.load_balancing_loss).backward()
            optimizer.step()
            return aux.tokens_per_expert

        return step

    graph, load = capture(stepper(layer))
    twin, loads = copy.deepcopy(layer), set()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(load, stepper(twin)())
        assert_same(layer.state_dict(), twin.state_dict())
        loads.add(tuple(load.tolist()))
    assert len(loads) == 3
