"""The grouped product as torch custom ops, on checked arguments. See dispatch.Problem."""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm import dispatch
from grouped_gemm._library import define

_OPERANDS = "Tensor a, Tensor b, Tensor sizes, Tensor? bias, bool trans_a, str? backend"


def _allocate(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    trans_a: bool,
    backend: str | None,
    dtype: torch.dtype,
    order: list[int] | None,
) -> Tensor:
    shape = (sizes.shape[0], a.shape[1], b.shape[1]) if trans_a else (a.shape[0], b.shape[2])
    if order is None:
        return a.new_empty(shape, dtype=dtype)
    return torch.empty_permuted(shape, order, dtype=dtype, device=a.device)


def run(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    trans_a: bool,
    backend: str | None,
    dtype: torch.dtype,
    order: list[int] | None,
) -> Tensor:
    out = _allocate(a, b, sizes, bias, trans_a, backend, dtype, order)
    result = dispatch.run(dispatch.Problem(a, b, sizes, bias, out, trans_a, False), backend)
    if result is None:
        return out
    return result if result.stride() == out.stride() else out.copy_(result)


def _product_into(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    trans_a: bool,
    backend: str | None,
    result: Tensor,
    accumulate: bool,
) -> None:
    problem = dispatch.Problem(a, b, sizes, bias, result, trans_a, accumulate)
    if any(x is not None and _may_overlap(result, x) for x in (a, b, sizes, bias)):
        problem.deliver(run(a, b, sizes, bias, trans_a, backend, result.dtype, None))
    else:
        problem.deliver(dispatch.run(problem, backend))
    torch.autograd.graph.increment_version(result)


def _may_overlap(x: Tensor, y: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    first, second = sorted((x, y), key=Tensor.data_ptr)
    return second.data_ptr() < end(first)


def memory_order(weight: Tensor) -> list[int]:
    """Dimensions by falling stride. A broadcast one has no place in memory, so it goes first."""
    strides = weight.stride()
    broadcast = [dim for dim in range(3) if strides[dim] == 0]
    return broadcast + sorted(set(range(3)) - set(broadcast), key=lambda dim: -strides[dim])


def save(
    ctx: Any, a: Tensor, b: Tensor, sizes: Tensor, trans_a: bool, backend: str | None, *more: Tensor
) -> None:
    """For an op whose arguments start with a, b, sizes and bias."""
    ctx.dtype, ctx.trans_a, ctx.backend = a.dtype, trans_a, backend
    ctx.order = memory_order(b) if b.requires_grad and not trans_a else None
    ctx.save_for_backward(
        a if b.requires_grad else None, b if a.requires_grad else None, sizes, *more
    )


def gradients(
    ctx: Any, grad: Tensor | None, a: Tensor, b: Tensor, sizes: Tensor
) -> tuple[Tensor | None, ...]:
    needs_a, needs_b, _, needs_bias, *options = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    grad = grad.to(ctx.dtype)

    def times(x: Tensor, y: Tensor, trans_a: bool, order: list[int] | None = None) -> Tensor:
        return product(x, y, sizes, None, trans_a, ctx.backend, ctx.dtype, order)

    grad_a = grad_b = grad_bias = None
    if needs_a:
        grad_a = times(b, grad.mT, False) if ctx.trans_a else times(grad, b.mT, False)
    if needs_b:
        grad_b = times(a, grad, not ctx.trans_a, ctx.order)
    if needs_bias:
        grad_bias = column_sums(grad, None, sizes, ctx.backend)
    return grad_a, grad_b, None, grad_bias, *(None for _ in options)


def column_sums(
    matrix: Tensor, weights: Tensor | None, sizes: Tensor, backend: str | None
) -> Tensor:
    """Each group's sum of its weighted rows: a bias is the weight of an input that is always 1."""
    ones = matrix.new_ones(1).expand(matrix.shape[0])
    inputs = (ones if weights is None else weights.to(matrix.dtype)).unsqueeze(1)
    return product(inputs, matrix, sizes, None, True, backend, matrix.dtype, None).squeeze(1)


# `order` lists the result's dimensions as they lie in memory, outermost first.
product = define(
    f"product({_OPERANDS}, ScalarType dtype, int[]? order) -> Tensor",
    run,
    _allocate,
    (
        lambda ctx, inputs, output: save(ctx, *inputs[:3], *inputs[4:6]),
        lambda ctx, grad: gradients(ctx, grad, *ctx.saved_tensors),
    ),
)
product_into = define(
    f"product_into({_OPERANDS}, Tensor(a!) result, bool accumulate) -> ()",
    _product_into,
    lambda *arguments: None,
)
