"""The schedule of mlp and moe, after SonicMoE's algebra: see docs/architecture.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from grouped_gemm.plan._chooser import Chooser
from grouped_gemm.plan._spec import FIXED, SLOTS, Options, Schedule, weight
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import ROWS, TOKENS, Differentiate, Routing, Value


class LayerInputs(NamedTuple):
    """The op's tensors. The first six may need gradients."""

    x: Any
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any
    weights: Any  # by slot if there are ids, and else by row
    ids: Any  # for the backward pass, Routing's rows
    sizes: Any  # with neither these nor ids, the layer is dense
    up_scales: Any
    up_zeros: Any
    up_order: Any
    down_scales: Any
    down_zeros: Any
    down_order: Any


class Layer(NamedTuple):
    """Likewise, with each weight as one thing."""

    x: Any
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any
    weights: Any
    ids: Any
    sizes: Any

    @staticmethod
    def of(inputs: Sequence[Any], options: Options) -> "Layer":
        up = weight((inputs[1], *inputs[8:11]), options.packing)
        down = weight((inputs[2], *inputs[11:14]), options.down_packing)
        return Layer(inputs[0], up, down, *inputs[3:8])


class Kept(NamedTuple):
    """For the backward pass. Never the gathered tokens, or the experts' outputs."""

    pre: Any
    hidden: Any  # only of a dense layer, whose backward pass is faster with it
    slots: Any
    row_weights: Any
    rows: Any
    sizes: Any


def forward(steps: Any, layer: Layer, activation: Any) -> tuple[Any, Kept]:
    """`steps` is a Chooser; or, around a callable activation, torch's autograd."""
    x, sizes, weights, routing = layer.x, layer.sizes, layer.weights, None
    if layer.ids is not None:
        routing, sizes, weights = steps.sort(layer.ids, weights, layer.up.shape[0], x.dtype)
    elif weights is not None:
        weights = steps.convert(weights, weight_dtype(x.dtype))

    # A weight applies before the expert's output is rounded, which in fp16 could overflow. It
    # commutes with the down product, but not with its bias.
    early, late = (weights, None) if layer.down_bias is None else (None, weights)
    wide = late is not None and x.dtype == torch.float16
    hidden, pre = steps.activated(x, layer.up.mT, sizes, layer.up_bias, activation, early, routing)
    y = steps.product(
        hidden, layer.down.mT, sizes, layer.down_bias, torch.float32 if wide else None
    )
    if routing is not None:
        y = steps.convert(steps.combine(y, routing, late), x.dtype)
        return y, Kept(pre, None, routing.slots, weights, routing.rows, sizes)
    if late is not None:
        y = steps.weigh(y, late, sizes, x.dtype)
    return y, Kept(pre, hidden if keeps_hidden(layer) else None, None, None, None, None)


def keeps_hidden(layer: Layer | LayerInputs) -> bool:
    return layer.ids is None and layer.sizes is None and layer.weights is None


def backward(steps: Chooser, layer: Layer, kept: Kept, grad: Value, options: Options) -> list[Any]:
    """The gradients of the first six inputs, where they are needed."""
    assert options.activation is not None and options.needs is not None
    needs = Layer._make((*options.needs, False, False))
    x, sizes, pre = layer.x, layer.sizes, steps.builder.flat(kept.pre)
    sums, contiguous = weight_dtype(x.dtype), steps.builder.contiguous
    routing = layer.ids and Routing(contiguous(kept.slots), contiguous(layer.ids))
    weights = layer.weights and steps.convert(kept.row_weights or layer.weights, sums)
    grad_x = addend = None
    grad_up, grad_down, grad_up_bias, grad_down_bias = (
        steps.gradient_of(parameter) if needed else None
        for parameter, needed in zip(layer[1:5], needs[1:5], strict=True)
    )
    grad_weights = steps.builder.empty(layer.weights.shape, sums) if needs.weights else None

    if grad_down_bias is not None:
        steps.column_sums(steps.gathered(grad, routing), weights, sizes, grad_down_bias)
    if grad_weights is not None and layer.down_bias is not None:
        column = layer.down_bias.unsqueeze(len(layer.down_bias.shape))
        addend = steps.product(steps.gathered(grad, routing), column, sizes, None, sums)

    scaled, grad_pre = kept.hidden, pre
    if needs.x or needs.up or needs.up_bias or needs.weights:
        made = None
        if needs.down and scaled is None:
            scaled = made = steps.builder.empty((pre.shape[0], layer.down.shape[-1]), x.dtype)
        step = Differentiate(
            options.activation,
            pre,
            weights,
            addend,
            rows=routing and routing.rows,
            scaled=made,
            grad_weights=grad_weights,
            grad_bias=grad_up_bias,
        )
        grad_pre = steps.differentiated(grad, layer.down, sizes, step, routing)
    elif needs.down and scaled is None:
        scaled = steps.activate(pre, options.activation, weights)

    if grad_down is not None:
        steps.outer(grad, scaled, sizes, grad_down, routing)
    if needs.x:
        grad_x = steps.product(grad_pre, layer.up, sizes)
        grad_x = grad_x if routing is None else steps.combine(grad_x, routing, None)
    if grad_up is not None:
        steps.outer(x, grad_pre, sizes, grad_up.mT, routing)
    return [grad_x, grad_up, grad_down, grad_up_bias, grad_down_bias, grad_weights]


def _write_forward(steps: Chooser, inputs: Sequence[Any], options: Options) -> list[Any]:
    y, kept = forward(steps, Layer.of(inputs, options), options.activation)
    return [y, *(x if steps.spec.keep else None for x in kept)]


def _write_backward(steps: Chooser, inputs: Sequence[Any], options: Options) -> list[Any]:
    kept = Kept._make((*inputs[-_KEPT - 1 : -1], None, None))
    return backward(steps, Layer.of(inputs, options), kept, inputs[-1], options)


_KEPT = 4  # the others take the places of the ids and the sizes
_COUNTS = (TOKENS, *[FIXED] * 4, TOKENS, SLOTS, *[FIXED] * 7)
_ROUTED, _SORTED = ((*_COUNTS, *[count] * _KEPT, TOKENS) for count in (ROWS, TOKENS))
LAYER = Schedule("layer", LayerInputs._fields, lambda *_: _COUNTS, _write_forward)
LAYER_BACKWARD = Schedule(
    "layer_backward",
    (*LayerInputs._fields, *Kept._fields[:_KEPT], "grad"),
    lambda inputs, _: _SORTED if inputs[6] is None else _ROUTED,
    _write_backward,
)
