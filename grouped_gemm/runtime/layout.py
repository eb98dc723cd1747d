"""How tensors lie in memory, for kernels that move 16 bytes at a time.

A tensor is aligned if its last dimension is contiguous and each line along it starts on 16 bytes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16


def lines_align(
    shape: Sequence[Any], strides: Sequence[int], dtype: torch.dtype, distinct_lines: bool
) -> bool:
    """Given that the first line does. With distinct_lines, no two may share memory."""
    step, least = ALIGNMENT // dtype.itemsize, shape[-1] if distinct_lines else 0
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return strides[-1] == 1 and all(n == 1 or not (s % step or s < least) for n, s in outer)


def padding(columns: int, dtype: torch.dtype) -> int:
    """That makes a line whole vectors."""
    return -columns % (ALIGNMENT // dtype.itemsize)


def is_transposed(strides: Sequence[int]) -> bool:
    return strides[-1] != 1 and strides[-2] == 1


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Dimensions by falling stride. A broadcast one has no place in memory, so it goes first."""
    dims = range(len(strides))
    placed = sorted((dim for dim in dims if strides[dim] != 0), key=lambda dim: -strides[dim])
    return *(dim for dim in dims if dim not in placed), *placed


def aligned(x: Tensor, distinct_lines: bool = False) -> Tensor:
    """The tensor, or an aligned copy."""
    if x.data_ptr() % ALIGNMENT == 0 and lines_align(x.shape, x.stride(), x.dtype, distinct_lines):
        return x
    return empty(x, x.shape, x.dtype).copy_(x)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An aligned tensor on the device of `like`."""
    *leading, columns = shape
    more = padding(columns, dtype)
    whole = like.new_empty(*leading, columns + more, dtype=dtype)
    return whole[..., :columns] if more else whole


def flat(x: Tensor) -> Tensor:
    """Contiguous and on 16 bytes."""
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def padded(x: Tensor, *amounts: int) -> Tensor:
    """With that many zeros at the end of the last dimension, of the one before it, and so on."""
    if not any(amounts):
        return x
    # F.pad has no FP8, and in torch 2.6 and 2.7 refuses to leave a dimension empty.
    ends = (0,) * (x.dim() - len(amounts)) + amounts[::-1]
    result = x.new_zeros([size + end for size, end in zip(x.shape, ends, strict=True)])
    result[tuple(slice(size) for size in x.shape)] = x
    return result


def overlaps(out: Tensor, inputs: Sequence[Tensor | None]) -> bool:
    """Whether it might."""

    def span(x: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()

    start, end = span(out)
    spans = (span(x) for x in inputs if x is not None)
    return any(other_start < end and start < other_end for other_start, other_end in spans)
