"""precision="fp8": against its recipe, against fp64, and on inputs that strain its scales."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import QuantizedWeight, gmm, mlp, moe, nn, quantize
from layer_support import ACTIVATIONS, SIZES, TRACED_GATE, E, reference_moe, routing, weights
from support import (
    BF16,
    FP16,
    FP32,
    assert_same,
    capture,
    no_synchronisation,
    on_hopper,
    reference_gmm,
    set_rule,
    targets,
    with_gradients,
)

E4M3 = torch.float8_e4m3fn
each_backend = targets(("hopper", "cuda", BF16), ("torch", "cpu", BF16))
each_backend_and_type = targets(
    *(("hopper", "cuda", dtype) for dtype in (BF16, FP16)),
    *(("torch", "cpu", dtype) for dtype in (BF16, FP16, FP32)),
)
each_weight = pytest.mark.parametrize("kind", ["plain", "channels", "blocks"])


def rounded(x):
    """What each line stands for in FP8, in fp64."""
    peaks = F.pad(x.double().abs(), (0, 1), value=2.0**-100).amax(-1, keepdim=True)
    scales = (peaks / 448).log2().ceil().exp2()
    return (x / scales).float().to(E4M3).double() * scales


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.double().norm().clamp(min=1e-300)).item()


def as_kind(kind, weight):
    return weight if kind == "plain" else quantize(weight, "fp8", 128 if kind == "blocks" else None)


def in_fp8(target, function, *arguments, **options):
    return function(*arguments, precision="fp8", backend=target.backend, **options)


def layer(target, ids, **options):
    def run(x, w, up, down, up_bias=None, down_bias=None):
        biases = {"up_bias": up_bias, "down_bias": down_bias}
        return in_fp8(target, moe, x, ids, w, up, down, **biases, **options)

    return run


@each_backend_and_type
@given(
    st.lists(st.sampled_from([0, 1, 129]) | st.integers(0, 400), min_size=1, max_size=5),
    st.sampled_from([0, 1, 40, 128, 200, 704]),
    st.sampled_from([0, 1, 24, 136, 300]),
    st.sampled_from(["plain", "trans_b"]),
)
def test_edge_a_product_and_its_gradients_follow_the_recipe(target, sizes, k, n, mode):
    a, bias = target.randn(sum(sizes) + 3, k), target.randn(len(sizes), n, scale=0.1)
    b = target.randn(len(sizes), *((k, n) if mode == "plain" else (n, k)), scale=0.1)
    a[sum(sizes) :] = math.nan

    def ours(a, b, bias):
        return in_fp8(target, gmm, a, b, target.sizes(sizes), trans_b=mode != "plain", bias=bias)

    (y, grad_a, *rest), grad = with_gradients(ours, [a, b, bias])
    by_output = b.mT if mode == "plain" else b
    expected = reference_gmm(rounded(a), rounded(by_output), sizes, "trans_b", bias.double())
    assert error(y, expected) < 0.006
    expected = reference_gmm(rounded(grad), rounded(by_output.mT), sizes, "trans_b")
    assert error(grad_a, expected) < 0.006
    assert not y[sum(sizes) :].any()
    assert not grad_a[sum(sizes) :].any()
    usual = partial(gmm, batch_sizes=target.sizes(sizes), trans_b=mode != "plain")
    plain = with_gradients(lambda a, b, c: usual(a, b, bias=c), [a, b, bias], grad)[0]
    assert_same(rest, plain[2:])


@each_backend_and_type
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize(("n", "k"), [(704, 2880), (2880, 704), (24, 130)])
def test_edge_fp8_weights_are_used_with_their_own_scales(target, group_size, n, k):
    sizes, groups = [0, 1, 129], -(-k // 128) if group_size else 1
    values = (100 * target.randn(3, n, k).float()).clamp(-448, 448).to(E4M3)
    scales = 10 ** torch.empty(3, n, groups, device=target.device).uniform_(-5, -3)
    weight = QuantizedWeight(values, scales, format="fp8", group_size=group_size)
    a, run = target.randn(130, k), partial(in_fp8, target, gmm, trans_b=True)
    expected = reference_gmm(rounded(a), weight.dequantize(FP32).double(), sizes, "trans_b")
    assert error(run(a, weight, target.sizes(sizes)), expected) < 0.006
    assert error(run(a, weight, target.sizes(sizes), out_dtype=FP32), expected) < 0.004
    total = torch.ones_like(expected, dtype=FP32)
    run(a, weight, target.sizes(sizes), out=total, accumulate=True)
    assert error(total - 1, expected) < 0.004


@each_backend
@each_weight
@pytest.mark.parametrize(
    ("activation", "meaning", "ratio"), [ACTIVATIONS[i] for i in (2, 5, 8, -1)]
)
def test_the_layer_is_within_eight_percent_of_fp64(target, kind, activation, meaning, ratio):
    up, down, *biases = weights(target, ratio, hidden=264, intermediate=192)
    ids, w = routing(target, 300, 2)
    ours = layer(target, ids, activation=activation)
    inputs = [target.randn(300, 264), w, up, down, *(0.1 * x for x in biases)]
    exact, grad = with_gradients(
        lambda x, w, *rest: reference_moe(x, ids, w, *rest, activation=meaning),
        [x.double() for x in inputs],
    )
    if kind != "plain":
        ours = partial(
            lambda f, up, down, x, w, *c: f(x, w, up, down, *c),
            ours,
            as_kind(kind, up),
            as_kind(kind, down),
        )
        del inputs[2:4], exact[3:5]
    errors = list(map(error, with_gradients(ours, inputs, grad)[0], exact))
    assert max(errors) < 0.08
    assert errors[0] > 0.045  # so both operands of both products were rounded


@each_backend
@each_weight
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_precision_is_the_same_in_any_batch(target, kind, tokens):
    up, down = (as_kind(kind, w) for w in weights(target, hidden=264, intermediate=192)[:2])
    x, ids = target.randn(300, 264), torch.randint(E, (300, 2), device=target.device)
    w = torch.rand(300, 2, device=target.device)
    few = layer(target, ids[:tokens])(x[:tokens], w[:tokens], up, down)
    assert error(few, layer(target, ids)(x, w, up, down)[:tokens]) < 0.015


@each_backend
@each_weight
def test_zeros_and_tiny_scales_give_no_nan(target, kind):
    weight = torch.zeros(2, 256, 256, dtype=BF16, device=target.device)
    weight[0, 200, 3], weight[1] = 2, target.randn(256, 256, scale=1e-21)
    a = target.randn(8, 256)
    a[[1, 6]] = 0
    y = in_fp8(target, gmm, a, as_kind(kind, weight), target.sizes([4, 4]), trans_b=True)
    assert_same(y[:4].double(), rounded(a[:4]) @ weight[0].double().T)
    assert not y[6].any()
    assert error(y[4:], a[4:].double() @ weight[1].double().T) < 0.08


@each_backend
@pytest.mark.parametrize("size", [1e-8, 1e4])
def test_the_gradients_size_does_not_matter(target, size):
    ids, w = routing(target, 200, 2)
    inputs = [target.randn(200, 72), w, *weights(target)[:2]]

    def errors(grad):
        ours = with_gradients(layer(target, ids), inputs, grad)[0]
        usual = with_gradients(lambda x, w, *rest: moe(x, ids, w, *rest), inputs, grad)[0]
        return list(map(error, ours, usual))

    grad = torch.randn(200, 72, device=target.device)
    assert errors(grad * size) == pytest.approx(errors(grad), rel=0.15)


@each_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_gives_nan_and_reaches_no_other(target, bad):
    a, b = target.randn(131, 72), target.randn(E, 72, 40)
    run = partial(in_fp8, target, gmm, b=b, batch_sizes=target.sizes(SIZES))
    expected = run(a)
    a[7, 70], expected[7] = bad, math.nan
    torch.testing.assert_close(run(a), expected, rtol=0, atol=0, equal_nan=True)


@each_backend
def test_only_the_pre_activation_is_kept(target):
    ids, w = routing(target, 500, 2)
    inputs = [target.randn(500, 256), w, *weights(target, hidden=256, intermediate=256)[:2]]
    given, saved = {x.data_ptr() for x in (*inputs, ids)}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(target, ids)(*(x.requires_grad_() for x in inputs))
    kept = sum(x.nbytes for x in saved if x.data_ptr() not in given)
    assert 1 <= kept / (1000 * 512 * 2) <= 1.05


@each_backend
@each_weight
def test_compiled_it_gives_the_same(target, kind):
    up, down = (as_kind(kind, w) for w in weights(target, hidden=136, intermediate=64)[:2])
    torch.compiler.reset()

    def run(ids, x, w):
        return layer(target, ids, activation=TRACED_GATE)(x, w, up, down)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 50):
        ids, w = routing(target, tokens, 2)
        expected, grad = with_gradients(partial(run, ids), inputs := [target.randn(tokens, 136), w])
        assert_same(with_gradients(partial(compiled, ids), inputs, grad)[0], expected)


@on_hopper
@each_weight
def test_a_graph_follows_new_routing_and_nothing_synchronises(target, kind, steps):
    up, down = (as_kind(kind, w) for w in weights(target, hidden=136, intermediate=64)[:2])
    (ids, w), x = routing(target, 300, 2), target.randn(300, 136)
    run = partial(with_gradients, lambda x, w: layer(target, ids)(x, w, up, down), [x, w], x)
    graph, (results, _) = capture(run)
    assert {"hopper.fp8_activate", "hopper.fp8_product"} <= set(steps)
    for high in (E, 1):
        ids.copy_(torch.randint_like(ids, high))
        graph.replay()
        with no_synchronisation():
            expected = run()[0]
        assert_same(results, expected)


@on_hopper
@each_weight
def test_skipping_the_rows_of_dropped_slots_changes_no_bit(target, kind, steps, monkeypatch):
    up, down = (as_kind(kind, w) for w in weights(target, hidden=136, intermediate=64)[:2])
    (ids, w), x = routing(target, 9000, 2), target.randn(9000, 136)
    ids[torch.rand(ids.shape, device=ids.device) < 0.8] = -1

    def run():
        with torch.no_grad():
            served = layer(target, ids)(x, w, up, down)
        trained = with_gradients(lambda x, w: layer(target, ids)(x, w, up, down), [x, w], x)
        return [served, *trained[0]]

    listed = run()
    assert "spans" in steps
    set_rule(monkeypatch, "against_listing_routed_rows", lambda *_: "the test says so")
    assert_same(listed, run())


def test_the_modules_and_mlp_take_it():
    x, sizes = torch.randn(131, 72), torch.tensor(SIZES)
    linear, block = (
        nn.GroupedLinear(72, 40, E, precision="fp8"),
        nn.MoE(72, 40, E, 2, precision="fp8"),
    )
    up, down = block.experts.gate_up_proj, block.experts.down_proj
    usual = copy.deepcopy(block), copy.deepcopy(linear)
    usual[0].experts.precision = usual[1].precision = None
    for ours, plain in [
        (block(x), usual[0](x)),
        (linear(x, sizes), usual[1](x, sizes)),
        (mlp(x, up, down, sizes, precision="fp8"), mlp(x, up, down, sizes)),
        (mlp(x, up[0], down[0], precision="fp8"), mlp(x, up[0], down[0])),
    ]:
        assert 0.02 < error(ours, plain) < 0.08
    assert "precision='fp8'" in repr(block)
    assert "precision" not in repr(usual[0])


def test_refusals():
    a, b, sizes = torch.ones(4, 32), torch.ones(1, 32, 32), torch.tensor([4])
    for call, message in [
        (lambda: gmm(a, b, sizes, precision="fp4"), "precision is 'fp4'; expected 'fp8' or None"),
        (lambda: gmm(a, b, sizes, precision=["fp8"]), r"precision is \['fp8'\]"),
        (
            lambda: gmm(a, a, sizes, trans_a=True, precision="fp8"),
            "precision is given with trans_a",
        ),
        (lambda: mlp(a, b, quantize(b, "int8"), sizes, precision="fp8"), "but down is int8"),
        (lambda: nn.MoE(8, 8, 2, 1, precision="FP8"), "precision is 'FP8'"),
        (lambda: nn.GroupedLinear(8, 8, 2, precision=8), "precision is 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@targets(*(("hopper", "cuda", dtype) for dtype in (BF16, FP16)))
@pytest.mark.parametrize("kind", ["channels", "blocks"])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 30])
def test_one_token_follows_the_recipe_in_two_launches(target, kind, size, steps):
    up, down = (as_kind(kind, w) for w in weights(target, hidden=1160, intermediate=192)[:2])
    x, ids = size * target.randn(1, 1160), torch.tensor([[2, -1, 0]], device="cuda")
    w = torch.rand(1, 3, device="cuda") / max(size, 1e-3)
    found = moe(x, ids, w, up, down, precision="fp8")
    assert steps == ["few_slots.up", "few_slots.down"]
    # They do not round the pre-activation, so some of the activation's FP8 values differ.
    expected = moe(x, ids, w, up, down, precision="fp8", backend="torch")
    assert error(found, expected) < (0.035 if size > 1 else 0.025)


@on_hopper
@pytest.mark.parametrize(("n", "k"), [(40, 70_001), (9000, 24), (2100, 2100)])
def test_lines_longer_than_a_block_holds_follow_the_recipe(target, n, k):
    a, b, grad = target.randn(5, k), target.randn(2, n, k, scale=0.1), torch.ones(5, n).cuda()
    a[1, -1], a[2, 0], b[0, -1, -1], b[1, 0, 0] = 300, -70, 9, 9
    run = partial(gmm, b=b, batch_sizes=target.sizes([2, 3]), trans_b=True, precision="fp8")
    ours, right = (
        with_gradients(partial(run, backend=x), [a], grad)[0] for x in ("hopper", "torch")
    )
    assert max(map(error, ours, right)) < 0.015


@each_backend
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("k", [512, 7168, 16_384])
@pytest.mark.parametrize("data", ["positive", "negative", "after a giant", "of every size"])
def test_sums_of_one_sign_are_within_two_percent(target, group_size, k, data):
    """A giant comes first in each 128. Beside it, the MMAs cut off all of the other terms."""
    a, b = (1 + torch.rand(*shape, device=target.device) for shape in [(300, k), (2, 72, k)])
    if data == "after a giant":
        a.fill_(1.875)[:, ::128], b.fill_(1)[..., ::128] = 128, 128
    elif data == "of every size":
        a, b = ((3 * torch.randn_like(x)).exp() for x in (a, b))
    a, weight = (-a if data == "negative" else a).to(BF16), quantize(b, "fp8", group_size)
    y = in_fp8(target, gmm, a, weight, target.sizes([259, 41]), trans_b=True, out_dtype=FP32)
    exact = reference_gmm(rounded(a), weight.dequantize(FP32).double(), [259, 41], "trans_b")
    assert (y / exact - 1).abs().max() < (0.02 if data == "after a giant" else 0.005)
