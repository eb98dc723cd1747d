"""quantize: rounds each weight to the nearest level."""

import torch
from torch import Tensor

from grouped_gemm.quant import formats
from grouped_gemm.quant._given import check_format, stack_shape
from grouped_gemm.quant._weight import QuantizedWeight, wrap
from grouped_gemm.quant.formats import Packed, Source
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
    _round(weight, data)
    return wrap(data, weight.shape, weight.dtype)


def quantize_like(weight: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """In the other's format, with its order of columns, and transposed if that is."""
    data = like.packed().map(torch.empty_like)._replace(order=like.order)
    _round(weight.mT if like.transposed else weight, data)
    return like.like(data, marks=like.marks._replace(origin=None))


def _round(weight: Tensor, data: Packed) -> None:
    if weight.is_meta:
        return
    matrices = weight.detach().reshape(len(data.values), data.n, data.k)
    size, source = (
        data.group_size or max(data.k, 1),
        Source(data.zeros is None, weight.dtype, bool(data.group_size)),
    )
    finite = torch.ones((), dtype=torch.bool, device=weight.device)
    peaks = matrices.new_zeros(len(matrices), 1, 1, dtype=torch.float32)
    for place in data.slices() if data.format.takes_factors and data.k else ():
        own = matrices[place].abs().amax((1, 2), keepdim=True).float()
        peaks[place[0]] = peaks[place[0]].maximum(own)
    for place in data.slices():
        part = matrices[place].float()
        if data.order is not None:
            part = part.gather(2, data.order[place[0]].unsqueeze(1).expand_as(part))
        part = padded(part.contiguous(), data.groups * size - data.k)
        finite &= part.isfinite().all()
        groups = part.unflatten(2, (-1, size))
        levels = data.format.round(groups, source._replace(peaks=peaks[place[0]]))
        data.write(place, levels._replace(values=levels.values.flatten(2)[..., : data.k]))
    if not finite:
        raise ValueError("weight has NaN or infinity; expected finite numbers in fp32's range")
