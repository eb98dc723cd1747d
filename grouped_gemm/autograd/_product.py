"""The op under gmm and linear. Its gradients are products again, so it has every derivative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd._engine import wanted
from grouped_gemm.autograd._fp8_copies import note_restored, note_saving
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.plan import PRODUCT, ProductInputs, ProductOptions
from grouped_gemm.quant.formats import Packing
from grouped_gemm.runtime.layout import memory_order
from grouped_gemm.steps import derivative


def _width(call: Call) -> int:
    packing, trans_b = call.options.packing, call.options.trans_b
    shape = call.tensors[1].shape if packing is None else Packing(*packing)
    return shape[-2] if trans_b else shape[-1]


def _fake(call: Call) -> list[Any]:
    inputs, options, n = ProductInputs(*call.tensors), call.options, _width(call)
    a, dtype = inputs.a, options.dtype or options.rows_dtype or inputs.a.dtype
    if options.trans_a:
        shape = (*(() if inputs.sizes is None else inputs.sizes.shape), a.shape[-1], n)
        order = options.order or range(len(shape))
        return [torch.empty_permuted(shape, list(order), dtype=dtype, device=a.device), None]
    pre = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    if options.activation is None:
        return [pre, None]
    width = n // 2 if options.activation.gated else n
    return [a.new_empty((*a.shape[:-1], width), dtype=dtype), pre if call.keep else None]


def _flops(call: Call) -> int:
    return 2 * math.prod(call.tensors[0].shape) * _width(call)


def _save(ctx: Any, call: Call, results: Sequence[Any]) -> None:
    a, b, _, *rest, _, _ = call.tensors
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.dtype = a.dtype
    ctx.order = memory_order(b.stride()) if needs_b and not call.options.trans_a else None
    pre = None if call.options.activation is None else results[1]
    if call.options.precision is not None:
        note_saving(ctx, b)
    ctx.save_for_backward(pre, a if needs_b else None, b if needs_a else None, *rest)


def _backward(ctx: Any, grad: Any, grad_pre: Tensor | None) -> list[Tensor | None]:
    """Only a second derivative gives the pre-activation a gradient of its own."""
    pre, a, b, sizes, starts, *parts = ctx.saved_tensors
    needs_a, needs_b, needs_bias = wanted(ctx)[:3]
    options = ctx.options
    if pre is not None:
        through = None if grad is None else derivative(options.activation, pre, grad)
        grad = grad_pre if through is None else through if grad_pre is None else through + grad_pre
    if grad is None:
        return []
    grad = grad if grad.dtype == ctx.dtype else grad.to(ctx.dtype)

    def times(x: Tensor, y: Tensor, *parts: Any, **more: Any) -> Tensor:
        tensors = ProductInputs(x, y, None, sizes, starts, *parts)
        more |= {"backend": options.backend, "zero_unused": options.zero_unused}
        return product(tensors, ProductOptions(**more))[0]

    if options.trans_a:
        return [
            times(b, grad, trans_b=True) if needs_a else None,
            times(a, grad) if needs_b else None,
        ]
    grads: list[Tensor | None] = [None] * 3
    if needs_a:
        if options.precision is not None:
            note_restored(ctx, b)
        same = {"packing": options.packing, "precision": options.precision}
        grads[0] = times(grad, b, *parts, trans_b=not options.trans_b, **same)
    if needs_b:
        pair = (grad, a) if options.trans_b else (a, grad)
        grads[1] = times(*pair, trans_a=True, order=ctx.order)
    if needs_bias and sizes is None:
        grads[2] = grad.unsqueeze(0).sum(list(range(grad.dim())))
    elif needs_bias:  # a bias is the weight of an input that is always 1
        ones = grad.new_ones(1).expand(*grad.shape[:-1], 1)
        grads[2] = times(ones, grad, trans_a=True).squeeze(1)
    return grads


# It also gives the pre-activation, if there is one to keep.
product = Op("product", PRODUCT, 2, _fake, Derivative(_save, _backward, results=2), _flops)
product_into = Op("product_into", PRODUCT, 0, lambda call: [], flops=_flops, writes=True)
