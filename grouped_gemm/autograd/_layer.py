"""The ops under mlp and moe, one for each pass. Being opaque to torch.compile keeps them lean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from grouped_gemm import plan
from grouped_gemm.autograd._composed import Composed
from grouped_gemm.autograd._fp8_copies import note_restored, note_saving
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.plan import DIFFERENTIABLE, LAYER, LAYER_BACKWARD, Kept, Layer
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.runtime.layout import memory_order


def fake_forward(call: Call) -> list[Any]:
    inputs = Layer.of(call.tensors, call.options)
    x, ids, (outputs, intermediate) = inputs.x, inputs.ids, inputs.down.shape[-2:]
    rows, width = x.shape[:-1] if ids is None else (ids.numel(),), inputs.up.shape[-2]
    kept = Kept(None if call.options.recompute else x.new_empty((*rows, width)), None)
    if inputs.up_a is not None:
        kept = kept._replace(thin=x.new_empty((*rows, inputs.up_a.shape[1])))
    if plan.keeps_hidden(inputs, call.options):
        kept = kept._replace(hidden=x.new_empty((*rows, intermediate)))
    if ids is not None:
        kept = kept._replace(
            slots=x.new_empty(rows, dtype=torch.int32),
            row_weights=x.new_empty(rows, dtype=weight_dtype(x.dtype)),
            rows=x.new_empty(ids.shape, dtype=torch.int32),
            sizes=x.new_empty(inputs.up.shape[0], dtype=torch.int32),
        )
    return [x.new_empty((*x.shape[:-1], outputs)), *(each if call.keep else None for each in kept)]


def fake_backward(call: Call) -> list[Any]:
    x = call.tensors[0]

    def gradient(index: int, like: Tensor) -> Tensor:
        if Layer._fields[index] in ("x", "weights"):
            return x.new_empty(like.shape, dtype=weight_dtype(x.dtype) if index else x.dtype)
        order = memory_order(like.stride())
        return torch.empty_permuted(like.shape, order, dtype=x.dtype, device=x.device)

    needs = call.options.needs or ()
    return [gradient(i, call.tensors[i]) if needed else None for i, needed in enumerate(needs)]


def flops(call: Call) -> int:
    inputs = Layer.of(call.tensors, call.options)
    rows = math.prod(inputs.x.shape[:-1] if inputs.ids is None else inputs.ids.shape)
    adapters = inputs.up_a, inputs.up_b, inputs.down_a, inputs.down_b
    up, down, up_a, up_b, down_a, down_b = (
        0 if weight is None else 2 * rows * math.prod(weight.shape[-2:])
        for weight in (inputs.up, inputs.down, *adapters)
    )
    if call.options.needs is None:
        return up + down + up_a + up_b + down_a + down_b
    needs = Layer(*call.options.needs)
    through = plan.reaches_pre(needs)
    defers_up, defers_down = call.options.defers or (False, False)
    return (
        up * (needs.x + (needs.up and not defers_up) + call.options.recompute)
        + up_a * (needs.x + needs.up_a)
        + up_b * ((needs.x or needs.up_a) + needs.up_b)
        + down * (through + (needs.down and not defers_down))
        + down_a * (through + needs.down_a + needs.down_b)
        + down_b * ((through or needs.down_a) + needs.down_b)
    )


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


def run_backward(op: Op, ctx: Any, saved: Sequence[Any], *rest: Any) -> Sequence[Any]:
    """`rest` has the op's inputs after the saved ones."""
    needs, pre = ctx.needs_input_grad[:DIFFERENTIABLE], saved[len(LAYER.inputs)]
    if ctx.options.precision is not None:
        note_restored(ctx, *saved[1:3])
    # Unless the graph is retained, the pre-activation's gradient may overwrite it.
    spare = ctx.eager and not torch._C._autograd._get_current_graph_task_keep_graph()
    results = op((*saved, *rest), ctx.options._replace(needs=needs), spare=spare)
    if spare and pre is not None:
        increment_version(pre)
    return results


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    grads = run_backward(layer_backward, ctx, ctx.saved_tensors, grad)
    return [x if needed else None for x, needed in zip(grads, ctx.needs_input_grad, strict=False)]


def _save_backward(ctx: Any, call: Call, _: object) -> None:
    *inputs, _, _, _, slots, _, grad = call.tensors
    ctx.save_for_backward(*inputs, slots, grad)


def _second_derivative(ctx: Any, *cotangents: Any) -> list[Tensor | None]:
    """What was kept lies outside the graph, so this runs the layer again, a step at a time."""
    *inputs, slots, grad = ctx.saved_tensors
    options = ctx.options
    steps = Composed(options, None if slots is None else (slots, *inputs[DIFFERENTIABLE:][:2]))
    free = [i for i in range(DIFFERENTIABLE) if options.needs[i] or ctx.needs_input_grad[i]]
    given = [i for i in free if options.needs[i] and cotangents[i] is not None]

    def run(*leaves: Tensor) -> Tensor:
        tensors = [leaves[free.index(i)] if i in free else x for i, x in enumerate(inputs)]
        return plan.forward(steps, Layer.of(tensors, options), options.activation)[0]

    def gradients(grad: Tensor, *leaves: Tensor) -> list[Tensor]:
        every = torch.func.vjp(run, *leaves)[1](grad)
        return [every[free.index(i)] for i in given]

    first, pull_back = torch.func.vjp(gradients, grad, *(inputs[i] for i in free))[:2]
    grad_grad, *rest = pull_back(
        [cotangents[i].to(x.dtype) for i, x in zip(given, first, strict=True)]
    )
    places = range(len(LAYER_BACKWARD.inputs) - 1)
    return [*(rest[free.index(i)] if i in free else None for i in places), grad_grad]


layer = Op("layer", LAYER, 1 + len(Kept._fields), fake_forward, Derivative(save, _backward), flops)
layer_backward = Op(
    "layer_backward",
    LAYER_BACKWARD,
    DIFFERENTIABLE,
    fake_backward,
    Derivative(_save_backward, _second_derivative, DIFFERENTIABLE),
    flops,
)
