"""The layout of quantised weights, which is the same in storage and on every device.

A matrix [N, K] is padded with zeros to strips of 16 features by multiples of 64 of the depth. A
strip is a row of int32 words that hold the values' bits, in the order in which a warp's
lanes need them for an MMA. csrc/cutlass_extensions/quantized/unpack.cuh reads it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.quant.formats._format import Format, Levels, by_row, by_strip
from grouped_gemm.quant.formats._fp8 import Fp8, rounded_by_block
from grouped_gemm.quant.formats._integer import Integer
from grouped_gemm.quant.formats._mxfp4 import Mxfp4
from grouped_gemm.quant.formats._nvfp4 import Nvfp4
from grouped_gemm.runtime.constants import STRIP
from grouped_gemm.runtime.layout import padded

FORMATS = {each.name: each for each in (Integer(8), Integer(4), Mxfp4(), Nvfp4(), Fp8())}
BY_CODE = {each.code: each for each in FORMATS.values()}
DEPTH_UNIT = 64
PARTS = ("values", "scale_bits", "zeros", "order")  # the tensors of a Packed
_SLICE_VALUES = 2**22
# A strip's values are [feature // 8, feature % 8, piece, word, pair, lane % 4, which of the pair].
# Its words are [piece, feature % 8, lane % 4, word, feature // 8], and hold [which, pair].
_TO_WORDS = (0, 3, 2, 6, 4, 1, 7, 5)
_TO_WORDS_APART = (0, 3, 4, 1, 2, 6, 7, 5)  # for a format that is by_word


class Packing(NamedTuple):
    """All that fixes the types and shapes of a quantised weight's buffers."""

    code: int  # its format's
    group_size: int
    has_zeros: int
    has_order: int
    dims: int
    matrices: int
    n: int
    k: int

    def holding(self, *buffers: Any) -> "Packed":
        return Packed._make((*buffers, self.n, self.k, BY_CODE[self.code], self.group_size))


class Packed(NamedTuple):
    """E matrices, in which weight[:, order] = (values - zeros) * scales."""

    values: Tensor  # int32 [E, strips, words]
    scale_bits: Tensor  # [E, strips, words], viewed as int32 so that no cast touches it
    zeros: Tensor | None  # int8 [E, strips, groups * 16]
    order: Tensor | None  # int64 [E, K]
    n: int
    k: int
    format: Format
    group_size: int  # 0 for one group

    @property
    def groups(self) -> int:
        return -(-self.k // self.group_size) if self.group_size else 1

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """Matrices and features that together cover all, a bounded number of values at a time."""
        unit = self.format.block_rows
        features = max(_SLICE_VALUES // max(self.k, 1) // unit, 1) * unit
        matrices = max(features // max(self.n + -self.n % STRIP, 1), 1)
        for first in range(0, len(self.values), matrices):
            for feature in range(0, self.n, features):
                yield slice(first, first + matrices), slice(feature, feature + features)

    def write(self, place: tuple[slice, slice], levels: Levels) -> None:
        strips, more = _strips(place), -levels.values.shape[1] % STRIP
        values = padded(levels.values.to(torch.int8), -self.k % DEPTH_UNIT, more)
        self.values[strips] = _pack(values, self.format).view(self.values[strips].shape)
        if self.scale_bits.numel():
            self.scale_bits[strips] = self.format.pack_scales(levels)
        if self.zeros is not None:
            self.zeros[strips] = by_strip(levels.zeros.to(torch.int8))

    def stored(self, place: tuple[slice, slice]) -> Tensor:
        """The values' bits [e, n, K] as int8, in whole strips."""
        return _unpack(self.values[_strips(place)], self.format)[..., : self.k]

    def read(self, place: tuple[slice, slice], in_fp8: bool = False) -> Tensor:
        """The weights [e, n, K] in fp32: as they are, or as an FP8 product takes them."""
        strips, values = _strips(place), self.format.decode(self.stored(place))
        if self.zeros is not None:
            values -= self._by_value(by_row(self.zeros[strips]))
        values *= (scales := self._by_value(self.format.unpack_scales(self.scale_bits[strips])))
        if in_fp8 and self.format.fp8_room:
            values = rounded_by_block(values, scales.expand_as(values), self.format.fp8_room)
        if self.order is not None:
            order = self.order[place[0]].unsqueeze(1).expand_as(values)
            values = torch.empty_like(values).scatter_(2, order, values)
        return values[:, : self.n - place[1].start]

    def nudge(self, place: tuple[slice, slice], change: Tensor, generator: torch.Generator) -> None:
        """Adds [e, n, K] under the same scales, rounding at random to a level on either side."""
        strips, half = _strips(place), 2 ** (self.format.bits - 1)
        codes = torch.arange(-half, half, device=change.device).to(torch.int8)
        levels = self.format.decode(codes)
        usable = levels.isfinite() & ((levels != 0) | (codes == 0))
        levels, order = levels[usable].sort()
        if self.order is not None:
            change = change.gather(2, self.order[place[0]].unsqueeze(1).expand_as(change))
        scales = self._by_value(self.format.unpack_scales(self.scale_bits[strips]))
        steps = padded(change.contiguous(), 0, -change.shape[1] % STRIP) / scales
        exact = self.format.decode(self.stored(place)) + steps.nan_to_num_(0, 0, 0)
        above = torch.searchsorted(levels, exact.contiguous(), right=True).clamp_(
            1, len(levels) - 1
        )
        low, chance = levels[above - 1], torch.empty_like(exact).uniform_(generator=generator)
        stays_low = chance * (levels[above] - low) >= exact - low
        values = padded(codes[usable][order][above - stays_low.long()], -self.k % DEPTH_UNIT)
        self.values[strips] = _pack(values, self.format).view(self.values[strips].shape)

    def _by_value(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.group_size, -1)[..., : self.k] if self.group_size else x

    def dequantize(self, dtype: torch.dtype, in_fp8: bool = False) -> Tensor:
        out = self.values.new_empty(len(self.values), self.n, self.k, dtype=dtype)
        for place in self.slices() if self.k else ():
            out[place] = self.read(place, in_fp8)
        return out

    def levels(self) -> Levels:
        """What `write` was given. The columns lie in the weight's order."""
        scales, factors = self.format.stored_scales(self.scale_bits)
        zeros = None if self.zeros is None else by_row(self.zeros)
        whole = self.stored((slice(None), slice(0, self.n + STRIP - 1))), scales, zeros, factors
        return Levels._make(x if x is None else x[:, : self.n] for x in whole)

    def with_levels(self, levels: Levels) -> "Packed":
        """New matrices in this format, with any number of rows."""
        shape, zeros = (len(levels.values), levels.values.shape[1], self.k), self.zeros is not None
        data = allocate(shape, self.format, self.group_size, zeros, False, self.values.device)
        for place in data.slices() if not self.values.is_meta else ():
            data.write(place, Levels._make(x if x is None else x[place] for x in levels))
        return data._replace(order=self.order)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed._make((*(x if x is None else function(x) for x in self[:4]), *self[4:]))

    def matrix(self, index: int) -> "Packed":
        return self.map(lambda x: x[index, None])


def allocate(
    shape: tuple[int, int, int],
    format: Format,
    group_size: int,
    zeros: bool,
    order: bool,
    device: torch.device,
) -> Packed:
    count, n, k = shape
    strips, groups = -(-n // STRIP), -(-k // group_size) if group_size else 1

    def empty(*sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(count, *sizes, dtype=dtype, device=device)

    return Packed(
        empty(strips, (k + -k % DEPTH_UNIT) * STRIP * format.bits // 32),
        empty(strips, format.scale_words(groups)),
        empty(strips, groups * STRIP, dtype=torch.int8) if zeros else None,
        empty(k, dtype=torch.int64) if order else None,
        *(n, k, format, group_size),
    )


def _strips(place: tuple[slice, slice]) -> tuple[slice, slice]:
    return place[0], slice(place[1].start // STRIP, place[1].stop // STRIP)


def _order(format: Format) -> tuple[int, ...]:
    return _TO_WORDS_APART if format.by_word else _TO_WORDS


def _pack(values: Tensor, format: Format) -> Tensor:
    (count, n, k), bits = values.shape, format.bits
    pairs = 16 // bits
    grid = values.reshape(count * n // STRIP, 2, 8, k // (16 * pairs), 2, pairs, 4, 2)
    run = grid.permute(_order(format)).reshape(-1)
    return (run[::2] & 15 | run[1::2] << 4 if bits == 4 else run).contiguous().view(torch.int32)


def _unpack(words: Tensor, format: Format) -> Tensor:
    (count, strips, length), bits, order = words.shape, format.bits, _order(format)
    run = words.contiguous().view(torch.int8)
    if bits == 4:
        run = torch.stack([run << 4 >> 4, run >> 4], -1)
    shape = count * strips, 2, 8, length // 128, 2, 16 // bits, 4, 2
    grid = run.view([shape[dim] for dim in order])
    return grid.permute([order.index(dim) for dim in range(8)]).reshape(count, strips * STRIP, -1)
