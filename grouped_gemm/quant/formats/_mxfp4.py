"""MXFP4: four-bit floats, and for each 32 of them a byte s that stands for 2 ** (s - 127)."""

import torch
from torch import Tensor

from grouped_gemm.quant.formats._float4 import Float4
from grouped_gemm.quant.formats._format import (
    Levels,
    Source,
    best_scales,
    by_row,
    by_strip,
    check_range,
)
from grouped_gemm.runtime.constants import STRIP

_HIGHEST = 252  # with which the largest value is finite in fp32


class Mxfp4(Float4):
    name, code, group_sizes = "mxfp4", 104, (32,)
    scale_types = (torch.uint8,)

    def round(self, groups: Tensor, source: Source) -> Levels:
        """The standard's scale clips a largest weight from 6 to 8, so the next is tried too."""
        exponents = groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23
        highest = 127 + 13 if source.dtype == torch.float16 else _HIGHEST  # so that none overflows
        tries = (_power((exponents - below).clamp(1, highest)) for below in (2, 1))
        scales = best_scales(tries, lambda scales: self.error(groups, scales))
        return Levels(self.encode(groups, scales), (scales[..., 0].view(torch.int32) >> 23).byte())

    def accept(self, given: Levels) -> Levels:
        check_range("values", given.values, 0, 15)
        check_range("scales", given.scales, 0, _HIGHEST)
        return given

    def scale_words(self, groups: int) -> int:
        return groups * STRIP // 4

    def pack_scales(self, levels: Levels) -> Tensor:
        return by_strip(levels.scales).view(torch.int32)

    def stored_scales(self, words: Tensor) -> tuple[Tensor, None]:
        return by_row(words.view(torch.uint8)), None

    def unpack_scales(self, words: Tensor) -> Tensor:
        return _power(self.stored_scales(words)[0])


def _power(exponents: Tensor) -> Tensor:
    """The least, 2 ** -127, is a subnormal."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)
