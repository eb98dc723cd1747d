"""FP8: e4m3 values, with an fp32 scale for each row or for each 128 values of a row.

Every row stores its own scales, so blocks of any height fit, and joined matrices keep theirs.
"""

import torch
from torch import Tensor

from grouped_gemm.quant.formats._format import FloatScaled, Levels, Source
from grouped_gemm.runtime.layout import padded

E4M3, BLOCK = torch.float8_e4m3fn, 128
_LARGEST = 448  # 1.75 * 2 ** 8
_HIGHEST = 127 + 119  # of a scale's biased exponents: with it the largest value is finite in fp32


class Fp8(FloatScaled):
    name, code, bits = "fp8", 109, 8
    by_word = True  # so that 16 bytes belong to one feature, and wgmma can read them as they lie
    group_sizes = (None, BLOCK)
    value_types = (E4M3,)
    block_rows = BLOCK

    def round(self, groups: Tensor, source: Source) -> Levels:
        peaks, rows = groups.abs().amax(-1), groups.shape[1]
        if source.grouped:
            blocks = padded(peaks, 0, -rows % BLOCK).unflatten(1, (-1, BLOCK)).amax(2)
            peaks = blocks.repeat_interleave(BLOCK, 1)[:, :rows]
        highest = 127 + 7 if source.dtype == torch.float16 else _HIGHEST  # so that none overflows
        scales = _scales(peaks, highest)
        return Levels(_encode(groups, scales[..., None]).view(torch.int8), scales)

    def accept(self, given: Levels) -> Levels:
        values = given.values.view(torch.int8)
        if (values & 127 == 127).any():
            raise ValueError("values has NaN; expected finite numbers")
        if not (given.scales.isfinite() & (given.scales >= 0)).all():
            raise ValueError("scales has NaN, infinity or a sign; expected numbers from 0 up")
        return given._replace(values=values)

    def decode(self, values: Tensor) -> Tensor:
        return values.view(E4M3).float()


def cast_lines(x: Tensor) -> tuple[Tensor, Tensor]:
    """What precision="fp8" makes of each line: its values, and its scale [..., 1] in fp32.

    A line with NaN or infinity gets the scale NaN. The kernels do the same.
    """
    x = x.float()
    peaks = x.abs().amax(-1, keepdim=True)
    scales = torch.where(peaks.isfinite(), _scales(peaks, _HIGHEST), torch.nan)
    return _encode(x, scales), scales


def rounded_by_block(weights: Tensor, scales: Tensor, room: int) -> Tensor:
    """Each 128 in e4m3, in units of their largest scale over `room`. See fp8/four_bits.cuh."""
    depth = weights.shape[-1]
    peaks = padded(scales.abs(), -depth % BLOCK).unflatten(-1, (-1, BLOCK)).amax(-1)
    units = (peaks / room).clamp(min=2.0**-126).repeat_interleave(BLOCK, -1)[..., :depth]
    return _encode(weights, units).float() * units


def _scales(peaks: Tensor, highest: int) -> Tensor:
    """The least power of two that brings each peak down to 448. Dividing by it rounds nothing."""
    exponents = (peaks.view(torch.int32) + 0x1FFFFF >> 23) - 8  # a mantissa over 1.75 carries
    return (exponents.clamp(1, highest) << 23).view(torch.float32)


def _encode(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales).clamp_(-_LARGEST, _LARGEST).to(E4M3)
