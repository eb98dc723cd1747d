"""gmm's values and gradients, on every back end."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import gmm
from support import (
    BF16,
    FP32,
    MODES,
    assert_accurate,
    assert_matches,
    assert_same,
    each_backend,
    each_backend_and_type,
    each_gpu_backend,
    each_kernel,
    each_mode,
    flags,
    on_hopper,
    operands,
    poison_free_memory,
    reference_gmm,
    targets,
    with_gradients,
)

SIZES = [70, 0, 1, 200, 33]


def product(target, mode, sizes, **options):
    sizes = target.sizes(sizes) if isinstance(sizes, list) else sizes
    return lambda a, b, bias=None: gmm(
        a, b, sizes, **flags(mode), bias=bias, backend=target.backend, **options
    )


def check(target, mode, sizes, inputs, given_sizes=None):
    ours = product(target, mode, sizes if given_sizes is None else given_sizes)
    assert_matches(ours, lambda a, b, bias=None: reference_gmm(a, b, sizes, mode, bias), inputs)


def with_bias(target, mode, sizes, k, n, unused=0):
    bias = [] if mode == "trans_a" else [target.randn(len(sizes), n)]
    return [*operands(target, mode, sizes, k, n, unused), *bias]


@each_backend_and_type
@each_mode
def test_values_and_gradients(target, mode):
    check(target, mode, SIZES, operands(target, mode, SIZES, 136, 264))
    check(target, mode, SIZES, with_bias(target, mode, SIZES, 136, 264))


@each_backend
@each_mode
@pytest.mark.parametrize(
    ("sizes", "k", "n", "unused"),
    [
        ([0, 0, 0], 16, 24, 0),
        ([0, 0, 0], 16, 24, 300),
        ([5, 0, 9], 0, 24, 2),
        ([5, 0, 9], 16, 0, 2),
        ([1], 1, 1, 0),
        ([3, 130], 1, 77, 1),
        ([3, 130], 77, 1, 1),
        ([193, 0, 257], 67, 131, 5),
        ([0] * 31 + [7, 9] + [0] * 31, 8, 8, 3),
    ],
)
def test_edge_shapes(target, mode, sizes, k, n, unused):
    check(target, mode, sizes, with_bias(target, mode, sizes, k, n, unused))


@each_backend
def test_edge_no_experts(target):
    a, b = target.randn(4, 8), target.randn(0, 8, 16)
    (out, grad_a, grad_b), _ = with_gradients(product(target, "plain", []), [a, b])
    assert_same(out, a.new_zeros(4, 16))
    assert_same(grad_a, torch.zeros_like(a))
    assert grad_b.shape == b.shape


@each_gpu_backend
@each_mode
@pytest.mark.parametrize(("k", "n"), [(72, 136), (4160, 520), (520, 4160)])
def test_every_tile_width_and_long_reductions(target, mode, k, n):
    sizes = [*range(1, 290, 13), 5000]
    check(target, mode, sizes, with_bias(target, mode, sizes, k, n, unused=400))


def relaid(x, order, pad, offset, step=1):
    """x's values with the dimensions in `order` in memory, and NaN in all gaps."""
    shape = [x.shape[dim] for dim in order]
    shape[-1] = shape[-1] * step + pad
    storage = x.new_full((math.prod(shape) + offset,), math.nan)
    view = storage[offset:].view(shape)[..., : x.shape[order[-1]] * step : step]
    return view.permute([order.index(dim) for dim in range(x.dim())]).copy_(x)


def layouts(dims):
    return st.tuples(
        st.permutations(range(dims)),
        st.sampled_from([0, 0, 8, 3]),
        st.sampled_from([0, 0, 8, 1]),
        st.sampled_from([1, 1, 1, 2]),
    )


widths = st.one_of(st.integers(1, 40).map(lambda x: 8 * x), st.integers(0, 140))
group_sizes = st.lists(st.one_of(st.just(0), st.integers(0, 40), st.integers(0, 450)), min_size=1)


@each_backend
@given(st.sampled_from(MODES), group_sizes, widths, widths, st.integers(0, 40), st.data())
def test_any_shape_stride_and_offset(target, mode, sizes, k, n, unused, data):
    if target.device == "cuda":
        poison_free_memory()
    inputs = with_bias(target, mode, sizes, k, n, unused)
    inputs = [relaid(x, *data.draw(layouts(x.dim()))) for x in inputs]
    check(target, mode, sizes, inputs)


@each_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("step", [1, 2])
def test_sizes_of_either_type_anywhere(target, dtype, on_host, step):
    given_sizes = target.sizes(SIZES, dtype).to("cpu" if on_host else target.device)
    given_sizes = given_sizes.repeat_interleave(step)[::step]
    check(target, "plain", SIZES, operands(target, "plain", SIZES, 16, 24), given_sizes)


@each_backend
def test_edge_broadcast_inputs(target):
    a = target.randn(1, 16).expand(sum(SIZES), 16)
    b = target.randn(1, 16, 24).expand(len(SIZES), 16, 24)
    check(target, "plain", SIZES, [a, b, target.randn(1, 1).expand(len(SIZES), 24)])


@each_kernel
@pytest.mark.parametrize("experts", [255, 256, 257, 700])
def test_experts_across_the_blocks_that_place_them(target, experts):
    sizes = [expert * 7 % 5 for expert in range(experts)]
    check(target, "plain", sizes, operands(target, "plain", sizes, 16, 24, 3))


@on_hopper
@each_mode
@pytest.mark.parametrize("n", [64, 72, 128, 136, 320, 328, 384, 392])
def test_edge_a_last_tile_that_gives_each_block_one_slab(target, mode, n):
    inputs = with_bias(target, mode, SIZES, n, n, 5)
    check(target, mode, SIZES, inputs)
    wide = product(target, mode, SIZES, out_dtype=FP32)(*inputs)
    assert_same([wide.to(target.dtype)], [product(target, mode, SIZES)(*inputs)])
    doubled = product(target, mode, SIZES, out=wide.clone(), accumulate=True)(*inputs)
    assert_same([doubled], [2 * wide])


@on_hopper
@pytest.mark.parametrize(
    ("mode", "sizes", "k", "n"),
    [("trans_b", [700, 0, 30, 1500], 8456, 4096), ("trans_a", [9000, 100, 0, 8500], 2048, 2048)],
)
def test_tiles_deep_enough_to_start_in_waves(target, mode, sizes, k, n):
    check(target, mode, sizes, operands(target, mode, sizes, k, n, 200))


@each_backend
def test_the_most_experts(target):
    target.require("1,024 experts")
    sizes = torch.zeros(65_536, dtype=torch.int64)
    chosen = [0, 31, 32, 40_000, 65_535]
    sizes[chosen] = torch.tensor([3, 1, 200, 17, 5])
    a, b = target.randn(230, 8), target.randn(65_536, 8, 16)
    (out, grad_a, grad_b), grad = with_gradients(
        product(target, "plain", sizes.to(target.device)), [a, b]
    )
    few = product(target, "plain", sizes[chosen].tolist())
    assert_same([out, grad_a, grad_b[chosen]], with_gradients(few, [a, b[chosen]], grad)[0])
    assert grad_b.any(-1).any(-1).sum() == len(chosen)


@each_backend
@each_mode
def test_edge_nan_stays_in_its_rows(target, mode):
    """Expert 2 and the unused rows hold NaN. All else is as without it, and unused rows are 0."""
    inputs = with_bias(target, mode, SIZES, 72, 40, unused=9)
    clean, grad = with_gradients(product(target, mode, SIZES), inputs)
    for x in [*inputs, grad]:
        if len(x) == len(SIZES):
            x[1:3] = math.nan
        else:
            x[70], x[-9:] = math.nan, math.nan
    dirty, _ = with_gradients(product(target, mode, SIZES), inputs, grad)
    for actual, expected in zip(dirty, clean, strict=True):
        per_expert = len(actual) == len(SIZES)
        zeros = actual[1] if per_expert else actual[-9:]
        assert_same(zeros, torch.zeros_like(zeros))
        others = torch.arange(len(actual)) != (2 if per_expert else 70)
        assert_same(actual[others], expected[others])
        assert expected[others].any()


@each_backend
@pytest.mark.parametrize("mode", ["plain", "trans_b"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_weight_gradient_has_the_weights_layout(target, mode, order):
    a, b = operands(target, mode, SIZES, 16, 24)
    b = relaid(b, order, 0, 0)
    (_, _, grad_b), _ = with_gradients(product(target, mode, SIZES), [a, b])
    assert grad_b.stride() == b.stride()


@each_backend
@each_mode
@pytest.mark.parametrize("n", [264, 13])
def test_fp32_output_is_unrounded(target, mode, n):
    target.require("fp32 output")
    sizes = [*SIZES, *range(5, 200, 16)]
    inputs = with_bias(target, mode, sizes, 136, n, unused=3)
    ours = product(target, mode, sizes, out_dtype=FP32)
    (out, *grads), grad = with_gradients(ours, inputs)
    a, b, *bias = (x.double() for x in inputs)
    assert out.dtype == FP32
    exact = reference_gmm(a, b, sizes, mode, *bias)
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=2e-4)
    assert_same(grads, with_gradients(product(target, mode, sizes), inputs, grad)[0][1:])


@each_backend
@each_mode
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "padded", "odd", "offset", "transposed"])
def test_edge_out(target, mode, accumulate, wide, layout):
    if wide:
        target.require("fp32 output")
    inputs = with_bias(target, mode, SIZES, 72, 37 if layout == "odd" else 40, unused=4)
    a, b, *bias = (x.double() for x in inputs)
    value = reference_gmm(a, b, SIZES, mode, *bias).contiguous()
    before = torch.randn_like(value).to(FP32 if wide else target.dtype)
    order = list(range(value.dim()))
    if layout == "transposed":
        order[-2:] = order[-1], order[-2]
    out = relaid(before, order, {"padded": 8, "odd": 3}.get(layout, 0), int(layout == "offset"))
    version = out._version

    assert product(target, mode, SIZES, out=out, accumulate=accumulate)(*inputs) is out
    start = before * accumulate
    torchs = reference_gmm(a.to(out.dtype), b.to(out.dtype), SIZES, mode)
    if bias:
        torchs[: sum(SIZES)] += inputs[2].repeat_interleave(target.sizes(SIZES), 0)
    assert_accurate(out, start.double() + value, start + torchs)
    assert out._version > version
    storage = out.new_empty(0).set_(out.untyped_storage())
    assert storage.isnan().sum() == storage.numel() - out.numel(), "wrote outside out"


@each_backend
def test_out_may_be_an_input(target):
    a, b = operands(target, "plain", SIZES, 264, 264)
    expected = product(target, "plain", SIZES)(a, b)
    assert_same(product(target, "plain", SIZES, out=a)(a, b), expected)


@each_backend
@each_mode
def test_repeats_give_the_same_bits_and_leave_inputs_alone(target, mode):
    inputs = with_bias(target, mode, SIZES, 520, 264)
    copies = [x.clone() for x in inputs]
    first, grad = with_gradients(product(target, mode, SIZES), inputs)
    for _ in range(5):
        assert_same(with_gradients(product(target, mode, SIZES), inputs, grad)[0], first)
    assert_same(inputs, copies)


@each_kernel
@each_mode
def test_a_full_gpu_gives_the_same_bits_every_time(target, mode):
    """Many short tiles on every SM, which is where races between a kernel's warps show."""
    sizes = torch.randint(0, 400, (256,)).tolist()
    inputs = operands(target, mode, sizes, 512, 1024)
    function = product(target, mode, sizes)
    first = function(*inputs)
    assert not any((function(*inputs) != first).any() for _ in range(200))


@each_gpu_backend
@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([2**21, 300], 1024, 1024), ([0] * 128 + [300], 4096, 4096)]
)
def test_tensors_past_2_to_the_31_elements(target, sizes, k, n):
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    a = torch.randn(sum(sizes), k, device="cuda", dtype=target.dtype)
    b = torch.randn(len(sizes), k, n, device="cuda", dtype=target.dtype)
    (out, grad_a, grad_b), grad = with_gradients(product(target, "plain", sizes), [a, b])
    last = [a[-300:], b[-1]]
    exact, _ = with_gradients(torch.mm, [x.double() for x in last], grad[-300:])
    torchs, _ = with_gradients(torch.mm, last, grad[-300:])
    for triple in zip([out[-300:], grad_a[-300:], grad_b[-1]], exact, torchs, strict=True):
        assert_accurate(*triple)


@each_kernel
@each_mode
@pytest.mark.parametrize("into", [False, True])
def test_aligned_operands_are_not_copied(target, mode, into):
    if target.backend == "grouped_mm":
        pytest.skip("torch's op allocates an output of its own")
    sizes = [1000, 3000]
    a, b = (
        relaid(x, list(range(x.dim())), 8, 8) for x in operands(target, mode, sizes, 1024, 1024)
    )
    shape = (2, 1024, 1024) if mode == "trans_a" else (4000, 1024)
    options = {"out": a.new_zeros(shape, dtype=FP32), "accumulate": True} if into else {}
    function = product(target, mode, sizes, **options)
    torch.cuda.reset_peak_memory_stats()
    out = function(a, b)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**20
    assert out.any()


@targets(("blaslt", "cuda", BF16), ("blaslt", "cuda", FP32))
@each_mode
def test_large_experts_on_the_callers_stream(target, mode):
    sizes = [2100, 0, 3, 4000]  # over 12 GFLOP on average
    check(target, mode, sizes, with_bias(target, mode, sizes, 2048, 1544, unused=5))
