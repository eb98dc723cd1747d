"""The schedule of mlp and moe, after SonicMoE's algebra: see docs/architecture.md."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from grouped_gemm.backends import adapters
from grouped_gemm.plan._spec import FIXED, SLOTS, Counts, Schedule, WeightUse
from grouped_gemm.plan._steps import Steps
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import (
    ROWS,
    TOKENS,
    Activation,
    Differentiate,
    Layer,
    Sorted,
    Value,
    weight,
)

DIFFERENTIABLE = Layer._fields.index("ids")
_PARTS = [f"{name}_{part}" for name in ("up", "down") for part in ("scales", "zeros", "order")]
# Both passes' inputs start so. The forward pass has the ids, the sizes and x's scales next,
# and the backward pass has what was kept.
_COMMON = (*Layer._fields[:DIFFERENTIABLE], *_PARTS, "starts")
COMMON = len(_COMMON)


class LayerOptions(NamedTuple):
    activation: Activation | None  # None for a callable, which no op takes
    backend: str | None = None
    packing: tuple[int, ...] | None = None  # a Packing, if up is quantised
    down_packing: tuple[int, ...] | None = None
    precision: str | None = None
    recompute: bool = False  # the pre-activation, in place of keeping it
    zero_unused: bool = True
    rows_dtype: torch.dtype | None = None  # that x is multiplied in, if it is FP8
    # With these, the adapters' factors are as peft keeps them, and nothing needs a gradient.
    adapter_scales: tuple[float, ...] | None = None


class BackwardOptions(NamedTuple):
    """The forward pass's, and two more."""

    activation: Activation
    backend: str | None
    packing: tuple[int, ...] | None
    down_packing: tuple[int, ...] | None
    precision: str | None
    recompute: bool
    zero_unused: bool
    rows_dtype: torch.dtype | None
    adapter_scales: tuple[float, ...] | None
    needs: tuple[bool, ...]  # which gradients
    defers: tuple[bool, ...]  # whether up's and down's are left to OUTER


def layer_of(inputs: Sequence[Any], options: LayerOptions | BackwardOptions) -> Layer:
    """With each weight as one thing. The backward pass's has no ids and no sizes."""
    *parts, starts = inputs[DIFFERENTIABLE:COMMON]
    up = weight((inputs[1], *parts[:3]), options.packing)
    down = weight((inputs[2], *parts[3:]), options.down_packing)
    is_forward = isinstance(options, LayerOptions)
    ids, sizes, scales = inputs[COMMON : COMMON + 3] if is_forward else (None, None, None)
    return Layer(*(inputs[0], up, down, *inputs[3:DIFFERENTIABLE], ids, sizes, starts, scales))


class Kept(NamedTuple):
    """For the backward pass. Never the gathered tokens, or the experts' outputs."""

    pre: Any
    hidden: Any  # only of a dense layer, whose backward pass is faster with it
    thin: Any = None  # x @ up_a.mT
    slots: Any = None
    row_weights: Any = None
    rows: Any = None
    sizes: Any = None  # the sort's, or those that were given


def kept_of(inputs: Sequence[Any]) -> Kept:
    """Of the backward pass's inputs."""
    return Kept(*inputs[COMMON : COMMON + len(Kept._fields)])


class Operands(NamedTuple):
    """The results that the deferred products need, besides x and `grad`."""

    grad_pre: Value | None = None  # for up's
    scaled: Value | None = None  # for down's
    x_rows: Value | None = None  # these two if a pass has gathered them
    grad_rows: Value | None = None


def forward(
    steps: Any, layer: Layer, activation: object, out: Value | None = None, recompute: bool = False
) -> tuple[Any, Kept]:
    """`steps` is a Steps; or, around a callable activation, torch's autograd.

    The result is `out`, if the down product can write there.
    """
    x, sizes, weights, routing = layer.x, layer.sizes, layer.weights, None
    if layer.ids is not None:
        routing, sizes, weights = steps.sort(layer.ids, weights, layer.up.shape[0], x.dtype)
    elif weights is not None:
        weights = steps.convert(weights, weight_dtype(x.dtype))
    groups = steps.groups(sizes, layer.starts) if routing is None else steps.routed(sizes)

    # A weight applies before the expert's output is rounded, which in fp16 could overflow. It
    # commutes with the down product, but not with its bias.
    is_early = steps.weighs_early and layer.down_bias is None
    early, late = (weights, None) if is_early else (None, weights)
    wide = late is not None and x.dtype == torch.float16
    thin = adapter = None
    if layer.up_a is not None:
        thin, *_ = adapter = steps.adapter(x, layer.up_a, layer.up_b, groups, routing, True)
    up = layer.up.mT, groups, layer.up_bias
    hidden, pre = steps.activated(x, *up, activation, early, routing, adapter, None, recompute)
    adapter = None
    if layer.down_a is not None:
        adapter = steps.adapter(hidden, layer.down_a, layer.down_b, groups, routing, False)
    down = layer.down.mT, groups, layer.down_bias
    dtype = torch.float32 if wide else None
    y = steps.product(hidden, *down, dtype, None, adapter, out if late is None else None)
    if routing is not None:
        y = steps.convert(steps.combine(y, routing, late), x.dtype)
        return y, Kept(pre, None, thin, routing.slots, weights, routing.rows, sizes)
    if late is not None:
        y = steps.weigh(y, late, groups, x.dtype)
    return y, Kept(pre, hidden, thin)


def keeps_hidden(layer: Layer, options: LayerOptions) -> bool:
    is_bare = layer.ids is None and layer.sizes is None and layer.weights is None
    return is_bare and not options.recompute


def reaches_pre(needs: Layer) -> bool:
    """Whether the gradients that are needed take the product through down."""
    return needs.x or needs.up or needs.up_bias or needs.weights or needs.up_a or needs.up_b


def backward(
    steps: Steps, layer: Layer, kept: Kept, grad: Value, options: BackwardOptions, out: Value | None
) -> tuple[Layer, Operands]:
    """The gradients that are needed and not deferred, with x's in `out` if that is given."""
    needs, builder, left = Layer(*options.needs), steps.builder, Operands()
    x, sums = layer.x, weight_dtype(layer.x.dtype)
    groups = steps.routed(kept.sizes) if kept.slots else steps.groups(kept.sizes, layer.starts)
    defers = dict(zip(("up", "down"), options.defers, strict=True))
    routing = kept.slots and Sorted(builder.contiguous(kept.slots), builder.contiguous(kept.rows))
    weights = layer.weights and steps.convert(kept.row_weights or layer.weights, sums)
    parameters = {
        name: steps.gradient_of(value, x.dtype) if needed and not defers.get(name) else None
        for name, value, needed in zip(Layer._fields, layer, needs, strict=True)
        if name not in ("x", "weights")
    }
    grad_weights = builder.empty(layer.weights.shape, sums) if needs.weights else None
    grads = Layer(x=None, weights=grad_weights, **parameters)

    addend = adapter = None
    is_bare = groups.is_dense and weights is None
    with_down = grads.down_bias if is_bare and grads.down else None
    if needs.down_bias and not with_down:
        steps.column_sums(steps.shared.gather(grad, routing), weights, groups, grads.down_bias)
    if needs.weights and layer.down_bias is not None:
        addend = steps.dots(grad, layer.down_bias, groups, routing)
    if layer.down_a is not None and (reaches_pre(needs) or needs.down_a):
        grad_thin = steps.low_rank(grad, layer.down_b, groups, routing)
        adapter = grad_thin, layer.down_a

    scaled: Any = None if options.recompute else kept.hidden
    pre: Any = None if options.recompute else builder.flat(kept.pre)
    lacks_scaled = scaled is None and (needs.down or needs.down_a or needs.down_b)
    if pre is None and (reaches_pre(needs) or lacks_scaled):
        up_adapter = layer.up_a and (kept.thin, layer.up_b.mT)
        pre = steps.product(x, layer.up.mT, groups, layer.up_bias, None, routing, up_adapter)
    if reaches_pre(needs):
        if lacks_scaled:
            scaled = builder.empty((pre.shape[0], layer.down.shape[-1]), x.dtype)
        step = Differentiate(
            options.activation,
            pre,
            weights,
            addend,
            rows=routing and routing.rows,
            scaled=scaled if lacks_scaled else None,
            grad_weights=grads.weights,
            grad_bias=grads.up_bias,
        )
        spare = steps.spec.spare or options.recompute
        grad_pre = steps.differentiated(grad, layer.down, groups, step, routing, adapter, spare)
    elif lacks_scaled:
        scaled = steps.activate(pre, options.activation, weights)
    if needs.down and defers["down"]:
        left = left._replace(scaled=scaled)
    elif needs.down:
        steps.outer(grad, scaled, groups, grads.down, routing, column_sums=with_down)
    if needs.down_a:
        steps.outer(scaled, grad_thin, groups, grads.down_a.mT, None)
    if needs.down_b:
        steps.outer(
            grad, steps.low_rank(scaled, layer.down_a.mT, groups), groups, grads.down_b, routing
        )

    adapter = None
    if layer.up_a is not None and (needs.x or needs.up_a):
        grad_thin = steps.low_rank(grad_pre, layer.up_b, groups)
        adapter = grad_thin, layer.up_a
    if needs.x and out is None:
        by_row = steps.product(grad_pre, layer.up, groups, adapter=adapter)
        grads = grads._replace(
            x=by_row if routing is None else steps.combine(by_row, routing, None)
        )
    if needs.up and defers["up"]:
        left = left._replace(grad_pre=grad_pre)
    elif needs.up:
        steps.outer(x, grad_pre, groups, grads.up.mT, routing)
    if needs.up_a:
        steps.outer(x, grad_thin, groups, grads.up_a.mT, routing)
    if needs.up_b:
        steps.outer(grad_pre, kept.thin, groups, grads.up_b, None)
    if needs.x and out is not None:  # last, since it may be x's memory
        steps.product(grad_pre, layer.up, groups, adapter=adapter, out=out)
    rows = steps.shared.gathered
    return grads, left._replace(
        x_rows=rows.get(x) if defers["up"] else None,
        grad_rows=rows.get(grad) if defers["down"] else None,
    )


def _write_forward(
    steps: Steps, inputs: Sequence[Any], options: LayerOptions
) -> list[Value | None]:
    assert options.activation is not None
    layer, kept, out = layer_of(inputs, options), Kept(None, None), _out(steps, inputs)
    layer = layer._replace(x=steps.scaled(layer.x, layer.x_scales))
    if options.adapter_scales is not None:
        layer = adapters.with_factors(steps.passes, layer, options.adapter_scales)
    y = steps.whole_layer(layer, options.activation)
    if y is None:
        y, kept = forward(steps, layer, options.activation, out, options.recompute)
    if out and y != out:
        steps.shared.copy_rows(y, out, steps.groups(layer.sizes, layer.starts), False)
    if steps.spec.schedule.has_out or not keeps_hidden(layer, options):
        kept = kept._replace(hidden=None)
    return [None if out else y, *(x if steps.spec.keep else None for x in kept)]


def _write_backward(
    steps: Steps, inputs: Sequence[Any], options: BackwardOptions
) -> list[Value | None]:
    layer, grad = layer_of(inputs, options), inputs[len(LAYER_BACKWARD.inputs) - 1]
    grads, left = backward(steps, layer, kept_of(inputs), grad, options, _out(steps, inputs))
    return [*grads[:DIFFERENTIABLE], *(left if steps.spec.schedule.has_out else ())]


def _out(steps: Steps, inputs: Sequence[Value | None]) -> Value | None:
    return inputs[-1] if steps.spec.schedule.has_out else None


def _forward_weights(options: LayerOptions) -> list[WeightUse]:
    return [WeightUse(_UP, False), WeightUse(_DOWN, False)]


def _backward_weights(options: BackwardOptions) -> list[WeightUse]:
    needs = Layer(*options.needs)
    return [
        *[WeightUse(_UP, True)] * needs.x,
        *[WeightUse(_DOWN, True)] * reaches_pre(needs),
        *[WeightUse(_UP, False)] * options.recompute,
    ]


def _counts(inputs: Sequence[str], **counts: Counts) -> tuple[Counts, ...]:
    counts |= {"x": TOKENS, "weights": TOKENS, "grad": TOKENS, "ids": SLOTS, "rows": SLOTS}
    return tuple(counts.get(name, FIXED) for name in inputs)


def _with_out(schedule: Schedule) -> Schedule:
    return dataclasses.replace(
        schedule,
        name=f"{schedule.name}_into",
        inputs=(*schedule.inputs, "out"),
        counts=lambda *arguments: (*schedule.counts(*arguments), TOKENS),
        has_out=True,
    )


_FORWARD = (*_COMMON, "ids", "sizes", "x_scales")
_BACKWARD = (*_COMMON, *Kept._fields, "grad")
_UP, _DOWN, _SLOTS = map(_BACKWARD.index, ("up", "down", "slots"))
_FORWARD_COUNTS = _counts(_FORWARD, x_scales=TOKENS)
_BY_ROW, _BY_SLOT = (
    _counts(_BACKWARD, pre=rows, hidden=rows, thin=rows, slots=rows, row_weights=rows)
    for rows in (TOKENS, ROWS)
)
LAYER = Schedule(
    "layer",
    _FORWARD,
    LayerOptions,
    lambda *_: _FORWARD_COUNTS,
    _write_forward,
    weights=_forward_weights,
)
LAYER_BACKWARD = Schedule(
    "layer_backward",
    _BACKWARD,
    BackwardOptions,
    lambda inputs, _: _BY_ROW if inputs[_SLOTS] is None else _BY_SLOT,
    _write_backward,
    weights=_backward_weights,
)
LAYER_INTO, LAYER_BACKWARD_INTO = _with_out(LAYER), _with_out(LAYER_BACKWARD)
