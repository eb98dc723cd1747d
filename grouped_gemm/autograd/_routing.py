"""The routing steps as ops of their own. csrc/routing/routing.hpp says what they compute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd._engine import wanted
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.plan import (
    CAST_ROWS,
    MOVE,
    SORT,
    CastOptions,
    MoveInputs,
    MoveOptions,
    SortOptions,
)
from grouped_gemm.runtime.checks import weight_dtype


def sort_slots(
    ids: Tensor, experts: int, backend: str | None, count: int | None = None
) -> Sequence[Tensor]:
    """Each sorted row's slot, each slot's sorted row in the shape of `ids`, and the sizes.

    `count` is the number of rows, if no more slots than that are kept.
    """
    return _sort((ids,), SortOptions(experts, backend), rows=count)


def cast_rows(x: Tensor, backend: str | None) -> Sequence[Tensor]:
    """[T, H] in e4m3, and the scales [T, 1], as precision="fp8" casts them. 16 divides H."""
    return _cast_rows((x,), CastOptions(backend))


def gather(
    x: Tensor, rows: Tensor, weights: Tensor | None, count: int, owned: bool, backend: str | None
) -> Tensor:
    """[T, H] -> [count, H]. `owned` promises that each of those rows belongs to a slot."""
    return _move((rows, x, None, weights), MoveOptions("gather", owned, backend), rows=count)[0]


def combine(
    x: Tensor, rows: Tensor, weights: Tensor | None, owned: bool, backend: str | None
) -> Tensor:
    """[count, H] -> [T, H]."""
    return _move((rows, None, x, weights), MoveOptions("combine", owned, backend))[0]


def dots(tokens: Tensor, ordered: Tensor, rows: Tensor, backend: str | None) -> Tensor:
    """[T, H] and [count, H] -> [T, k], in the type of the weights."""
    return _move((rows, tokens, ordered, None), MoveOptions("dots", False, backend))[0]


def _fake_sort(call: Call) -> list[Tensor]:
    (ids,) = call.tensors
    shapes = (ids.numel() if call.rows is None else call.rows,), ids.shape, (call.options.experts,)
    return [ids.new_empty(shape, dtype=torch.int32) for shape in shapes]


def _fake_cast(call: Call) -> list[Tensor]:
    (x,) = call.tensors
    scales = x.new_empty(x.shape[0], 1, dtype=torch.float32)
    return [x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales]


def _fake_move(call: Call) -> list[Tensor]:
    rows, tokens, ordered, _ = call.tensors
    if call.options.move == "gather":
        return [tokens.new_empty(call.rows, tokens.shape[-1])]
    if call.options.move == "combine":
        return [ordered.new_empty(*rows.shape[:-1], ordered.shape[1])]
    return [tokens.new_empty(rows.shape, dtype=weight_dtype(tokens.dtype))]


def _save(ctx: Any, call: Call, _: object) -> None:
    """Each of the three is needed only for the others' gradients."""
    rows, *three = call.tensors
    needs = ctx.needs_input_grad[1:4]
    ctx.count = call.rows if three[1] is None else three[1].shape[0]
    ctx.save_for_backward(
        rows, *(x if sum(needs) > needs[i] else None for i, x in enumerate(three))
    )


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The three moves are the three derivatives of one sum over tokens, rows and weights."""
    options, needs = ctx.options, MoveInputs(*wanted(ctx)[:4])
    place = {"gather": "ordered", "combine": "tokens", "dots": "weights"}[options.move]
    rows, tokens, ordered, weights = MoveInputs(*ctx.saved_tensors)._replace(**{place: grad})
    rest = options.owned, options.backend
    return [
        None,
        combine(ordered, rows, weights, *rest) if needs.tokens else None,
        gather(tokens, rows, weights, ctx.count, *rest) if needs.ordered else None,
        dots(tokens, ordered, rows, options.backend) if needs.weights else None,
    ]


_cast_rows = Op("cast_rows", CAST_ROWS, 2, _fake_cast)
_sort = Op("sort", SORT, 3, _fake_sort)
_move = Op("move", MOVE, 1, _fake_move, Derivative(_save, _backward))
