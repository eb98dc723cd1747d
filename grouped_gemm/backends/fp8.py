"""The casts to and from FP8 before a product: by the kernels of fp8/cast.cuh, or torch's ops."""

import torch
from torch import Tensor

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.quant.formats import FORMATS, Levels, Packing, allocate, cast_lines
from grouped_gemm.runtime import layout
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import Builder, Product, Quantized, Value

SCALE_SPAN = 128  # of the values that share a scale, in rows that arrive with several
_FORMAT = FORMATS["fp8"]


def holding(weight: Value, *parts: Value) -> Quantized:
    """The copy of [E, N, K] that has those values and scales."""
    return Quantized((*parts, None, None), Packing(_FORMAT.code, 0, 0, 0, 3, *weight.shape))


def cast_weight(builder: Builder, weight: Value, by_kernel: bool) -> Quantized:
    """[E, N, K], with a scale for each of its rows."""
    room = allocate(weight.shape, _FORMAT, 0, False, False, torch.device("meta"))
    values, scales = (builder.empty(x.shape, x.dtype) for x in (room.values, room.scale_bits))
    copy = holding(weight, values, scales)
    if by_kernel:
        lines = alignment.aligned(builder, weight.mT if weight.is_transposed else weight)
        source = lines.mT if weight.is_transposed else lines
        builder.launch("fp8.cast_weight", b=source, values=values, scales=scales)
    else:
        builder.run(_cast_weight, weight, copy.packing, values, scales)
    return copy


def cast_rows(builder: Builder, product: Product, gathers: bool = False) -> Product:
    """With `a` in FP8, and in the kernel's own order."""
    rows, depth = product.out.shape[0], product.depth
    padded = depth + layout.padding(depth, torch.float8_e4m3fn)
    values = builder.empty((rows if gathers else product.a.shape[0], padded), torch.float8_e4m3fn)
    scales = builder.empty((rows,), torch.float32)
    builder.launch(
        "fp8.cast_rows",
        a=alignment.aligned(builder, product.a),
        rows=product.gather and product.gather.rows,
        values=values,
        scales=scales,
        gathers=gathers,
    )
    return product._replace(a=values, gather=None if gathers else product.gather, row_scales=scales)


def widened(builder: Builder, product: Product) -> Product:
    """The product in fp32, of the numbers that its rows stand for once they are cast."""
    a, out = (builder.empty(x.shape, torch.float32) for x in (product.a, product.out))
    return product._replace(
        a=builder.produce(a, _round_rows, product.a),
        bias=product.bias and builder.contiguous(product.bias, torch.float32),
        out=out,
        accumulate=False,
        fp8=False,
    )


def scale_rows(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The numbers that FP8 rows stand for, each rounded once, to that type."""
    out = rows.to(dtype, memory_format=torch.contiguous_format)
    scales = scales.to(weight_dtype(dtype))
    scales = scales.unsqueeze(-1) if scales.dim() < rows.dim() else scales
    whole = 0 if scales.shape[-1] == 1 else rows.shape[-1] // SCALE_SPAN
    spans = out[..., : whole * SCALE_SPAN].unflatten(-1, (whole, SCALE_SPAN))
    spans.mul_(scales[..., :whole, None])
    out[..., whole * SCALE_SPAN :].mul_(scales[..., -1:])
    return out


def _round_rows(x: Tensor) -> Tensor:
    values, scales = cast_lines(x)
    return values.float().mul_(scales).contiguous()


def _cast_weight(weight: Tensor, packing: Packing, *parts: Tensor) -> None:
    copy = packing.holding(*parts, None, None)
    for place in copy.slices():
        values, scales = cast_lines(weight[place])
        copy.write(place, Levels(values.view(torch.int8), scales))
