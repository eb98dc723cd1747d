"""int8 and int4: (value - zero) * scale, with fp32 scales."""

import torch
from torch import Tensor

from grouped_gemm.quant.formats._format import FloatScaled, Levels, Source, best_scales, check_range
from grouped_gemm.runtime import checks as check

# How many steps from zero int4 tries to put a group's largest weight. Past 8 that clips it.
_STEPS_TO_PEAK = (8, 7.5, 7.75, 8.25, 8.5)


class Integer(FloatScaled):
    group_sizes = (None, 32, 64, 128)
    value_types = (torch.int8, torch.uint8, torch.int16, *check.INTEGERS)
    takes_zeros, fp8_room = True, 16

    def __init__(self, bits: int) -> None:
        self.name, self.code, self.bits = f"int{bits}", bits, bits
        self._lowest, self._highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def round(self, groups: Tensor, source: Source) -> Levels:
        symmetric, dtype = source.symmetric, source.dtype
        low, high = groups.aminmax(dim=-1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)  # so that zero is a level
        # As a tensor, since on a GPU torch would multiply by a number's reciprocal.
        number = lambda x: groups.new_full((), x)  # noqa: E731
        steps = number(self._highest - self._lowest)
        if not symmetric:
            scales = _representable(high / steps - low / steps, dtype)
        elif self.bits > 4:
            scales = _representable(torch.maximum(high, -low) / (steps / 2), dtype)
        else:
            # A scale's sign puts the largest weight on the side that has one more level.
            peak, sign = torch.maximum(high, -low), torch.where(high > -low, -1.0, 1.0)
            tries = (sign * _representable(peak / number(x), dtype) for x in _STEPS_TO_PEAK)
            scales = best_scales(tries, lambda scales: self._error(groups, scales))
        divisors = torch.where(scales != 0, scales, 1)
        zeros = torch.zeros_like(low) if symmetric else self._lowest - (low / divisors).round()
        largest = torch.finfo(torch.float32 if dtype.itemsize > 4 else dtype).max
        reach = (largest / divisors.abs()).floor()  # so that none overflows
        values = (groups / divisors).round_().clamp_(-reach, reach).add_(zeros)
        return Levels(values.clamp_(self._lowest, self._highest), scales[..., 0], zeros[..., 0])

    def _error(self, groups: Tensor, scales: Tensor) -> Tensor:
        """In the fourth power: the least squares clip large weights, which costs a model more."""
        exact = groups / scales
        missed = exact.round().clamp_(self._lowest, self._highest).sub_(exact)
        return missed.square_().square_().sum(-1, keepdim=True).sqrt_().sqrt_() * scales.abs()

    def accept(self, given: Levels) -> Levels:
        """uint8 counts from 0."""
        values, scales, zeros, _ = given
        offset = -self._lowest if values.dtype == torch.uint8 else 0
        if not scales.isfinite().all():
            raise ValueError("scales has NaN or infinity; expected finite numbers")
        zeros = values.new_zeros(scales.shape) if zeros is None else zeros
        for name, x in (("values", values), ("zeros", zeros)):
            check_range(name, x, offset + self._lowest, offset + self._highest)
        return Levels(values.short() - offset, scales, zeros.short() - offset)

    def decode(self, values: Tensor) -> Tensor:
        return values.float()


def _representable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels multiply in the activations' type, and a scale of bf16's precision suits both."""
    scales = _round_up(scales, torch.bfloat16)
    return _round_up(scales, dtype) if dtype == torch.float16 else scales


def _round_up(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To 16 bits. Of positive numbers, the next one has the next bit pattern."""
    near = x.to(dtype)
    return (near.view(torch.int16) + (near < x)).view(dtype).float()
