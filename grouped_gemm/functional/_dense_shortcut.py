"""The commonest training step of a dense MLP, for less of the host's time than the ops take.

It takes only calls that the full path would pass to the same kernels unchanged but for
autocast's casts, and leaves all others, and so every error, to that path.
"""

import math
from typing import Any

import torch
from torch import Tensor

from grouped_gemm._checks import MAX_DIMENSION, autocast_dtype, cast
from grouped_gemm._library import eager_apply, needs_dispatcher, needs_gradient
from grouped_gemm.dispatch import dense, fused
from grouped_gemm.dispatch import dense_mlp as passes
from grouped_gemm.dispatch.alignment import is_flat
from grouped_gemm.functional import _dense_mlp as ops
from grouped_gemm.functional._activation import Activation, encode

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)  # the types that it casts


def mlp(inputs: tuple[Any, ...], activation: Activation) -> Tensor | None:
    """`inputs` are x, up, down and the two biases."""
    x, up, down, up_bias, down_bias = inputs
    tensors = [x, up, down, *[bias for bias in inputs[3:] if bias is not None]]
    if not needs_gradient(*tensors) or needs_dispatcher(tensors):
        return None
    device, autocast = x.device, autocast_dtype(x)
    dtype = autocast or x.dtype
    if not fused.available(device, dtype, None):
        return None
    dtypes = _AUTOCAST if autocast else (dtype,)
    for tensor in tensors:
        if not (tensor.device == device and tensor.dtype in dtypes and is_flat(tensor)):
            return None
    if not x.dim() or down.dim() != 2:
        return None
    (*leading, depth), (n, intermediate), gated = x.shape, down.shape, activation.gated
    rows, width = math.prod(leading), intermediate * (1 + gated)
    if (
        up.shape != (width, depth)
        or (up_bias is not None and up_bias.shape != (width,))
        or (down_bias is not None and down_bias.shape != (n,))
        or (depth | n | intermediate) % fused.VECTOR
        or 0 in (rows, depth, n, intermediate)
        or max(n, intermediate) > MAX_DIMENSION
        or not dense.prefers_hopper(rows, width, depth, gated)
    ):
        return None
    x, *parameters = cast(dtype, *inputs) if autocast else inputs
    if len(leading) == 1:
        return _step(x, *parameters, activation)
    return _step(x.view(rows, depth), *parameters, activation).view(*leading, n)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, activation = arguments
        ctx.activation = activation
        ctx.layer = layer = passes.describe(inputs, encode(activation))
        out, pre, hidden = ops.allocate(*inputs)
        passes.forward(layer, inputs, out, pre, hidden)
        ops.keep(ctx, inputs, pre, hidden)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pre, hidden, *inputs = saved = ctx.saved_tensors
        # A hook on saved tensors may give them back in another layout.
        operands = *inputs[:3], grad, pre, pre if hidden is None else hidden
        if torch.is_grad_enabled() or needs_dispatcher((grad,)) or not all(map(is_flat, operands)):
            return ops.gradients(ctx, grad, saved)
        needs = zip(inputs, ctx.needs_input_grad, strict=False)
        grads = [torch.empty_like(x) if needed else None for x, needed in needs]
        passes.backward(ctx.layer, operands, grads)
        return *grads, None


_step = eager_apply(_Step)
