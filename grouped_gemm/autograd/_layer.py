"""The op under mlp and moe. Being opaque to torch.compile keeps it lean."""

from collections.abc import Sequence
from typing import Any

from grouped_gemm import plan
from grouped_gemm.autograd._fp8_copies import note_saving
from grouped_gemm.autograd._layer_backward import gradients
from grouped_gemm.autograd._layer_shapes import fake_forward, flops
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.plan import DIFFERENTIABLE, LAYER, Kept, Layer


def save(ctx: Any, call: Call, results: Sequence[Any]) -> None:
    """What is absent may have come as an empty tensor."""
    count, kept = len(Layer._fields), Kept(*results[1:])
    inputs, parts = Layer._make(call.tensors[:count]), call.tensors[count:]
    pre = None if call.options.recompute else kept.pre
    has_hidden = plan.keeps_hidden(inputs, call.options) and ctx.needs_input_grad[2]
    hidden = kept.hidden if has_hidden else None
    thin = None if inputs.up_a is None else kept.thin
    if call.options.precision is not None:
        note_saving(ctx, inputs.up, inputs.down)
    if inputs.ids is None:
        ctx.save_for_backward(*inputs, *parts, pre, hidden, thin, None, None)
    else:
        routed = *inputs[:DIFFERENTIABLE], kept.rows, kept.sizes, *parts
        ctx.save_for_backward(*routed, pre, None, thin, kept.slots, kept.row_weights)


layer = Op("layer", LAYER, 1 + len(Kept._fields), fake_forward, Derivative(save, gradients), flops)
