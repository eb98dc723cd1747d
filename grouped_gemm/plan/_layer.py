"""The schedule of mlp and moe, after SonicMoE's algebra: see docs/architecture.md."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from grouped_gemm.plan._spec import FIXED, SLOTS, Options, Schedule, WeightUse, weight
from grouped_gemm.plan._steps import Steps
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import ROWS, TOKENS, Differentiate, Routing, Value


class Layer(NamedTuple):
    """The op's tensors start so. The buffers of a quantised up and down follow, three for each."""

    x: Any
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any
    weights: Any  # by slot if there are ids, and else by row
    # A low-rank adapter adds b @ a to its weight. a is [E, r, K], and b is [E, N, r].
    up_a: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None
    # The fields above may need gradients.
    ids: Any = None  # for the backward pass, Routing's rows
    sizes: Any = None  # with neither these nor ids, the layer is dense

    @staticmethod
    def of(inputs: Sequence[Any], options: Options) -> "Layer":
        """With each weight as one thing."""
        parts = inputs[_FIELDS : _FIELDS + 6]
        up = weight((inputs[1], *parts[:3]), options.packing)
        down = weight((inputs[2], *parts[3:]), options.down_packing)
        return Layer(inputs[0], up, down, *inputs[3:_FIELDS])


_FIELDS, DIFFERENTIABLE = len(Layer._fields), Layer._fields.index("ids")


class Kept(NamedTuple):
    """For the backward pass. Never the gathered tokens, or the experts' outputs."""

    pre: Any
    hidden: Any  # only of a dense layer, whose backward pass is faster with it
    thin: Any = None  # x @ up_a.mT
    slots: Any = None
    row_weights: Any = None
    rows: Any = None
    sizes: Any = None


def forward(steps: Any, layer: Layer, activation: Any, out: Any = None) -> tuple[Any, Kept]:
    """`steps` is a Steps; or, around a callable activation, torch's autograd.

    The result is `out`, if the down product can write there.
    """
    x, sizes, weights, routing = layer.x, layer.sizes, layer.weights, None
    if layer.ids is not None:
        routing, sizes, weights = steps.sort(layer.ids, weights, layer.up.shape[0], x.dtype)
    elif weights is not None:
        weights = steps.convert(weights, weight_dtype(x.dtype))

    # A weight applies before the expert's output is rounded, which in fp16 could overflow. It
    # commutes with the down product, but not with its bias.
    is_early = steps.weighs_early and layer.down_bias is None
    early, late = (weights, None) if is_early else (None, weights)
    wide = late is not None and x.dtype == torch.float16
    thin = adapter = None
    if layer.up_a is not None:
        thin = steps.low_rank(x, layer.up_a.mT, sizes, routing)
        adapter = thin, layer.up_b.mT
    up = layer.up.mT, sizes, layer.up_bias
    hidden, pre = steps.activated(x, *up, activation, early, routing, adapter)
    adapter = None
    if layer.down_a is not None:
        adapter = steps.low_rank(hidden, layer.down_a.mT, sizes), layer.down_b.mT
    down = layer.down.mT, sizes, layer.down_bias
    dtype = torch.float32 if wide else None
    y = steps.product(hidden, *down, dtype, None, adapter, out if late is None else None)
    if routing is not None:
        y = steps.convert(steps.combine(y, routing, late), x.dtype)
        return y, Kept(pre, None, thin, routing.slots, weights, routing.rows, sizes)
    if late is not None:
        y = steps.weigh(y, late, sizes, x.dtype)
    return y, Kept(pre, hidden, thin)


def keeps_hidden(layer: Layer, options: Options) -> bool:
    is_bare = layer.ids is None and layer.sizes is None and layer.weights is None
    return is_bare and not options.recompute and options.defers is None


def reaches_pre(needs: Layer) -> bool:
    """Whether the gradients that are needed take the product through down."""
    return needs.x or needs.up or needs.up_bias or needs.weights or needs.up_a or needs.up_b


def backward(
    steps: Steps, layer: Layer, kept: Kept, grad: Value, options: Options, out: Value | None
) -> Layer:
    """The gradients that are needed, with x's in `out` if that is given.

    In a deferred one's place is the operand that its product needs besides x or `grad`.
    """
    assert options.activation is not None and options.needs is not None
    needs, builder = Layer(*options.needs), steps.builder
    x, sizes, sums = layer.x, layer.sizes, weight_dtype(layer.x.dtype)
    defers = dict(zip(("up", "down"), options.defers or (False, False), strict=True))
    routing = layer.ids and Routing(builder.contiguous(kept.slots), builder.contiguous(layer.ids))
    weights = layer.weights and steps.convert(kept.row_weights or layer.weights, sums)
    parameters = {
        name: steps.gradient_of(value, x.dtype) if needed and not defers.get(name) else None
        for name, value, needed in zip(Layer._fields, layer, needs, strict=True)
        if name not in ("x", "weights")
    }
    grad_weights = builder.empty(layer.weights.shape, sums) if needs.weights else None
    grads = Layer(x=None, weights=grad_weights, **parameters)

    addend = adapter = None
    is_bare = sizes is None and weights is None
    with_down = grads.down_bias if is_bare and grads.down else None
    if needs.down_bias and not with_down:
        steps.column_sums(steps.shared.gather(grad, routing), weights, sizes, grads.down_bias)
    if needs.weights and layer.down_bias is not None:
        column = layer.down_bias.unsqueeze(len(layer.down_bias.shape))
        addend = steps.product(grad, column, sizes, None, sums, routing)
    if layer.down_a is not None and (reaches_pre(needs) or needs.down_a):
        grad_thin = steps.low_rank(grad, layer.down_b, sizes, routing)
        adapter = grad_thin, layer.down_a

    scaled: Any = None if options.recompute else kept.hidden
    pre: Any = None if options.recompute else builder.flat(kept.pre)
    lacks_scaled = scaled is None and (needs.down or needs.down_a or needs.down_b)
    if pre is None and (reaches_pre(needs) or lacks_scaled):
        up_adapter = layer.up_a and (kept.thin, layer.up_b.mT)
        pre = steps.product(x, layer.up.mT, sizes, layer.up_bias, None, routing, up_adapter)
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
        grad_pre = steps.differentiated(grad, layer.down, sizes, step, routing, adapter)
    elif lacks_scaled:
        scaled = steps.activate(pre, options.activation, weights)
    if needs.down and defers["down"]:
        grads = grads._replace(down=scaled)
    elif needs.down:
        steps.outer(grad, scaled, sizes, grads.down, routing, column_sums=with_down)
    if needs.down_a:
        steps.outer(scaled, grad_thin, sizes, grads.down_a.mT, None)
    if needs.down_b:
        steps.outer(
            grad, steps.low_rank(scaled, layer.down_a.mT, sizes), sizes, grads.down_b, routing
        )

    adapter = None
    if layer.up_a is not None and (needs.x or needs.up_a):
        grad_thin = steps.low_rank(grad_pre, layer.up_b, sizes)
        adapter = grad_thin, layer.up_a
    if needs.x and out is None:
        by_row = steps.product(grad_pre, layer.up, sizes, adapter=adapter)
        grads = grads._replace(
            x=by_row if routing is None else steps.combine(by_row, routing, None)
        )
    if needs.up and defers["up"]:
        grads = grads._replace(up=grad_pre)
    elif needs.up:
        steps.outer(x, grad_pre, sizes, grads.up.mT, routing)
    if needs.up_a:
        steps.outer(x, grad_thin, sizes, grads.up_a.mT, routing)
    if needs.up_b:
        steps.outer(grad_pre, kept.thin, sizes, grads.up_b, None)
    if needs.x and out is not None:  # last, since it may be x's memory
        steps.product(grad_pre, layer.up, sizes, adapter=adapter, out=out)
    return grads


def _write_forward(steps: Steps, inputs: Sequence[Any], options: Options) -> list[Any]:
    assert options.activation is not None
    layer, kept, out = Layer.of(inputs, options), Kept(None, None), _out(steps, inputs)
    y = steps.whole_layer(layer, options.activation)
    if y is None:
        y, kept = forward(steps, layer, options.activation, out)
    if out and y != out:
        steps.builder.copy(y, out)
    kept = kept if keeps_hidden(layer, options) else kept._replace(hidden=None)
    return [None if out else y, *(x if steps.spec.keep else None for x in kept)]


def _write_backward(steps: Steps, inputs: Sequence[Any], options: Options) -> Sequence[Any]:
    *kept, grad = inputs[len(_INPUTS) : len(LAYER_BACKWARD.inputs)]
    layer, out = Layer.of(inputs, options), _out(steps, inputs)
    grads = backward(steps, layer, Kept(*kept), grad, options, out)[:DIFFERENTIABLE]
    if options.defers is None:
        return grads
    rows = map(steps.shared.gathered.get, (layer.x, grad))
    return [
        *grads,
        *(x if defers else None for x, defers in zip(rows, options.defers, strict=True)),
    ]


def _out(steps: Steps, inputs: Sequence[Any]) -> Value | None:
    return inputs[-1] if steps.spec.schedule.has_out else None


def _weights(options: Options) -> list[WeightUse]:
    def use(name: str, copy: str, transposed: bool) -> WeightUse:
        return WeightUse(_INPUTS.index(name), LAYER_BACKWARD.inputs.index(copy), transposed)

    if options.needs is None:
        return [use("up", "up_scales", False), use("down", "down_scales", False)]
    needs = Layer(*options.needs)
    return [
        *[use("up", "up_scales", True)] * needs.x,
        *[use("down", "down_scales", True)] * reaches_pre(needs),
        *[use("up", "pre", False)] * options.recompute,
    ]


def _backward_counts(inputs: Sequence[Any], options: Options) -> Sequence[Any]:
    return _BACKWARD_COUNTS[inputs[DIFFERENTIABLE] is not None][options.recompute]


def _with_out(schedule: Schedule) -> Schedule:
    return dataclasses.replace(
        schedule,
        name=f"{schedule.name}_into",
        inputs=(*schedule.inputs, "out"),
        counts=lambda *arguments: (*schedule.counts(*arguments), TOKENS),
        has_out=True,
    )


_PARTS = [f"{name}_{part}" for name in ("up", "down") for part in ("scales", "zeros", "order")]
_INPUTS = (*Layer._fields, *_PARTS)
_KEPT = Kept._fields[:-2]  # the last two take the places of the ids and the sizes
_COUNTS = tuple({"x": TOKENS, "weights": TOKENS, "ids": SLOTS}.get(x, FIXED) for x in _INPUTS)
# By whether it is routed, and whether it recomputes. Then `pre` and `hidden` may hold a copy of up.
_BACKWARD_COUNTS = [
    [(*_COUNTS, *[first] * 2, *[count] * (len(_KEPT) - 2), TOKENS) for first in (count, FIXED)]
    for count in (TOKENS, ROWS)
]
LAYER = Schedule("layer", _INPUTS, lambda *_: _COUNTS, _write_forward, weights=_weights)
LAYER_BACKWARD = Schedule(
    "layer_backward",
    (*_INPUTS, *_KEPT, "grad"),
    _backward_counts,
    _write_backward,
    weights=_weights,
)
LAYER_INTO, LAYER_BACKWARD_INTO = _with_out(LAYER), _with_out(LAYER_BACKWARD)
