"""The shapes of the results of the layer's ops, and their FLOPs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import plan
from grouped_gemm.autograd._op import Call
from grouped_gemm.plan import Kept, LayerOptions
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.runtime.layout import memory_order
from grouped_gemm.steps import Layer


def fake_forward(call: Call) -> list[Any]:
    inputs = plan.layer_of(call.tensors, call.options)
    x, ids, (outputs, intermediate) = inputs.x, inputs.ids, inputs.down.shape[-2:]
    rows, width = _rows(call), inputs.up.shape[-2]
    if call.options.rows_dtype is not None:
        x = x.new_empty(x.shape, dtype=call.options.rows_dtype)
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

    needs = call.options.needs
    return [gradient(i, call.tensors[i]) if needed else None for i, needed in enumerate(needs)]


def fake_forward_into(call: Call) -> list[Any]:
    y, pre, _, *kept = fake_forward(call)
    return [y if call.tensors[-1] is None else None, pre, None, *kept]


def fake_backward_into(call: Call) -> list[Any]:
    layer, grads = plan.layer_of(call.tensors, call.options), fake_backward(call)
    left: list[Tensor | None] = [None] * len(plan.Operands._fields)
    for index, width in enumerate((layer.up.shape[-2], layer.down.shape[-1])):
        if grads[index + 1] is not None and call.options.defers[index]:
            grads[index + 1], left[index] = None, layer.x.new_empty((*_rows(call), width))
    return [grads[0] if call.tensors[-1] is None else None, *grads[1:], *left]


def _rows(call: Call) -> Sequence[int]:
    """The leading dimensions of what lies between the two products."""
    if call.rows is not None:
        return (call.rows,)
    is_forward = isinstance(call.options, LayerOptions)
    layer = plan.layer_of(call.tensors, call.options)
    slots = layer.ids if is_forward else plan.kept_of(call.tensors).slots
    return layer.x.shape[:-1] if slots is None else (slots.numel(),)


def outer_flops(call: Call) -> int:
    return 2 * call.tensors[0].shape[-1] * math.prod(call.tensors[1].shape)


def flops(call: Call) -> int:
    inputs = plan.layer_of(call.tensors, call.options)
    rows = math.prod(_rows(call))
    adapters = inputs.up_a, inputs.up_b, inputs.down_a, inputs.down_b
    up, down, up_a, up_b, down_a, down_b = (
        0 if weight is None else 2 * rows * math.prod(weight.shape[-2:])
        for weight in (inputs.up, inputs.down, *adapters)
    )
    if isinstance(call.options, LayerOptions):
        return up + down + up_a + up_b + down_a + down_b
    needs = Layer(*call.options.needs)
    through = plan.reaches_pre(needs)
    defers_up, defers_down = call.options.defers
    return (
        up * (needs.x + (needs.up and not defers_up) + call.options.recompute)
        + up_a * (needs.x + needs.up_a)
        + up_b * ((needs.x or needs.up_a) + needs.up_b)
        + down * (through + (needs.down and not defers_down))
        + down_a * (through + needs.down_a + needs.down_b)
        + down_b * ((through or needs.down_a) + needs.down_b)
    )
