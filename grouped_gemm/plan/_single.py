"""The schedules of the ops that are one step: a product, a sort, a move of rows, or a cast."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from grouped_gemm.plan._spec import FIXED, SLOTS, Options, Schedule, WeightUse, weight
from grouped_gemm.plan._steps import Steps
from grouped_gemm.steps import ROWS, TOKENS, Ending, Product, Routing


class ProductInputs(NamedTuple):
    a: Any
    b: Any
    bias: Any
    sizes: Any  # without them the product is dense, and b, the bias and a stack have no E
    b_scales: Any = None
    b_zeros: Any = None
    b_order: Any = None
    out: Any = None


class MoveInputs(NamedTuple):
    """A move takes two of the last three, and gives the other. Absent weights are all 1."""

    rows: Any
    tokens: Any
    ordered: Any
    weights: Any


def _product(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    """Gives the result, unless `out` takes it, and the pre-activation, if it is to be kept."""
    a, b, bias, sizes, *parts, out = values
    b = weight((b, *parts), options.packing)
    b = b.mT if options.trans_b else b
    dtype, pre = out.dtype if out else options.dtype or a.dtype, None
    if out and not options.activation and not steps.spec.overlapping:
        steps.multiply(Product(a, b, sizes, out, bias, options.trans_a, options.accumulate))
        return [None, None]
    if options.trans_a:
        shape = (*(sizes.shape if sizes else ()), a.shape[1], b.shape[1])
        result = steps.outer(a, b, sizes, steps.builder.empty(shape, dtype, options.order), None)
    elif options.activation:
        result, pre = steps.activated(a, b, sizes, bias, options.activation, dtype=dtype)
    else:
        result = steps.product(a, b, sizes, bias, dtype)
    if out:
        steps.builder.copy(result, out, options.accumulate)
    return [None if out else result, pre]


def _ended(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    a, whole_bias, residual, bias, *parts = values
    multiplies, relu = options.ending or ()
    ending = Ending(whole_bias, residual, multiplies, relu)
    return [steps.ended(a, weight(parts, options.packing).mT, bias, options.activation, ending)]


def _sort(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    routing, sizes, _ = steps.sort(values[0], None, options.experts, values[0].dtype)
    return [*routing, sizes]


def _move(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    rows, tokens, ordered, weights = values
    if options.move == "gather":
        return [steps.passes.gather(tokens, rows, weights, options.owned)]
    if options.move == "combine":
        return [steps.passes.combine(ordered, rows, weights)]
    return [steps.passes.dots(tokens, ordered, rows)]


def _outer(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    """A weight's gradient into `out`. With slots, `a` holds the tokens."""
    a, b, sizes, slots, rows, out = values
    routing = slots and Routing(*map(steps.builder.contiguous, (slots, rows)))
    steps.outer(a, b, sizes, out, routing, options.accumulate)
    return []


def _cast(steps: Steps, values: Sequence[Any], options: Options) -> list[Any]:
    """The FP8 copy of a weight, if products with that `x` would use one."""
    x, plain = values
    copy = steps.shared.fp8_copy(plain.mT if options.trans_b else plain, x.dtype)
    return [None, None] if copy is None else list(copy.parts[:2])


def _weights(options: Options) -> list[WeightUse]:
    place = ProductInputs._fields.index
    use = WeightUse(place("b"), place("b_scales"), not options.trans_b)
    return [] if options.trans_a else [use]


_PLAIN, _TRANS_A = (TOKENS, *[FIXED] * 6, TOKENS), (TOKENS, TOKENS, *[FIXED] * 6)
PRODUCT = Schedule(
    "product",
    ProductInputs._fields,
    lambda _, options: _TRANS_A if options.trans_a else _PLAIN,
    _product,
    has_out=True,
    weights=_weights,
)
_SORTED, _ROUTED = ((TOKENS, count, FIXED, ROWS, SLOTS, FIXED) for count in (TOKENS, ROWS))
OUTER = Schedule(
    "outer",
    ("a", "b", "sizes", "slots", "rows", "out"),
    lambda inputs, _: _SORTED if inputs[3] is None else _ROUTED,
    _outer,
    has_out=True,
)
ENDED = Schedule(
    "ended_product",
    ("a", "whole_bias", "residual", "bias", "b", "b_scales", "b_zeros", "b_order"),
    lambda *_: (*[TOKENS] * 3, *[FIXED] * 5),
    _ended,
)
CAST = Schedule("cast", ("x", "weight"), lambda *_: (TOKENS, FIXED), _cast)
SORT = Schedule("sort", ("ids",), lambda *_: (SLOTS,), _sort)
MOVE = Schedule("move", MoveInputs._fields, lambda *_: (TOKENS, TOKENS, ROWS, TOKENS), _move)
