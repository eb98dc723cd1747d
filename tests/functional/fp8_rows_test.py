"""Rows that arrive in FP8, with their scales, as dispatchers send them."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from grouped_gemm import gmm, keep_fp8_weights, mlp, moe, quantize
from grouped_gemm.backends import fp8
from grouped_gemm.quant.formats import cast_lines
from layer_support import SIZES, E, assert_near, keywords, reference_moe, routing, swiglu, weights
from support import (
    BF16,
    FP16,
    FP32,
    Target,
    assert_same,
    capture,
    each_backend,
    each_backend_and_type,
    each_device,
    each_kernel,
    no_synchronisation,
    reference_gmm,
)

E4M3, E8M0 = torch.float8_e4m3fn, getattr(torch, "float8_e8m0fnu", None)
CPU = Target("torch", "cpu", BF16)
M, K = sum(SIZES), 264  # two whole spans of 128, and a short one


def arrive(target, *shape, kind="spans"):
    """Rows, their scales, and the numbers that they stand for in fp64."""
    *leading, depth = shape
    rows = (torch.randn(shape, device=target.device) * 64).clamp(-448, 448).to(E4M3)
    count = 1 if kind in ("rows", "a column") else math.ceil(depth / 128)
    scales = 2 ** (torch.rand(*leading, count, device=target.device) * 3 - 8)
    if kind == "e8m0":
        scales = scales.to(E8M0 or pytest.skip("this torch has no e8m0"))
    elif kind == "bf16":
        scales = scales.to(BF16)
    if kind in ("by column", "e8m0"):  # with room after each column, as for TMA
        room = torch.empty(
            *leading[:-1], count, leading[-1] + 5, dtype=scales.dtype, device=rows.device
        )
        scales = room.mT[..., : leading[-1], :].copy_(scales)
    each = scales.double().repeat_interleave(depth if count == 1 else 128, -1)[..., :depth]
    return rows, scales[..., 0] if kind == "rows" else scales, rows.double() * each


each_kind = pytest.mark.parametrize(
    "kind", ["rows", "a column", "spans", "by column", "bf16", "e8m0"]
)


@each_backend_and_type
@each_kind
def test_a_product(target, kind):
    a, scales, exact = arrive(target, M + 3, K, kind=kind)
    b, bias = target.randn(E, K, 24), target.randn(E, 24)
    y = gmm(a, b, target.sizes(SIZES), a_scales=scales, bias=bias, backend=target.backend)
    assert y.dtype == target.dtype
    assert_near([y], [reference_gmm(exact, b.double(), SIZES, bias=bias.double())])


@pytest.mark.parametrize("shape", [(5, 1), (5, 127), (5, 128), (5, 129), (5, 256), (0, K), (5, 0)])
def test_each_value_gets_its_own_scale(shape):
    a, scales, exact = arrive(CPU, *shape)
    identity = torch.eye(shape[1], dtype=torch.float64)[None]
    assert_same([gmm(a, identity, torch.tensor(shape[:1]), a_scales=scales)], [exact])


@each_backend
@each_kind
@pytest.mark.parametrize("activation", ["swiglu", swiglu])
def test_the_layer(target, kind, activation):
    x, scales, exact = arrive(target, 2, 9, K, kind=kind)
    (ids, w), parameters = routing(target, 2, 9, 2), weights(target, hidden=K)
    y = moe(x, ids, w, x_scales=scales, activation=activation, **keywords(target, *parameters))
    assert y.dtype == target.dtype
    assert_near([y], [reference_moe(exact, ids, w, *(p.double() for p in parameters))])


@each_backend
@pytest.mark.parametrize("activation", ["swiglu", swiglu])
@pytest.mark.parametrize("layout", ["capacity", "starts", "dense"])
def test_every_row_layout(target, layout, activation):
    """The first is DeepEP's low-latency mode. Unused rows and their scales hold NaN."""
    x, scales, exact = arrive(target, E, 96, K, kind="by column")
    sizes, parameters = target.sizes(SIZES), weights(target, hidden=K)
    rows = {"batch_sizes": sizes}
    if layout == "dense":
        rows, parameters = {}, [p[0] for p in parameters]
    else:
        unused = torch.arange(96, device=target.device) >= sizes[:, None]
        x.view(torch.uint8)[unused], scales[unused] = 0x7F, math.nan
    if layout == "starts":
        x, scales, exact = (each.flatten(0, 1) for each in (x, scales, exact))
        rows["starts"] = target.sizes([0, 96, 192, 288])
    run = partial(mlp, **rows, activation=activation, **keywords(target, *parameters))
    expected = run(exact.to(target.dtype))
    assert_near([run(x, x_scales=scales)], [expected])
    out = torch.full_like(expected, math.nan)
    assert_near([run(x, x_scales=scales, out=out), out], [expected] * 2)


@each_device
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("activation", ["relu", F.relu])
def test_they_are_never_rounded_to_fp8_again(device, tokens, activation):
    """With scales that are no powers of two, that would cost over 2%. `down` passes the sums on."""
    target = CPU._replace(device=device)
    x, scales, exact = arrive(target, tokens, K)
    up = quantize(target.randn(1, 64, K), "fp8")
    expected = F.relu(exact @ up.dequantize(FP32)[0].double().T)
    options = {"activation": activation, "precision": "fp8"}
    y = gmm(x, up, target.sizes([tokens]), trans_b=True, a_scales=scales, **options)
    assert_near([y], [expected])

    # One value in each row, times a power of two: the down product's cast then changes nothing.
    x, scales = torch.zeros_like(x.float()), torch.full_like(scales, 1.0625)
    x[:, 0] = 1
    up, down = (torch.zeros(1, *shape, device=x.device) for shape in [(64, K), (K, 64)])
    up[0, 0, 0], down[0, 0, 0] = 1, 1
    bias = target.randn(1, 64).fill_(-1)
    ids, w = target.sizes([[0]] * tokens), torch.ones(tokens, 1, device=x.device)
    stacks = quantize(up, "fp8"), quantize(down, "fp8")
    y = moe(x.to(E4M3), ids, w, *stacks, x_scales=scales, up_bias=bias, **options)
    assert (y[:, 0] == 0.0625).all()


@each_device
@each_kind
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_an_fp8_product_takes_them_as_they_are(device, kind, group_size, activation, steps):
    target, sizes = CPU._replace(device=device), [400, 0, 33, 192]
    x, scales, exact = arrive(target, E, 400, K, kind=kind)
    up = quantize(target.randn(E, 144, K, scale=0.1), "fp8", group_size)
    options = {"activation": activation, "precision": "fp8", "zero_unused": False}
    y = gmm(x, up, target.sizes(sizes), trans_b=True, a_scales=scales, **options)
    assert "fp8.widen_rows" not in steps
    for result, rows, weight, size in zip(y, exact, up.dequantize(FP32), sizes, strict=True):
        expected = rows[:size] @ weight.double().T
        assert_near([result[:size]], [swiglu(expected) if activation else expected])


@each_device
@pytest.mark.parametrize("tokens", [40, 700])
@pytest.mark.parametrize("spans", [1, 3])
@pytest.mark.parametrize("intermediate", [64, 640])
def test_rows_that_were_cast_outside_give_the_same_layer(device, tokens, spans, intermediate):
    target = CPU._replace(device=device)
    x, (ids, w) = target.randn(tokens, K), routing(target, tokens, 2)
    stacks = weights(target, hidden=K, intermediate=intermediate)[:2]
    rows, scales = cast_lines(x)
    y = moe(rows, ids, w, *stacks, x_scales=scales.expand(-1, spans), precision="fp8")
    assert_same(y, moe(x, ids, w, *stacks, precision="fp8"))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8"])
@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ({}, BF16),
        ({"bias": torch.zeros(E, 64, dtype=FP16)}, FP16),
        ({"out": torch.empty(M, 64, dtype=FP16)}, FP16),
        ({"out": torch.empty(M, 64)}, FP32),
        ({"out_dtype": FP32}, FP32),
    ],
)
def test_the_results_type_over_quantised_weights(format, given, dtype):
    (a, scales, exact), b = arrive(CPU, M, 256), quantize(CPU.randn(E, 64, 256), format)
    y = gmm(a, b, CPU.sizes(SIZES), trans_b=True, a_scales=scales, **given)
    assert y.dtype == dtype
    assert_near([y], [reference_gmm(exact, b.dequantize(FP32).double(), SIZES, "trans_b")])


def test_autocast_sets_the_type_through_the_weights():
    (x, scales, _), (ids, w) = arrive(CPU, 9, K), routing(CPU, 9, 2)
    up, down = weights(Target("torch", "cpu", FP32), hidden=K)[:2]
    with torch.autocast("cpu", FP16):
        y = moe(x, ids, w, up, down, x_scales=scales)
    assert_same([y], [moe(x, ids, w, up.half(), down.half(), x_scales=scales)])


def test_a_scope_keeps_the_copies_of_both_weights(monkeypatch):
    (x, scales, _), (ids, w) = arrive(CPU, 9, K), routing(CPU, 9, 2)
    up, down = map(torch.nn.Parameter, weights(CPU, hidden=K)[:2])
    cast, shapes = fp8._cast_weight, []
    monkeypatch.setattr(fp8, "_cast_weight", lambda *x: (shapes.append(x[0].shape), cast(*x)))
    with torch.no_grad(), keep_fp8_weights():
        first, second = (moe(x, ids, w, up, down, x_scales=scales, precision="fp8") for _ in "12")
    assert shapes == [up.shape, down.shape]
    assert_same([first], [second])


@each_backend
def test_it_compiles_whole(target):
    parameters = weights(target, hidden=K)

    def run(x, scales, ids, w, sizes):
        y = moe(x, ids, w, x_scales=scales, **keywords(target, *parameters))
        return y + 1, gmm(x, parameters[0], sizes, trans_b=True, a_scales=scales) + 1

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 20):
        x, scales, _ = arrive(target, tokens, K, kind="by column")
        inputs = x, scales, *routing(target, tokens, 2), target.sizes([2, 0, 1, tokens - 3])
        assert_same(compiled(*inputs), run(*inputs))
    on_meta = [each.to("meta") for each in (*inputs[:4], *parameters[:2])]
    assert moe(on_meta[0], *on_meta[2:], x_scales=on_meta[1]).dtype == target.dtype


@each_kernel
def test_a_graph_replays_with_new_rows(target):
    (x, scales, _), (ids, w) = arrive(target, 40, K), routing(target, 40, 2)
    run = partial(moe, x, ids, w, x_scales=scales, **keywords(target, *weights(target, hidden=K)))
    graph, y = capture(run)
    for old, new in zip((x, scales), arrive(target, 40, K), strict=False):
        old.copy_(new)
    graph.replay()
    with no_synchronisation():
        expected = run()
    assert_same([y], [expected])


@pytest.mark.parametrize("activation", ["swiglu", swiglu])
@pytest.mark.parametrize("name", ["x", "x_scales", "expert_weights", "up", "down_bias"])
def test_a_gradient_is_refused_by_name(name, activation):
    (x, scales, _), (ids, w) = arrive(CPU, 9, K), routing(CPU, 9, 2)
    given = {"x": x, "x_scales": scales, "expert_weights": w}
    given |= keywords(CPU, *weights(CPU, hidden=K))
    given[name].requires_grad_()
    run = partial(moe, expert_ids=ids, activation=activation, **given)
    with torch.no_grad():
        assert run().shape == x.shape
    with pytest.raises(ValueError, match=f"^{name} requires grad, but x_scales= has no autograd"):
        run()


def test_a_gradient_that_vmap_hides_is_refused():
    (a, scales, _), b = arrive(CPU, M, K), CPU.randn(2, E, K, 8).requires_grad_()
    with pytest.raises(ValueError, match="requires grad"):
        torch.vmap(lambda b: gmm(a, b, CPU.sizes(SIZES), a_scales=scales))(b)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a_scales": None}, TypeError, "a is torch.float8_e4m3fn, but a_scales is None"),
        ({"a": torch.zeros(M, K, dtype=BF16)}, TypeError, "a is torch.bfloat16; expected .*e4m3fn"),
        ({"a_scales": 1.0}, TypeError, "a_scales is a float"),
        ({"a_scales": torch.ones(M, 1, dtype=torch.int32)}, TypeError, "a_scales is torch.int32"),
        ({"a_scales": torch.ones(M, 2)}, ValueError, rf"\[{M}, 2\]; expected .* or \[{M}, 3\]"),
        ({"a_scales": torch.ones(M - 1)}, ValueError, "a_scales has shape"),
        ({"a_scales": torch.ones(M, device="meta")}, ValueError, "a_scales is on meta"),
        ({"trans_a": True}, ValueError, "a_scales is given with trans_a"),
        ({"bias": torch.zeros(E, 8)}, TypeError, "bias is torch.float32; expected torch.bfloat16"),
    ],
)
def test_bad_input(change, error, message):
    (a, scales, _), b = arrive(CPU, M, K), CPU.randn(E, K, 8)
    given = {"a": a, "b": b, "batch_sizes": CPU.sizes(SIZES), "a_scales": scales}
    gmm(**given)
    with pytest.raises(error, match=message):
        gmm(**given | change)
