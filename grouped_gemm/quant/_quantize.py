"""quantize: rounds each weight to the nearest level."""

import torch
from torch import Tensor

from grouped_gemm.quant import formats
from grouped_gemm.quant._given import check_format, stack_shape
from grouped_gemm.quant._weight import QuantizedWeight, wrap
from grouped_gemm.quant.formats import Packed, Source
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.layout import padded

_ENOUGH = 0.98  # of a change


def quantize(
    weight: Tensor, format: str, group_size: int | None = None, *, symmetric: bool = True
) -> QuantizedWeight:
    """Rounds a weight to a format, on its own device and with no calibration data.

    Args:
        weight: [..., N, K], of a float type.
        format: "int8", "int4", "mxfp4", "nvfp4" or "fp8".
        group_size: how many values along K share a scale. For integers it is 32, 64 or 128, and for
            "fp8" 128, which means blocks of 128 by 128. None gives them one scale for each output
            channel, and the four-bit floats their own size.
        symmetric: False gives each group of integers a zero point too.

    Returns:
        A frozen weight of that shape, for `linear`, `mlp`, `moe`, or `gmm` with `trans_b`.

    Raises:
        ValueError: if the format or the group size is unknown, or the weight has NaN or infinity.

    Examples:
        >>> weight = grouped_gemm.quantize(torch.randn(32, 64), "int4", group_size=32)
        >>> grouped_gemm.linear(torch.randn(5, 64), weight).shape
        torch.Size([5, 32])
    """
    kind, group_size = check_format(format, group_size, symmetric)
    check.tensor("weight", weight, check.FLOATS)
    shape = stack_shape("weight", weight)
    data = formats.allocate(shape, kind, group_size or 0, not symmetric, False, weight.device)
    _round(weight, data)
    return wrap(data, weight.shape, weight.dtype)


def quantize_like(weight: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """A changed copy of `like`, in its format again.

    Rounding to the nearest level would undo a change of under half a step. So unless that keeps
    nearly all of it, the scales stay, and each value moves by a level with the chance that is right
    on average. The result is the same for the same inputs and kind of device.
    """
    old, upright = like.packed(), weight.mT if like.transposed else weight
    data = old.map(torch.empty_like)._replace(order=like.order)
    _round(upright, data)
    matrices = upright.detach().reshape(len(old.values), old.n, old.k)

    def change(place: tuple[slice, slice]) -> Tensor:
        return matrices[place].float() - old.read(place).to(weight.dtype)

    kept, whole = torch.zeros(2, device=weight.device)
    for place in old.slices() if old.k else ():
        wanted = change(place)
        kept += (wanted * (data.read(place) - old.read(place))).sum()
        whole += wanted.square().sum()
    if kept <= _ENOUGH * whole:
        data, generator = old.map(Tensor.clone), torch.Generator(weight.device).manual_seed(0)
        for place in old.slices() if old.k else ():
            data.nudge(place, change(place), generator)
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
