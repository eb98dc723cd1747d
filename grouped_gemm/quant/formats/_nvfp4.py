"""NVFP4: four-bit floats, an e4m3 scale for each 16 of them, and a global scale in fp32.

Each row has a global scale of its own, so that joined matrices keep theirs. Some checkpoints
multiply by it and some divide, which round differently, so both are stored.
"""

import torch
from torch import Tensor

from grouped_gemm.quant.formats._float4 import LARGEST, Float4
from grouped_gemm.quant.formats._format import (
    Levels,
    Source,
    best_scales,
    by_row,
    by_strip,
    check_range,
)
from grouped_gemm.runtime.constants import STRIP

_E4M3, _LARGEST_SCALE = torch.float8_e4m3fn, 448
_HEAD = 2 * STRIP  # the words of a strip's factors, which come before its scales


class Nvfp4(Float4):
    name, code, group_sizes = "nvfp4", 204, (16,)
    scale_types = (_E4M3,)
    takes_factors = True

    def round(self, groups: Tensor, source: Source) -> Levels:
        """A group's largest weight may come out better at the level 4 than at 6.

        A matrix gets one divisor, which is all that compressed-tensors can hold.
        """
        divisors = (groups.new_full((), 4 * _LARGEST_SCALE) / source.peaks).clamp(max=2.0**126)
        relative = groups * divisors[..., None]
        peaks = relative.abs().amax(-1, keepdim=True)
        tries = ((peaks / groups.new_full((), x)).to(_E4M3).float() for x in (LARGEST, 4))
        scales = best_scales(tries, lambda scales: self.error(relative, scales))
        both = torch.cat([torch.ones_like(divisors), divisors], -1).expand(-1, groups.shape[1], -1)
        return Levels(self.encode(relative, scales), scales[..., 0].to(_E4M3), None, both)

    def accept(self, given: Levels) -> Levels:
        check_range("values", given.values, 0, 15)
        if (given.scales.view(torch.uint8) >= 127).any():
            raise ValueError("scales has NaN or a sign; expected finite numbers from 0 up")
        if not (given.factors.isfinite().all() and given.factors[..., 1].all()):
            raise ValueError("a global scale is NaN, infinite or a divisor of 0; expected a number")
        return given

    def scale_words(self, groups: int) -> int:
        return _HEAD + groups * STRIP // 4

    def pack_scales(self, levels: Levels) -> Tensor:
        more = levels.factors.new_ones(len(levels.factors), -levels.factors.shape[1] % STRIP, 2)
        parts = torch.cat([levels.factors, more], 1), levels.scales.view(torch.uint8)
        return torch.cat([by_strip(x).view(torch.uint8) for x in parts], -1).view(torch.int32)

    def stored_scales(self, words: Tensor) -> tuple[Tensor, Tensor]:
        scales = by_row(words.view(torch.uint8)[..., 4 * _HEAD :]).view(_E4M3)
        return scales, by_row(words[..., :_HEAD].view(torch.float32))

    def unpack_scales(self, words: Tensor) -> Tensor:
        scales, factors = self.stored_scales(words)
        return scales.float() * factors[..., :1] / factors[..., 1:]
