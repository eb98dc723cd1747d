"""The routing steps as custom ops with autograd. dispatch/routing.py says what they compute."""

from typing import Any

from torch import Tensor

from grouped_gemm._library import define
from grouped_gemm.dispatch import routing

_MOVE = "Tensor x, Tensor rows, Tensor? weights, SymInt count, bool owned, str? backend"

sort_slots = define(
    "sort_slots(Tensor expert_ids, SymInt experts, str? backend) -> (Tensor, Tensor, Tensor)",
    routing.sort,
    lambda ids, experts, backend: routing.allocate_sort(ids, experts),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, rows, weights, *ctx.rest = inputs
    needs_x = weights is not None and weights.requires_grad
    ctx.save_for_backward(x if needs_x else None, rows, weights)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, rows, weights = ctx.saved_tensors
    grad_x = combine(grad, rows, weights, *ctx.rest) if ctx.needs_input_grad[0] else None
    return grad_x, None, None if x is None else dots(x, grad, rows, ctx.rest[-1]), None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, rows, weights = ctx.saved_tensors
    grad_x = gather(grad, rows, weights, *ctx.rest) if ctx.needs_input_grad[0] else None
    return grad_x, None, None if x is None else dots(grad, x, rows, ctx.rest[-1]), None, None, None


gather = define(
    f"gather({_MOVE}) -> Tensor",
    routing.gather,
    lambda x, rows, weights, count, *_: x.new_empty(count, x.shape[1]),
    (_save, _gather_backward),
)
# It takes gather's arguments, for its own backward pass.
combine = define(
    f"combine({_MOVE}) -> Tensor",
    lambda x, rows, weights, count, owned, backend: routing.combine(x, rows, weights, backend),
    lambda x, rows, *_: x.new_empty(rows.shape[0], x.shape[1]),
    (_save, _combine_backward),
)
dots = define(
    "dots(Tensor tokens, Tensor ordered, Tensor rows, str? backend) -> Tensor",
    routing.dots,
    lambda x, _, rows, backend: x.new_empty(rows.shape, dtype=routing.weight_dtype(x.dtype)),
)
