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
        format: "int8", "int4", "mxfp4", "nvfp4" or "fp8".
        group_size: for integers, 32, 64 or 128 along K; for fp8, 128 for blocks of 128 by 128; or
            None for one scale per output channel.
        symmetric: False gives each group of integers a zero point too.
    """
    kind, group_size = check_format(format, group_size, symmetric)
    check.tensor("weight", weight, check.FLOATS)
    shape = stack_shape("weight", weight)
    data = formats.allocate(shape, kind, group_size or 0, not symmetric, False, weight.device)
    if not weight.is_meta:
        matrices, size = weight.detach().reshape(shape), group_size or max(data.k, 1)
        finite = torch.ones((), dtype=torch.bool, device=weight.device)
        for place in data.slices():
            part = padded(matrices[place].float().contiguous(), data.groups * size - data.k)
            finite &= part.isfinite().all()
            groups = part.unflatten(2, (-1, size))
            levels = kind.round(groups, symmetric, weight.dtype, group_size is not None)
            data.write(place, levels._replace(values=levels.values.flatten(2)[..., : data.k]))
        if not finite:
            raise ValueError("weight has NaN or infinity; expected finite numbers in fp32's range")
    return wrap(data, weight.shape, weight.dtype)
