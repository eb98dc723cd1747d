"""gmm, linear, mlp and moe over a QuantizedWeight, against the same over its dequantised twin."""

import ctypes
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import QuantizedWeight, gmm, linear, mlp, moe, nn, quant, quantize
from grouped_gemm.autograd import product
from layer_support import (
    ACTIVATIONS,
    SIZES,
    TRACED_GATE,
    E,
    reference_mlp,
    reference_moe,
    routing,
    swiglu,
    weights,
)
from support import (
    BF16,
    FP16,
    FP32,
    assert_accurate,
    assert_matches,
    assert_same,
    capture,
    gather_everywhere,
    no_synchronisation,
    opcheck,
    reference_gmm,
    set_rule,
    targets,
    with_gradients,
)

KERNELS = [(name, "cuda", BF16) for name in ("hopper", "cutlass")]
each_kernel = targets(*KERNELS)
each_backend = targets(*KERNELS, ("torch", "cuda", BF16), ("torch", "cpu", BF16))
each_backend_and_type = targets(
    *KERNELS, *((name, "cuda", FP16) for name in ("hopper", "cutlass")), ("torch", "cpu", FP32)
)
FORMATS = ["int4", "int8", "mxfp4", "nvfp4", "fp8"]
each_format = pytest.mark.parametrize("format", FORMATS)
each_integer = pytest.mark.parametrize("format", FORMATS[:2])


def make_weight(target, *shape, format="int4", group_size=64, symmetric=False):
    plain = target.randn(*shape, scale=max(shape[-1], 1) ** -0.5)
    if "fp4" in format:
        return quantize(plain, format)
    if format == "fp8":
        return quantize(plain, format, group_size and 128)
    return quantize(plain, format, group_size, symmetric=symmetric)


def check_gmm(target, weight, sizes, unused=0, activation=None, meaning=lambda x: x):
    def ours(a, bias):
        options = {"bias": bias, "activation": activation, "backend": target.backend}
        return gmm(a, weight, target.sizes(sizes), trans_b=True, **options)

    def reference(a, bias):
        y = meaning(reference_gmm(a, weight.dequantize(a.dtype), sizes, "trans_b", bias))
        return F.pad(y[: sum(sizes)], (0, 0, 0, unused))

    _, n, k = weight.shape
    inputs = [target.randn(sum(sizes) + unused, k), target.randn(len(sizes), n)]
    assert_matches(ours, reference, inputs)
    with torch.no_grad():
        plain = ours(*inputs)
    assert_same(plain, with_gradients(ours, inputs)[0][0])


@each_backend_and_type
@each_integer
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize("symmetric", [False, True])
def test_edge_each_format_unpacks_to_the_bit(target, format, group_size, symmetric):
    options = {"format": format, "group_size": group_size, "symmetric": symmetric}
    weight, eye = (
        make_weight(target, 200, 328, **options),
        torch.eye(328).to(target.device, target.dtype),
    )
    assert_same(linear(eye, weight, backend=target.backend), weight.dequantize().T)
    check_gmm(target, make_weight(target, E, 72, 200, **options), SIZES, unused=3)


@each_backend_and_type
@each_integer
def test_every_value_and_zero_point(target, format):
    levels = 2 ** int(format[3:])
    values = torch.arange(levels, device=target.device).byte()
    scales = torch.full((levels,), 0.25, device=target.device, dtype=target.dtype)
    weight = QuantizedWeight(values.expand(levels, -1), scales, values, format=format)
    eye = torch.eye(levels, device=target.device, dtype=target.dtype)
    expected = (values.float().unsqueeze(1) - values) / 4
    assert_same(linear(eye, weight, backend=target.backend).float(), expected)


@each_backend_and_type
@pytest.mark.parametrize("format", FORMATS[2:4])
def test_edge_every_float_and_scale(target, format):
    codes = torch.arange(200 * 328, device=target.device).view(200, 328) // 3 % 16
    if format == "mxfp4":
        scales, options = torch.randint(117, 138, (200, 11)).byte(), {}
    else:
        scales = torch.randint(127, (200, 21)).byte().view(torch.float8_e4m3fn)
        factors = 2.0 ** torch.randint(-2, 3, (2, 200), device=target.device)
        options = {"global_scale": factors[0], "global_divisor": factors[1]}
    weight = QuantizedWeight(codes.byte(), scales.to(target.device), format=format, **options)
    eye = torch.eye(328).to(target.device, target.dtype).requires_grad_()
    y = linear(eye, weight, backend=target.backend)
    assert_same(y.detach(), weight.dequantize(target.dtype).T)
    y.backward(eye.detach()[:, :200])
    assert_same(eye.grad[:200], weight.dequantize(target.dtype))
    check_gmm(target, make_weight(target, E, 72, 200, format=format), SIZES, unused=3)


@each_backend_and_type
@pytest.mark.parametrize("group_size", [None, 128])
def test_edge_every_fp8_value(target, group_size):
    codes = torch.arange(200 * 328, device=target.device).view(200, 328) // 3 % 254
    values = (codes + (codes > 126)).byte().view(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-4, 5, (200, 3 if group_size else 1), device=target.device)
    weight = QuantizedWeight(values, scales, format="fp8", group_size=group_size)
    eye = torch.eye(328).to(target.device, target.dtype)
    expected = values.float() * scales.repeat_interleave(group_size or 328, 1)[:, :328]
    assert_same(linear(eye, weight, backend=target.backend).float(), expected.T)


@each_backend
@pytest.mark.parametrize(("activation", "meaning", "_"), ACTIVATIONS)
@pytest.mark.parametrize("n", [224, 208, 22])
def test_edge_each_activation(target, activation, meaning, _, n):
    check_gmm(target, make_weight(target, E, n, 72), SIZES, 2, activation, meaning)


@each_backend
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 150) | st.integers(0, 9), min_size=1, max_size=40),
    st.sampled_from([0, 1, 7, 64, 129, 1100]),
    st.sampled_from([0, 1, 15, 48, 300]),
    st.sampled_from(FORMATS),
    st.sampled_from([None, 32, 128]),
)
def test_edge_any_shape(target, sizes, k, n, format, group_size):
    weight = make_weight(target, len(sizes), n, k, format=format, group_size=group_size)
    a = target.randn(sum(sizes) + 2, k + 1)[:, 1:]
    a[-2:] = math.nan
    ours = partial(
        gmm, b=weight, batch_sizes=torch.tensor(sizes), trans_b=True, backend=target.backend
    )
    (out, grad_a), grad = with_gradients(ours, [a])
    plain = weight.dequantize().double()
    for actual, x, mode in ((out, a, "trans_b"), (grad_a, grad, "plain")):
        exact = reference_gmm(x.double(), plain, sizes, mode)
        torch.testing.assert_close(actual.double(), exact, rtol=0.01, atol=0.02)
        assert not actual[-2:].any()


@targets(("hopper", "cuda", BF16), ("hopper", "cuda", FP16))
@each_format
@pytest.mark.parametrize(("group_size", "symmetric"), [(None, True), (32, False), (128, True)])
@pytest.mark.parametrize(("n", "k", "activation"), [(288, 1096, "swiglu"), (40, 72, None)])
def test_a_row_has_the_same_bits_in_a_tile_of_any_width(
    target, format, group_size, symmetric, n, k, activation
):
    sizes = [700, 0, 1, 33, 95, 128, 130, 161, 223, 256]
    options = {"format": format, "group_size": group_size, "symmetric": symmetric}
    weight, bias = make_weight(target, 10, n, k, **options), target.randn(10, n)
    ours = partial(gmm, trans_b=True, bias=bias, activation=activation, backend="hopper")
    a, counts = target.randn(sum(sizes) + 3, k), target.sizes(sizes)
    actual = ours(a, weight, counts)
    torch.testing.assert_close(actual, ours(a, weight.dequantize(), counts), rtol=0.03, atol=0.03)
    lasts = counts.cumsum(0)[counts > 0] - 1
    assert_same(ours(a[lasts], weight, counts.clamp(max=1)), actual[lasts])


@each_kernel
@each_format
@pytest.mark.parametrize("rows", [1, 9, 17, 25, 40, 64, 200])
@pytest.mark.parametrize(("n", "k"), [(96, 4104), (40_000, 136)])
def test_edge_each_tile_width_and_split(target, format, rows, n, k):
    weight, x = make_weight(target, n, k, format=format), target.randn(rows, k)
    actual = linear(x, weight, activation="swiglu", backend=target.backend)
    plain = weight.dequantize()
    torch.testing.assert_close(actual, swiglu(F.linear(x, plain)), rtol=0.03, atol=0.03)
    for _ in range(3):
        assert_same(linear(x, weight, activation="swiglu", backend=target.backend), actual)


@each_backend
def test_out_dtype_out_and_a_nan_in_one_expert(target):
    weight, a = make_weight(target, E, 40, 72), target.randn(sum(SIZES), 72)
    ours = partial(gmm, a, weight, target.sizes(SIZES), trans_b=True, backend=target.backend)
    exact = reference_gmm(a.float(), weight.dequantize().float(), SIZES, "trans_b")
    torch.testing.assert_close(ours(out_dtype=FP32), exact, rtol=1e-4, atol=1e-4)
    clean = ours()
    assert_same(ours(out=torch.ones_like(clean), accumulate=True), clean + 1)
    a[40] = math.nan
    assert_same(ours().isnan().all(1).nonzero().flatten().tolist(), [40])
    assert_same(ours()[41:], clean[41:])


@each_backend
def test_columns_out_of_order_and_a_backward_pass_in_slices(target, monkeypatch):
    set_rule(monkeypatch, "SLICE_BYTES", 1)
    values = torch.randint(-8, 8, (E, 40, 200), device=target.device)
    index = torch.rand(E, 200, device=target.device).argsort() // 32
    scales = target.randn(E, 40, 7, scale=0.02)
    for group_index in (index, None):
        weight = QuantizedWeight(
            values, scales, format="int4", group_size=32, group_index=group_index
        )
        check_gmm(target, weight, SIZES, unused=2)
    dense = QuantizedWeight(
        values[0], scales[0], format="int4", group_size=32, group_index=index[0]
    )
    ours = partial(linear, weight=dense, backend=target.backend)
    assert_matches(ours, lambda x: F.linear(x, dense.dequantize(x.dtype)), [target.randn(30, 200)])


@each_backend
def test_linear_and_the_dense_mlp_with_every_option(target):
    up, down = make_weight(target, 96, 72), make_weight(target, 72, 48, format="int8")
    x, residual = target.randn(3, 20, 72), target.randn(3, 20, 48)
    for bias in (target.randn(96), target.randn(3, 20, 96)):
        options = {"activation": "swiglu", "backend": target.backend, "multiply_residual": True}
        assert_matches(
            lambda x, bias, r, options=options: linear(x, up, bias, residual=r, **options),
            lambda x, bias, r: swiglu(F.linear(x, up.dequantize(x.dtype)) + bias) * r,
            [x, bias, residual],
        )
    assert_matches(
        lambda x, bias: mlp(x, up, down, down_bias=bias, backend=target.backend),
        lambda x, bias: reference_mlp(
            x, up.dequantize(x.dtype), down.dequantize(x.dtype), None, bias
        ),
        [x, target.randn(72)],
    )


@each_backend_and_type
@each_format
@pytest.mark.parametrize("in_load", [False, True])
@pytest.mark.parametrize(
    ("activation", "meaning", "ratio"), [ACTIVATIONS[i] for i in (2, 5, 9, -1)]
)
def test_edge_moe(target, format, in_load, activation, meaning, ratio, monkeypatch):
    gather_everywhere(monkeypatch, in_load)
    set_rule(monkeypatch, "SLICE_BYTES", 2**28 if in_load else 1)
    up, down, *biases = weights(target, ratio, hidden=136, intermediate=208)
    up, down = quantize(up, format, 128 if "int" in format else None), quantize(down, format)
    ids, w = routing(target, 300, 3)

    def ours(x, w, up_bias, down_bias):
        options = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation}
        return moe(x, ids, w, up, down, **options, backend=target.backend)

    def reference(x, w, *biases):
        plain = up.dequantize(x.dtype), down.dequantize(x.dtype)
        return reference_moe(x, ids, w, *plain, *biases, activation=meaning)

    inputs = [target.randn(300, 136), w, *biases]
    assert_matches(ours, reference, inputs)
    assert_accurate(ours(*inputs), reference(*(x.double() for x in inputs)), reference(*inputs))


@each_kernel
@pytest.mark.parametrize("hidden", [14, 67])
def test_edge_moe_reads_nothing_past_the_end_of_a_token(target, hidden):
    up, down = weights(target, hidden=hidden, intermediate=32)[:2]
    up, (ids, w) = quantize(up, "int4", 64), routing(target, 90, 2)
    x = torch.full((90, 72), torch.nan, dtype=target.dtype, device=target.device)[:, :hidden]
    inputs = x.normal_(), w, up.dequantize(), down
    exact, torchs = (
        reference_moe(x, ids, *rest) for x, *rest in ([t.double() for t in inputs], inputs)
    )
    assert_accurate(moe(x, ids, w, up, down, backend=target.backend), exact, torchs)


@each_kernel
def test_a_graph_replays_and_the_forward_pass_makes_no_dequantised_copy(target):
    up, down = make_weight(target, E, 2048, 1024), make_weight(target, E, 1024, 1024)
    (ids, w), x = routing(target, 20, 2), target.randn(20, 1024)
    function = partial(moe, x, ids, w, up, down, backend=target.backend)
    torch.cuda.reset_peak_memory_stats()
    with no_synchronisation():
        function()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**19
    trained = partial(
        with_gradients, lambda x: moe(x, *function.args[1:], backend=target.backend), [x], x
    )
    graph, replayed = capture(lambda: [function(), *trained()[0]])
    ids.copy_(routing(target, 20, 2)[0])
    graph.replay()
    assert_same(replayed, [function(), *trained()[0]])


@each_backend
def test_compiles_and_passes_opcheck(target):
    place = {"backend": target.backend, "device": target.device, "dtype": target.dtype}
    layer = nn.MoE(32, 48, 4, 2, activation=TRACED_GATE, bias=True, **place)
    nn.quantize_module(layer, "int4", 32)
    torch.compiler.reset()
    compiled = torch.compile(layer.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    (ids, w), x = routing(target, 30, 2), target.randn(30, 32)
    expected, grad = with_gradients(lambda x, w: layer.experts(x, ids, w), [x, w])
    assert_same(with_gradients(lambda x, w: compiled(x, ids, w), [x, w], grad)[0], expected)
    with torch.no_grad():
        assert_same(compiled(x, ids, w), expected[0])

    (values, *parts), packing = quant.as_arguments(layer.experts.gate_up_proj)
    bias, sizes = layer.experts.gate_up_proj_bias, target.sizes([9, 0, 1, 20])
    options = {"activation": layer.experts.activation, "backend": target.backend, "trans_b": True}
    opcheck(
        product,
        (x.requires_grad_(), values, bias, sizes, None, *parts, None, None),
        packing=packing,
        **options,
    )


def test_gradgradcheck():
    weight, sizes = quantize(torch.randn(2, 4, 3), "int8"), torch.tensor([2, 1])
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(4, 3), (2, 4)]]
    assert torch.autograd.gradgradcheck(
        lambda a, bias: gmm(a, weight, sizes, trans_b=True, bias=bias, activation="swiglu"), inputs
    )


@each_backend
def test_lora_over_frozen_quantised_experts_trains(target):
    base, sizes = make_weight(target, E, 32, 32), target.sizes(SIZES)
    x, tail = target.randn(sum(SIZES), 32), make_weight(target, E, 32, 32, format="int8")
    times = partial(gmm, batch_sizes=sizes, trans_b=True, backend=target.backend)

    def model(a, b):
        return times(times(x, base) + times(times(x, a.to(x.dtype)), b.to(x.dtype)), tail)

    a, b = (target.randn(*shape, scale=0.2).float() for shape in [(E, 4, 32), (E, 32, 4)])
    goal, lora = model(a, b), [torch.randn_like(a).mul_(0.2), torch.zeros_like(b)]
    optimizer, losses = torch.optim.Adam([p.requires_grad_() for p in lora], 0.03), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(*lora).float(), goal.float()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trans_b": False}, "expected trans_b=True"),
        ({"a": torch.zeros(3, 9)}, r"b has shape \[2, 4, 8\]; expected \[E, N, K=9\]"),
        ({"a": torch.zeros(3, 8, device="meta")}, "b is on cpu; expected meta"),
        ({"backend": "blaslt"}, "takes no QuantizedWeight"),
        ({"backend": "cutlass"}, "needs an NVIDIA GPU"),
        ({"batch_sizes": torch.tensor([3, 1])}, "sum to 4"),
    ],
)
def test_refusals(change, message):
    good = {"a": torch.zeros(3, 8), "b": quantize(torch.ones(2, 4, 8), "int4"), "trans_b": True}
    with pytest.raises(ValueError, match=message):
        gmm(**good | {"batch_sizes": torch.tensor([2, 1])} | change)


GPUS = {"A100": (108, 164), "RTX 4090": (128, 100), "H100": (132, 228)}  # SMs, and KB on each


def plan(host_code, groups, rows, n, k, bits=4, gpu="H100"):
    result = (ctypes.c_int * 4)()
    host_code.warp_plan(groups, rows, n, k, bits, GPUS[gpu][0], GPUS[gpu][1] * 1024, result)
    return tuple(result)


@given(
    st.integers(0, 512),
    *[st.integers(1, 20_000)] * 3,
    st.sampled_from([4, 8]),
    st.sampled_from(list(GPUS)),
)
def test_a_plan_fits_its_gpu(host_code, groups, rows, n, k, bits, gpu):
    width, splits, shared_bytes, narrow = plan(host_code, groups, rows, n, k, bits, gpu)
    assert width in ((8, 16, 32) if narrow else (16, 32, 64))
    assert splits in (1, 2, 4)
    assert 4 * width * 36 * 4 <= shared_bytes <= (GPUS[gpu][1] - 1) * 1024  # the epilogue's sums


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [8, 32, 64, 4096])
def test_two_blocks_share_100_kb(host_code, bits, rows):
    shared_bytes = plan(host_code, 1, rows, 14_336, 4096, bits, "RTX 4090")[2]
    assert 2 * (shared_bytes + 1024) <= 100 * 1024 or (bits, rows >= 64) == (8, True)


def test_k_is_split_in_100_kb_too(host_code):
    assert plan(host_code, 1, 32, 4096, 4096, gpu="RTX 4090")[1] > 1


def test_k_is_split_only_to_fill_the_gpu(host_code):
    assert plan(host_code, 1, 1, 4096, 4096)[:2] == (8, 4)
    assert plan(host_code, 1, 1, 4096, 128)[:2] == (8, 1)
    assert plan(host_code, 1, 1, 64_000, 4096)[:2] == (8, 1)  # one wave
    assert plan(host_code, 1, 1, 80_000, 4096)[:2] == (8, 2)  # and a little more
    assert plan(host_code, 1, 1, 640_000, 4096)[:2] == (8, 1)
    assert plan(host_code, 64, 65_536, 2048, 2048)[:2] == (64, 1)
