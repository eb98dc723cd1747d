"""A tensor as a plan sees it: a layout in a buffer, with no address and no row count."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from grouped_gemm.runtime import layout


class Count(enum.Enum):
    """A size that each call gives anew. Without routing the two are equal."""

    TOKENS = "T"
    ROWS = "M"


TOKENS, ROWS = Count.TOKENS, Count.ROWS


class Value(NamedTuple):
    buffer: int  # the call's inputs come first
    dtype: torch.dtype
    shape: tuple[Any, ...]  # of integers, and at most one Count
    strides: tuple[int, ...]  # empty for an input in a layout that only torch's ops can read
    offset: int = 0
    starts_aligned: bool = True
    on_host: bool = False  # although the call is on a GPU

    @property
    def mT(self) -> "Value":
        *leading, rows, columns = self.shape
        strides = (*self.strides[:-2], *self.strides[:-3:-1])
        return self._replace(shape=(*leading, columns, rows), strides=strides)

    @property
    def is_transposed(self) -> bool:
        return bool(self.strides) and layout.is_transposed(self.strides)

    @property
    def is_contiguous(self) -> bool:
        if not self.strides or any(isinstance(size, Count) for size in self.shape[1:]):
            return False
        each = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in each)

    @property
    def padding(self) -> int:
        return layout.padding(self.shape[-1], self.dtype)

    def is_aligned(self, distinct_lines: bool = False) -> bool:
        lines = self.shape, self.strides, self.dtype, distinct_lines
        return self.starts_aligned and bool(self.strides) and layout.lines_align(*lines)

    def narrow(self, dim: int, start: int, length: int) -> "Value":
        shape, moved = list(self.shape), start * self.strides[dim]
        shape[dim] = min(length, shape[dim] - start)
        aligned = self.starts_aligned and not layout.padding(moved, self.dtype)
        return self._replace(shape=tuple(shape), offset=self.offset + moved, starts_aligned=aligned)

    def unsqueeze(self, dim: int) -> "Value":
        """`dim` counts from 0."""
        stride = self.shape[dim] * self.strides[dim] if dim < len(self.shape) else 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        strides = (*self.strides[:dim], stride, *self.strides[dim:])
        return self._replace(shape=shape, strides=strides)

    def first(self) -> "Value":
        return self._replace(shape=self.shape[1:], strides=self.strides[1:])

    def __str__(self) -> str:
        sizes = ", ".join(str(getattr(size, "value", size)) for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the dimensions as they lie in memory. Only the outermost may be a Count."""
    strides, dims = [1] * len(shape), list(order or range(len(shape)))
    for outer, inner in zip(dims[-2::-1], dims[:0:-1], strict=True):
        strides[outer] = strides[inner] * max(shape[inner], 1)
    return tuple(strides)
