"""The op under mlp and moe. Being opaque to torch.compile keeps it lean."""

from collections.abc import Sequence
from typing import Any

from grouped_gemm import plan
from grouped_gemm.autograd._fp8_copies import note_saving
from grouped_gemm.autograd._layer_backward import gradients
from grouped_gemm.autograd._layer_shapes import fake_forward, flops
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.plan import COMMON, DIFFERENTIABLE, LAYER, Kept
from grouped_gemm.steps import Layer


def save(ctx: Any, call: Call, results: Sequence[Any]) -> None:
    """What is absent may have come as an empty tensor."""
    tensors, kept = call.tensors, Kept(*results[1:])
    inputs = Layer(*tensors[:DIFFERENTIABLE], *tensors[COMMON : COMMON + 2])
    pre = None if call.options.recompute else kept.pre
    has_hidden = plan.keeps_hidden(inputs, call.options) and ctx.needs_input_grad[2]
    hidden = kept.hidden if has_hidden else None
    thin = None if inputs.up_a is None else kept.thin
    if call.options.precision is not None:
        note_saving(ctx, inputs.up, inputs.down)
    routing = (None, None, None, inputs.sizes) if inputs.ids is None else kept[3:]
    ctx.save_for_backward(*tensors[:COMMON], pre, hidden, thin, *routing)


layer = Op("layer", LAYER, 1 + len(Kept._fields), fake_forward, Derivative(save, gradients), flops)
