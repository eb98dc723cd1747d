"""The casts to and from FP8 before a product: by the kernels of fp8/cast.cuh, or torch's ops."""

import torch
from torch import Tensor

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends._overlap import sizes_are_ready
from grouped_gemm.quant.formats import FORMATS, Levels, Packing, allocate, cast_lines
from grouped_gemm.runtime import layout
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import ROWS, Builder, Count, Product, Quantized, Scaled, Sorted, Value

SCALE_SPAN = 128  # of the values that share a scale, in rows that arrive with several
E4M3 = torch.float8_e4m3fn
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
    routing, rows, tokens = product.gather, product.out.shape[0], product.a.shape[0]
    used = None if routing else product.groups.used  # which lists no tokens
    if product.arrived is None:
        values = _runs(builder, rows if gathers else tokens, product.depth)
        scales = builder.empty((rows, 1), torch.float32)
        named = {"rows": routing and routing.rows, "values": values, "scales": scales}
        a = alignment.aligned(builder, product.a)
        is_early = sizes_are_ready(builder, a)
        builder.launch("fp8.cast_rows", a=a, used=used, gathers=gathers, is_early=is_early, **named)
    else:
        values, (a, scales) = _runs(builder, tokens, product.depth), product.arrived
        builder.launch("fp8.order_rows", a=alignment.aligned(builder, a), used=used, out=values)
        if routing is not None:
            scales = _sorted(builder, scales, routing)
            values = _sorted(builder, values, routing) if gathers else values
    return product._replace(a=values, gather=None if gathers else routing, row_scales=scales)


def cast_to_send(builder: Builder, x: Value, by_kernel: bool) -> Scaled:
    """As a product would cast them, but in their own order. Runs divide their width."""
    out = Scaled(_runs(builder, *x.shape), builder.empty((x.shape[0], 1), torch.float32))
    if not by_kernel:
        builder.run(_cast_rows, x, *out)
    elif not builder.is_empty(x):
        a = alignment.aligned(builder, x)
        builder.launch("fp8.cast_rows", a=a, values=out.rows, scales=out.scales, keeps_order=True)
    return out


def widened(builder: Builder, product: Product) -> Product:
    """The product in fp32, of the numbers that its rows stand for once they are FP8."""
    a, out = (builder.empty(x.shape, torch.float32) for x in (product.a, product.out))
    return product._replace(
        a=builder.produce(a, _round_rows, product.a)
        if product.arrived is None
        else builder.produce(a, scale_rows, *product.arrived, a.dtype),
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


def _runs(builder: Builder, rows: int | Count, depth: int) -> Value:
    return builder.empty((rows, depth + layout.padding(depth, E4M3)), E4M3)


def _sorted(builder: Builder, tokens: Value, routing: Sorted) -> Value:
    out = builder.empty((ROWS, tokens.shape[1]), tokens.dtype)
    builder.launch("gather", tokens=tokens, sorted=out, rows=routing.rows, spares_unused=True)
    return out


def _cast_rows(x: Tensor, *results: Tensor) -> None:
    for result, part in zip(results, cast_lines(x), strict=True):
        result.copy_(part)


def _round_rows(x: Tensor) -> Tensor:
    values, scales = cast_lines(x)
    return values.float().mul_(scales).contiguous()


def _cast_weight(weight: Tensor, packing: Packing, *parts: Tensor) -> None:
    copy = packing.holding(*parts, None, None)
    for place in copy.slices():
        values, scales = cast_lines(weight[place])
        copy.write(place, Levels(values.view(torch.int8), scales))
