"""What a weight format says: how to round to it, and what its bits mean."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.constants import STRIP
from grouped_gemm.runtime.layout import padded


class Levels(NamedTuple):
    """Matrices [e, n, K] in a format, not yet packed."""

    values: Tensor  # integers, whose low bits are stored
    scales: Tensor  # [e, n, groups]
    zeros: Any = None  # likewise
    factors: Any = None  # [e, n, 2]: each row's multiplier and divisor


class Source(NamedTuple):
    """What `round` is asked for, and knows of the whole weight."""

    symmetric: bool
    dtype: torch.dtype
    grouped: bool  # or else each row is one group
    peaks: Any = None  # [e, 1, 1], each matrix's largest magnitude, if the format takes factors


class Format(abc.ABC):
    name: str  # also that of its unpacker in C++
    code: int  # in a stored header
    bits: int
    group_sizes: tuple[int | None, ...]  # the first is the default
    value_types: tuple[torch.dtype, ...]
    scale_types: tuple[torch.dtype, ...]
    takes_zeros = takes_factors = False
    fp8_room = 0  # the power of two by which an FP8 product enlarges the values, if it rounds them
    by_word = False  # a piece has all lanes' first words, then their second ones, and so on
    block_rows = STRIP  # `round` gets a matrix's rows in multiples of this, except for its last

    @abc.abstractmethod
    def round(self, groups: Tensor, source: Source) -> Levels:
        """fp32 [e, n, groups, size]. The values keep that shape."""

    @abc.abstractmethod
    def accept(self, given: Levels) -> Levels:
        """Checks what a caller gave, and returns it as it is stored."""

    @abc.abstractmethod
    def scale_words(self, groups: int) -> int:
        """How many int32 hold a strip's scales."""

    @abc.abstractmethod
    def pack_scales(self, levels: Levels) -> Tensor:
        """[e, strips, words]."""

    @abc.abstractmethod
    def stored_scales(self, words: Tensor) -> tuple[Tensor, Tensor | None]:
        """The reverse: the scales and the factors of Levels."""

    @abc.abstractmethod
    def unpack_scales(self, words: Tensor) -> Tensor:
        """What they stand for: fp32 [e, n, groups]."""

    @abc.abstractmethod
    def decode(self, values: Tensor) -> Tensor:
        """The stored bits, with the highest taken as an int8's sign, as fp32."""


class FloatScaled(Format):
    """With an fp32 scale for each group."""

    scale_types = check.FLOATS[:3]

    def scale_words(self, groups: int) -> int:
        return groups * STRIP

    def pack_scales(self, levels: Levels) -> Tensor:
        return by_strip(levels.scales.float()).view(torch.int32)

    def stored_scales(self, words: Tensor) -> tuple[Tensor, None]:
        return self.unpack_scales(words), None

    def unpack_scales(self, words: Tensor) -> Tensor:
        return by_row(words.view(torch.float32))


def by_strip(x: Tensor) -> Tensor:
    """[e, n, groups] -> [e, strips, groups * STRIP]."""
    return padded(x, 0, -x.shape[1] % STRIP).unflatten(1, (-1, STRIP)).mT.flatten(2).contiguous()


def by_row(x: Tensor) -> Tensor:
    """The reverse."""
    return x.unflatten(2, (x.shape[2] // STRIP, STRIP)).mT.flatten(1, 2)


def check_range(name: str, x: Tensor, low: int, high: int) -> None:
    for value in (end.item() for end in x.aminmax()) if x.numel() else ():
        if not low <= value <= high:
            raise ValueError(f"{name} has {value}; expected {low} to {high}")


def best_scales(candidates: Iterable[Tensor], error: Callable[[Tensor], Tensor]) -> Tensor:
    """For each group, the first of the candidates that has the least error."""
    each = iter(candidates)
    best = next(each)
    least = None
    for scales in each:
        least = error(best) if least is None else least
        own = error(scales)
        best, least = torch.where(own < least, scales, best), torch.fmin(own, least)
    return best
