"""Cuts and joins quantised weights along their first dimension: by matrices, or one by rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grouped_gemm.quant.formats import Levels, Packed, Packing
from grouped_gemm.runtime.constants import STRIP

if TYPE_CHECKING:
    from grouped_gemm.quant._weight import QuantizedWeight


def is_reshaped(weight: QuantizedWeight) -> bool:
    """Whether its last two dimensions are no longer its matrices'."""
    *_, n, k = weight.packing
    return tuple(weight.shape[-2:]) != ((k, n) if weight.transposed else (n, k))


def can_cut(weight: QuantizedWeight) -> bool:
    return not is_reshaped(weight) and (weight.dim() > 2 or not weight.transposed)


def cut(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """A view. Rows that split a strip are copied, and `copy` then writes them back too."""
    data, shape = weight.packed(), (stop - start, *weight.shape[1:])
    if shape == weight.shape:
        return weight.like(data)
    marks = weight.marks._replace(room=None if start else len(weight))
    if weight.dim() > 2:
        each = math.prod(weight.shape[1:-2])
        return weight.like(data.map(lambda x: x[start * each : stop * each]), shape, marks=marks)
    if start % STRIP or (stop % STRIP and stop < data.n) or weight.marks.origin:
        rows = data.with_levels(_rows([data.levels()], slice(start, stop)))
        whole, first = weight.marks.origin or (data, 0)
        return weight.like(rows, shape, marks=marks._replace(origin=(whole, first + start)))
    strips = data.map(lambda x: x[:, start // STRIP : -(-stop // STRIP)])
    return weight.like(strips._replace(order=data.order, n=stop - start), shape, marks=marks)


def can_join(weights: Sequence[QuantizedWeight]) -> bool:
    first = weights[0]
    if not all(map(can_cut, weights)) or len({_kind(weight) for weight in weights}) > 1:
        return False
    return first.dim() > 2 or first.order is None


def joined(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    first, parts = weights[0], [weight.packed() for weight in weights]
    if first.dim() > 2:
        each = zip(*(data[:4] for data in parts), strict=True)
        data = Packed._make(
            (*(None if x[0] is None else torch.cat(x) for x in each), *parts[0][4:])
        )
    else:
        data = parts[0].with_levels(_rows([data.levels() for data in parts]))
    shape = sum(map(len, weights)), *first.shape[1:]
    return first.like(data, shape, marks=first.marks._replace(room=None, origin=None))


def zeros(weight: QuantizedWeight, length: int) -> QuantizedWeight:
    """In its format."""
    data, shape = weight.packed(), (length, *weight.shape[1:])
    count, n = (math.prod(shape[:-2]), data.n) if weight.dim() > 2 else (1, length)
    # Any finite scales will do, and these stand for a number in every format.
    new = data.map(lambda x: x.new_zeros(count, -(-n // STRIP), *x.shape[2:]))._replace(n=n)
    if data.format.takes_factors:
        new.scale_bits.view(torch.float32).fill_(2)
    if data.order is not None:
        columns = data.order[0] if weight.dim() == 2 else torch.arange(data.k, device=weight.device)
        new = new._replace(order=columns.repeat(count, 1))
    return weight.like(new, shape, marks=weight.marks._replace(room=None, origin=None))


def padded(weight: QuantizedWeight, length: int) -> QuantizedWeight:
    return (
        weight if length == len(weight) else joined([weight, zeros(weight, length - len(weight))])
    )


def gathered(
    like: QuantizedWeight, parts: Sequence[Tensor], length: int, ranks: int
) -> QuantizedWeight:
    """From the parts of that many weights of that length, each joined along its first dimension."""
    given = iter(parts)
    data, shape = like.packed().map(lambda _: next(given)), (ranks * length, *like.shape[1:])
    marks = like.marks._replace(room=None, origin=None)
    if like.dim() > 2:
        return like.like(data, shape, marks=marks)
    data = data._replace(n=length)
    if length % STRIP:
        data = data.with_levels(_rows([data.matrix(rank).levels() for rank in range(ranks)]))
    else:
        data = data.map(lambda x: x.flatten(0, 1).unsqueeze(0) if x.dim() == 3 else x)
    order = None if data.order is None else data.order[:1]
    return like.like(data._replace(order=order, n=shape[0]), shape, marks=marks)


def copy(target: QuantizedWeight, source: QuantizedWeight) -> None:
    """Of one shape and format."""
    for own, given in zip(target.packed()[:4], source.packed()[:4], strict=True):
        if own is not None and given is not None:
            own.copy_(given)
    if target.marks.origin is not None:
        (whole, start), rows = target.marks.origin, target.packed().levels()
        levels = whole.levels()
        around = (
            _rows([levels], slice(start)),
            _rows([levels], slice(start + target.packing[-2], None)),
        )
        new = whole.with_levels(_rows([around[0], rows, around[1]]))
        for own, given in zip(whole[:4], new._replace(order=target.order)[:4], strict=True):
            if own is not None and given is not None:
                own.copy_(given)


def refill(target: Packed, source: Packed) -> None:
    """With the same numbers as before, so what autograd has saved stays valid."""
    for own, given in zip(target[:3], source[:3], strict=True):
        if own is not None and given is not None:
            own.data.copy_(given[:, : own.shape[1]])


def fit(target: QuantizedWeight, source: QuantizedWeight) -> bool:
    return (_kind(target), target.shape) == (_kind(source), source.shape)


def _kind(weight: QuantizedWeight) -> tuple[object, ...]:
    packing = Packing(*weight.packing)
    return *packing[:4], packing.k, weight.transposed, weight.shape[1:]


def _rows(parts: Sequence[Levels], rows: slice = slice(None)) -> Levels:
    """Those rows of them all, one after another. Older torch joins no FP8."""

    def join(tensors: Sequence[Tensor]) -> Tensor:
        same = torch.uint8 if tensors[0].element_size() == 1 else tensors[0].dtype
        return torch.cat([x.view(same) for x in tensors], 1)[:, rows].view(tensors[0].dtype)

    return Levels._make(
        None if each[0] is None else join(each) for each in zip(*parts, strict=True)
    )
