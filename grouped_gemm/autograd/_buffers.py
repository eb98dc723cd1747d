"""The layer with a trainer's buffers: for its result, x's gradient and the weights' gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd import _layer, _loan
from grouped_gemm.autograd._layer_backward import Buffers, GradBuffer, gradients, hand_over
from grouped_gemm.autograd._layer_shapes import fake_forward_into, flops
from grouped_gemm.autograd._op import Call, Op
from grouped_gemm.autograd._sms import reserve_sms, reserved
from grouped_gemm.backends.spans import copy_used
from grouped_gemm.plan import LAYER_INTO, Kept, LayerOptions
from grouped_gemm.runtime import checks as check
from grouped_gemm.steps import Layer


def layer_with_buffers(
    tensors: Sequence[Any], options: LayerOptions, buffers: Buffers, rows: int | None
) -> Tensor:
    """Its arguments are checked already."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return _WithBuffers.apply(*tensors, options, buffers, rows)
    y = _forward_into((*tensors, buffers.out), options, rows=rows)[0]
    return y if buffers.out is None else buffers.out


def around_composed(
    run: Callable[[Layer], Tensor], layer: Layer, buffers: Buffers, zero_unused: bool
) -> Tensor:
    """For a callable activation. Its ops make their own results, which are then copied or added."""

    def copy(buffer: Tensor, rows: Tensor) -> Tensor:
        if zero_unused or layer.sizes is None:
            return buffer.detach().copy_(rows)
        return copy_used(buffer.detach(), rows, layer.sizes, layer.starts)

    def lend(buffer: Tensor, grad: Tensor, node: Any) -> Tensor:
        _loan.require_free(buffer)
        return _loan.lend(copy(buffer, grad), node)

    for name, buffer in zip(("up", "down"), buffers.weights, strict=True):
        if buffer is not None:
            add = partial(_add_whole, name, buffer)
            layer = layer._replace(**{name: _Intercept.apply(getattr(layer, name), add)})
    if buffers.input_grad is not None:
        layer = layer._replace(x=_Intercept.apply(layer.x, partial(lend, buffers.input_grad)))
    y = run(layer)
    return y if buffers.out is None else copy(buffers.out, y)


class _WithBuffers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.options, buffers, rows = arguments
        y, pre, _, *kept = _forward_into.keeping((*tensors, buffers.out), ctx.options, rows)
        ctx.eager, ctx.buffers, ctx.reserved_sms = True, buffers, reserved.sms
        _layer.save(ctx, Call(tensors, ctx.options, True, None, 0), (y, pre, None, *kept))
        # A new tensor in that memory, so that a buffer never holds an earlier step's graph.
        return y if buffers.out is None else buffers.out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "create_graph is True, but grad_buffers, out and input_grad_out have no second "
                "derivative; expected a call without them"
            )
        with reserve_sms(ctx.reserved_sms or reserved.sms):
            grads = gradients(ctx, grad, ctx.buffers)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _add_whole(name: str, given: GradBuffer, grad: Tensor, _: object) -> Tensor | None:
    def add(buffer: Tensor, *, accumulate: bool = True) -> None:
        check.grad_buffer(name, buffer, grad.shape, grad)
        (Tensor.add_ if accumulate else Tensor.copy_)(buffer.detach(), grad)

    return hand_over(given, add)


class _Intercept(torch.autograd.Function):
    """The tensor. Its gradient is a function of the one that comes, and of the node it goes to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor, Any], Tensor | None]) -> Tensor:
        ctx.function = function
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.function(grad, ctx.next_functions[0][0]), None


_forward_into = Op(
    "layer_into", LAYER_INTO, 1 + len(Kept._fields), fake_forward_into, None, flops, True
)
