"""quantize: rounds each weight to the nearest level."""

import torch
from torch import Tensor

from grouped_gemm.quant import formats
from grouped_gemm.quant._weight import QuantizedWeight, check_format, stack_shape, wrap
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.layout import padded


def quantize(
    weight: Tensor, format: str, group_size: int | None = None, *, symmetric: bool = True
) -> QuantizedWeight:
    """Quantises [..., N, K] a slice at a time, on the weight's device.

    Args:
        format: "int8" or "int4".
        group_size: 32, 64 or 128 along K; or None for one scale per output channel.
        symmetric: False gives each group a zero point too.
    """
    bits = check_format(format, group_size)
    check.tensor("weight", weight, check.FLOATS)
    shape = stack_shape("weight", weight)
    data = formats.allocate(shape, bits, group_size or 0, not symmetric, False, weight.device)
    if not weight.is_meta:
        matrices, size = weight.detach().reshape(shape), group_size or max(data.k, 1)
        for place in data.slices():
            part = padded(matrices[place].float(), data.groups * size - data.k)
            values, scales, zeros = _round(
                part.unflatten(2, (-1, size)), bits, symmetric, weight.dtype
            )
            data.write(place, values.flatten(2)[..., : data.k], scales[..., 0], zeros[..., 0])
        if not data.scale_bits.view(torch.float32).isfinite().all():
            raise ValueError("weight has NaN or infinity; expected finite numbers in fp32's range")
    return wrap(data, weight.shape, weight.dtype)


def _round(
    groups: Tensor, bits: int, symmetric: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    lowest, steps = -(2 ** (bits - 1)), 2**bits - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)  # so that zero is a level
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    count = groups.new_full((), steps)  # on a GPU, torch would multiply by a number's reciprocal
    # The kernels multiply in the activations' type, and a scale of bf16's precision suits both.
    scales = _round_up(high / count - low / count, torch.bfloat16)
    scales = _round_up(scales, dtype) if dtype == torch.float16 else scales
    divisors = torch.where(scales > 0, scales, 1)
    zeros = torch.zeros_like(low) if symmetric else lowest - (low / divisors).round()
    reach = (torch.finfo(torch.float32 if dtype.itemsize > 4 else dtype).max / divisors).floor()
    levels = (groups / divisors).round_().clamp_(-reach, reach)  # so that none overflows
    return levels.add_(zeros).clamp_(lowest, lowest + steps), scales, zeros


def _round_up(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To 16 bits. Of positive numbers, the next one has the next bit pattern."""
    near = x.to(dtype)
    return (near.view(torch.int16) + (near < x)).view(dtype).float()
