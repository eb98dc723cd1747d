"""The schedules of the ops that are one step: a product, a sort, a move of rows, or a cast."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from grouped_gemm.backends import fp8, spans
from grouped_gemm.plan._spec import FIXED, SLOTS, Schedule, WeightUse
from grouped_gemm.plan._steps import Steps
from grouped_gemm.steps import (
    ROWS,
    TOKENS,
    Activation,
    Ending,
    Groups,
    Product,
    Sorted,
    Value,
    weight,
)

Results = Sequence[Value | None]


class ProductInputs(NamedTuple):
    a: Any
    b: Any
    bias: Any
    sizes: Any  # without them the product is dense, and b, the bias and a stack have no E
    starts: Any = None
    b_scales: Any = None
    b_zeros: Any = None
    b_order: Any = None
    a_scales: Any = None  # if a is FP8
    out: Any = None


class ProductOptions(NamedTuple):
    activation: Activation | None = None
    backend: str | None = None
    packing: tuple[int, ...] | None = None  # a Packing, if b is quantised
    trans_a: bool = False
    trans_b: bool = False
    accumulate: bool = False
    dtype: torch.dtype | None = None  # the result's
    precision: str | None = None
    zero_unused: bool = True
    order: tuple[int, ...] | None = None  # of the result's dimensions in memory, outermost first
    steady: bool = False  # a dense product's row has the same bits in any batch, if ours can run it
    rows_dtype: torch.dtype | None = None  # that `a` is multiplied in, if it is FP8


class EndedOptions(NamedTuple):
    activation: Activation | None
    backend: str | None
    packing: tuple[int, ...] | None
    multiplies: bool  # these two as in an Ending
    relu: bool


class OuterOptions(NamedTuple):
    backend: str | None
    accumulate: bool


class CastOptions(NamedTuple):
    backend: str | None
    transposed: bool = False
    precision: str = "fp8"


class SortOptions(NamedTuple):
    experts: int
    backend: str | None = None


class MoveInputs(NamedTuple):
    """A move takes two of the last three, and gives the other. Absent weights are all 1."""

    rows: Any
    tokens: Any
    ordered: Any
    weights: Any


class MoveOptions(NamedTuple):
    move: str  # gather, combine or dots
    owned: bool = True  # whether each sorted row belongs to a slot
    backend: str | None = None


def _product(steps: Steps, values: Sequence[Any], options: ProductOptions) -> Results:
    """Gives the result, unless `out` takes it, and the pre-activation, if it is to be kept."""
    a, b, bias, sizes, starts, *parts, a_scales, out = values
    a = steps.scaled(a, a_scales)
    b, groups = weight((b, *parts), options.packing), steps.groups(sizes, starts)
    b = b.mT if options.trans_b else b
    dtype, pre = out.dtype if out else options.dtype or a.dtype, None
    if out and not options.activation and not steps.spec.overlapping:
        steps.multiply(Product(a, b, groups, out, bias, options.trans_a, options.accumulate))
        return [None, None]
    if options.trans_a:
        shape = (*(sizes.shape if sizes else ()), a.shape[1], b.shape[1])
        result = steps.outer(a, b, groups, steps.builder.empty(shape, dtype, options.order), None)
    elif options.activation:
        result, pre = steps.activated(a, b, groups, bias, options.activation, dtype=dtype)
        if not (groups.is_dense or options.activation.keeps_zero):
            steps.builder.run(spans.clear_unused, result, *steps.shared.spans(groups))
    else:
        result = steps.product(a, b, groups, bias, dtype)
    if out:
        rows = Groups() if options.trans_a else groups
        steps.shared.copy_rows(result, out, rows, options.accumulate)
    return [None if out else result, pre]


def _ended(steps: Steps, values: Sequence[Any], options: EndedOptions) -> Results:
    a, whole_bias, residual, bias, *parts = values
    ending = Ending(whole_bias, residual, options.multiplies, options.relu)
    return [steps.ended(a, weight(parts, options.packing).mT, bias, options.activation, ending)]


def _sort(steps: Steps, values: Sequence[Value], options: SortOptions) -> Results:
    routing, sizes, _ = steps.sort(values[0], None, options.experts, values[0].dtype)
    return [*routing, sizes]


def _move(steps: Steps, values: Sequence[Value], options: MoveOptions) -> Results:
    rows, tokens, ordered, weights = values
    if options.move == "gather":
        return [steps.passes.gather(tokens, rows, weights, options.owned)]
    if options.move == "combine":
        return [steps.passes.combine(ordered, rows, weights)]
    return [steps.passes.dots(tokens, ordered, rows)]


def _outer(steps: Steps, values: Sequence[Any], options: OuterOptions) -> Results:
    """A weight's gradient into `out`. With slots, `a` holds the tokens."""
    a, b, sizes, starts, slots, rows, out = values
    routing = slots and Sorted(*map(steps.builder.contiguous, (slots, rows)))
    groups = steps.routed(sizes) if routing else steps.groups(sizes, starts)
    steps.outer(a, b, groups, out, routing, options.accumulate)
    return []


def _cast(steps: Steps, values: Sequence[Value], options: CastOptions) -> Results:
    """The FP8 copy of a weight, if products with that `x` would use one."""
    x, plain = values
    copy = steps.shared.fp8_copy(plain.mT if options.transposed else plain, x.dtype)
    return [None, None] if copy is None else copy.parts[:2]


def _cast_rows(steps: Steps, values: Sequence[Value], options: CastOptions) -> Results:
    kernel = steps.shared.fp8_kernel(values[0].dtype)
    by_kernel = kernel is not None and not kernel.reads_sizes_on_host
    return fp8.cast_to_send(steps.builder, values[0], by_kernel)


def _product_weights(options: ProductOptions) -> list[WeightUse]:
    return [] if options.trans_a else [WeightUse(1, not options.trans_b)]


_PLAIN, _TRANS_A = (TOKENS, *[FIXED] * 7, TOKENS, TOKENS), (TOKENS, TOKENS, *[FIXED] * 8)
PRODUCT = Schedule(
    "product",
    ProductInputs._fields,
    ProductOptions,
    lambda _, options: _TRANS_A if options.trans_a else _PLAIN,
    _product,
    has_out=True,
    weights=_product_weights,
)
_SORTED, _ROUTED = ((TOKENS, count, FIXED, FIXED, ROWS, SLOTS, FIXED) for count in (TOKENS, ROWS))
OUTER = Schedule(
    "outer",
    ("a", "b", "sizes", "starts", "slots", "rows", "out"),
    OuterOptions,
    lambda inputs, _: _SORTED if inputs[4] is None else _ROUTED,
    _outer,
    has_out=True,
)
ENDED = Schedule(
    "ended_product",
    ("a", "whole_bias", "residual", "bias", "b", "b_scales", "b_zeros", "b_order"),
    EndedOptions,
    lambda *_: (*[TOKENS] * 3, *[FIXED] * 5),
    _ended,
)
CAST = Schedule("cast", ("x", "weight"), CastOptions, lambda *_: (TOKENS, FIXED), _cast)
CAST_ROWS = Schedule("cast_rows", ("x",), CastOptions, lambda *_: (TOKENS,), _cast_rows)
SORT = Schedule("sort", ("ids",), SortOptions, lambda *_: (SLOTS,), _sort)
MOVE = Schedule(
    "move", MoveInputs._fields, MoveOptions, lambda *_: (TOKENS, TOKENS, ROWS, TOKENS), _move
)
