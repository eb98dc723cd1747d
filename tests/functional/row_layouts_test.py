"""Rows as dispatchers leave them: at given starts, or [E, capacity, H], with NaN in the gaps."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import gmm, mlp, nn, quantize
from grouped_gemm.backends import KERNELS
from grouped_gemm.plan import _chooser
from grouped_gemm.steps import Rows
from layer_support import SIZES, TRACED_GATE, E, H, assert_near, keywords, swiglu, weights
from support import (
    FP32,
    FP64,
    Target,
    assert_same,
    capture,
    each_backend,
    each_kernel,
    each_mode,
    flags,
    no_synchronisation,
    operands,
    with_gradients,
)

CPU = Target("torch", "cpu", FP64)
# The rows' leading dimensions, and where each group starts among them all.
LAYOUTS = {
    "packed": ((140,), [0, 40, 40, 41]),
    "aligned": ((256,), [0, 64, 64, 128]),
    "shuffled": ((150,), [105, -7, 3, 10]),
    "capacity": ((E, 90), [0, 90, 180, 270]),
}
each_layout = pytest.mark.parametrize("name", LAYOUTS)
each_zeroing = pytest.mark.parametrize("zero_unused", [True, False])


@pytest.fixture(params=["as they lie", "packed by a pass"])
def each_way(request, monkeypatch):
    """The second makes every kernel one that takes only packed rows."""
    if request.param != "as they lie":
        fewer = [replace(kernel, rows=kernel.rows & ~Rows.STARTS) for kernel in KERNELS]
        monkeypatch.setattr(_chooser, "KERNELS", fewer)


class Layout:
    def __init__(self, target, name, sizes=SIZES, leading=None, starts=None):
        self.leading, starts = LAYOUTS.get(name, (leading, starts))
        rows = [start + i for start, size in zip(starts, sizes, strict=True) for i in range(size)]
        self.used = target.sizes(rows)
        self.arguments = {"batch_sizes": target.sizes(sizes, torch.int32)}
        if name not in ("packed", "capacity"):
            self.arguments["starts"] = target.sizes(starts)

    def spread(self, packed, gaps=math.nan):
        rows = packed.new_full((math.prod(self.leading), *packed.shape[1:]), gaps)
        rows[self.used] = packed
        return rows.unflatten(0, self.leading)

    def pack(self, rows):
        return rows.flatten(0, len(self.leading) - 1)[self.used]

    def assert_gaps(self, rows, value):
        assert_same(rows, self.spread(self.pack(rows), value))


def check(layout, function, inputs, by_row, zero_unused=True, result_by_row=True):
    """Against the same call on packed rows. The first `by_row` inputs have rows."""
    sizes = layout.arguments["batch_sizes"]
    expected, grad = with_gradients(partial(function, batch_sizes=sizes), inputs)
    actual, _ = with_gradients(
        partial(function, **layout.arguments, zero_unused=zero_unused),
        [*map(layout.spread, inputs[:by_row]), *inputs[by_row:]],
        layout.spread(grad) if result_by_row else grad,
    )
    for place in range(not result_by_row, 1 + by_row):
        if zero_unused:
            layout.assert_gaps(actual[place], 0)
        actual[place] = layout.pack(actual[place])
    (torch.testing.assert_close if grad.dtype == FP64 else assert_near)(actual, expected)


@each_backend
@each_layout
@each_mode
@each_zeroing
def test_products(target, each_way, name, mode, zero_unused):
    def run(a, b, bias=None, **rows):
        return gmm(a, b, **flags(mode), bias=bias, backend=target.backend, **rows)

    inputs, is_outer = list(operands(target, mode, SIZES, 72, 24)), mode == "trans_a"
    inputs += [] if is_outer else [target.randn(E, 24)]
    check(Layout(target, name), run, inputs, 1 + is_outer, zero_unused, not is_outer)


@each_backend
@each_layout
@each_zeroing
@pytest.mark.parametrize("activation", ["swiglu", torch.cos])
def test_an_activated_product(target, name, zero_unused, activation):
    a, b = operands(target, "plain", SIZES, 72, 32)
    run = partial(gmm, activation=activation, backend=target.backend)
    check(Layout(target, name), run, [a, b / 16], 1, zero_unused)


@each_backend
@each_layout
@each_zeroing
@pytest.mark.parametrize(
    ("biases", "options"), [(0, {}), (2, {"recompute": True}), (2, {"activation": swiglu})]
)
def test_the_layer(target, each_way, name, zero_unused, biases, options):
    def run(x, row_weights, *rest, **rows):
        return mlp(x, row_weights=row_weights, **keywords(target, *rest), **options, **rows)

    by_row = [target.randn(sum(SIZES), H), target.randn(sum(SIZES)).float()]
    check(Layout(target, name), run, [*by_row, *weights(target)[: 2 + biases]], 2, zero_unused)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["shuffled", "capacity"])
@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4", "nvfp4", "fp8", None])
@pytest.mark.filterwarnings("ignore:grouped_gemm runs these products")
def test_every_weight_format(device, each_way, name, format):
    target = Target(None, device, torch.bfloat16)
    pair = weights(target, hidden=128, intermediate=64)[:2]
    up, down = (quantize(x, format) for x in pair) if format else pair
    run = partial(mlp, up=up, down=down, precision="fp8" if format in ("fp8", None) else None)
    check(Layout(target, name), run, [target.randn(sum(SIZES), 128)], 1)


@each_backend
@each_layout
@pytest.mark.parametrize("activation", [None, "relu", torch.cos])
@pytest.mark.parametrize("accumulate", [False, True])
def test_gmm_leaves_a_buffers_unused_rows(target, each_way, name, activation, accumulate):
    layout, (a, b) = Layout(target, name), operands(target, "plain", SIZES, 16, 24)
    run = partial(gmm, b=b, activation=activation, backend=target.backend)
    expected = run(a, batch_sizes=layout.arguments["batch_sizes"]) + 7 * accumulate
    for zero_unused in (False, True):
        out = a.new_full((*layout.leading, 24), 7)
        options = {"out": out, "accumulate": accumulate, "zero_unused": zero_unused}
        run(layout.spread(a), **layout.arguments, **options)
        assert_near([layout.pack(out)], [expected])
        layout.assert_gaps(out, 0 if zero_unused and not accumulate else 7)


@each_backend
@each_layout
@pytest.mark.parametrize(("biases", "activation"), [(0, "swiglu"), (2, "swiglu"), (0, swiglu)])
def test_mlp_leaves_its_buffers_unused_rows(target, each_way, name, biases, activation):
    layout, rest = Layout(target, name), weights(target)[: 2 + biases]
    x, row_weights = target.randn(sum(SIZES), H), target.randn(sum(SIZES))

    def run(x, *rest, **options):
        return mlp(x, activation=activation, **keywords(target, *rest), **options)

    packed = partial(run, batch_sizes=layout.arguments["batch_sizes"], row_weights=row_weights)
    expected, grad = with_gradients(packed, [x, *rest])
    out, grad_x = x.new_full((2, *layout.leading, H), 7)
    sums = [torch.zeros_like(each) for each in rest[:2]]
    options = {"out": out, "input_grad_out": grad_x, "grad_buffers": sums, "zero_unused": False}
    spread = partial(run, **layout.arguments, row_weights=layout.spread(row_weights), **options)
    with_gradients(spread, [layout.spread(x), *rest], layout.spread(grad))
    assert_near([layout.pack(out), layout.pack(grad_x), *sums], expected[:4])
    layout.assert_gaps(out, 7)
    layout.assert_gaps(grad_x, 7)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1), st.randoms())
def test_any_groups_in_any_order(each_way, groups, dice):
    starts, end = [0] * len(groups), 0
    for index in dice.sample(range(len(groups)), len(groups)):
        size, gap = groups[index]
        starts[index], end = end + gap, end + gap + size
    sizes = [size for size, _ in groups]
    a, b = operands(CPU, "plain", sizes, 3, 4)
    for activation in (None, torch.cos):
        check(
            Layout(CPU, None, sizes, (end,), starts), partial(gmm, activation=activation), [a, b], 1
        )


def test_an_activations_parameter_never_sees_the_unused_rows():
    def run(x, up, down, slope, **rows):
        return mlp(x, up, down, activation=partial(torch.prelu, weight=slope), **rows)

    inputs = [CPU.randn(sum(SIZES), H), *weights(CPU, ratio=1)[:2], CPU.randn(1)]
    check(Layout(CPU, "aligned"), run, inputs, 1, zero_unused=False)


@pytest.mark.parametrize("name", ["aligned", "capacity"])
def test_strided_rows_and_a_second_derivative(each_way, name):
    layout = Layout(CPU, name)

    def penalty(x, up, down, **rows):
        y = mlp(torch.stack([x, x], -1)[..., 1], up, down, **rows)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    check(layout, penalty, [CPU.randn(sum(SIZES), H), *weights(CPU)[:2]], 1)


@each_layout
@pytest.mark.parametrize("activation", [TRACED_GATE, swiglu])
def test_they_compile_whole(name, activation):
    torch.compiler.reset()
    layer = nn.GroupedLinear(H, H, E, dtype=FP64)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def run(x, row_weights, up, down, **rows):
        x = layer(x, **rows)
        return mlp(x, up, down, row_weights=row_weights, activation=activation, **rows)

    inputs = [CPU.randn(sum(SIZES), H), CPU.randn(sum(SIZES)), *weights(CPU)[:2]]
    check(Layout(CPU, name), run, inputs, 2)


@each_kernel
@pytest.mark.parametrize("name", ["aligned", "capacity"])
def test_a_graph_follows_new_sizes(target, name):
    layout, rest = Layout(target, name), keywords(target, *weights(target)[:2])
    run = partial(mlp, target.randn(*layout.leading, H), **rest, **layout.arguments)
    with no_synchronisation():
        run()
    graph, y = capture(run)
    layout.arguments["batch_sizes"].copy_(target.sizes([3, 0, 60, 17]))
    graph.replay()
    assert_same(y, run())


@pytest.mark.parametrize(
    ("leading", "sizes", "starts", "message"),
    [
        ((9,), [3, 2], [0, 2], r"batch_sizes\[0\] is 3 and starts\[0\] is 0; .* before the next"),
        ((9,), [3, 0, 2], [4, 5, 3], r"batch_sizes\[2\] is 2 and starts\[2\] is 3; .* before"),
        ((9,), [1, 1], [4, 4], "before the next group"),
        ((9,), [3, 2], [0, 8], r"starts\[1\] is 8; expected it within the 9 rows"),
        ((9,), [3, 2], [-1, 4], r"starts\[0\] is -1; expected it within"),
        ((9,), [3, 2], [0, 2**63 - 1], "expected it within"),
        ((9,), [3, -2], [0, 4], r"batch_sizes\[1\] is -2"),
        ((9,), [3, 2], [0], r"starts has shape \[1\]; expected \[E=2\]"),
        ((2, 4), [5, 0], None, r"batch_sizes\[0\] is 5; expected at most the capacity, 4"),
        ((2, 4), [1, 1], [0, 4], r"starts is given, but (a|x) is \[E, capacity"),
        ((4, 2), [1, 1], None, r"has shape \[4, 2, 8\]; expected \[E=2, capacity"),
    ],
)
def test_bad_groups_are_named(each_way, leading, sizes, starts, message):
    b, rows = torch.ones(len(sizes), 8, 8), {"starts": starts and torch.tensor(starts)}
    for run in (partial(gmm, b=b), partial(mlp, up=b, down=b, activation="relu")):
        run(torch.ones(len(b), 4, 8), batch_sizes=torch.ones(len(b), dtype=torch.int64))
        with pytest.raises(ValueError, match=message):
            run(torch.ones(*leading, 8), batch_sizes=torch.tensor(sizes), **rows)


def test_other_bad_arguments_are_named():
    x, b, sizes = torch.ones(2, 4, 8), torch.ones(2, 8, 8), torch.tensor([1, 1])
    with pytest.raises(ValueError, match="starts is given, but batch_sizes is None"):
        mlp(x[0], b[0], b[0], activation="relu", starts=sizes)
    with pytest.raises(TypeError, match="starts is a list"):
        gmm(x[0], b, sizes, starts=[0, 2])
    with pytest.raises(ValueError, match="out is strided"):
        gmm(x, b, sizes, out=torch.empty(2, 8, 8, dtype=FP32)[:, :4])
