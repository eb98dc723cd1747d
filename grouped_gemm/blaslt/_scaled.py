"""Products of FP8 or int8 operands: scale_out * (scale_a * scale_b * (a @ b) + bias).

The library does all of it for most FP8 products. Otherwise it gives the bare sums, and a pass of
ours finishes them.
"""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm.backends import launch_now
from grouped_gemm.backends.sizes import sizes_to_host
from grouped_gemm.blaslt._call import Arguments
from grouped_gemm.blaslt.epilogues import DEFAULT
from grouped_gemm.runtime import layout

_UNIT = 16  # of K and N


def for_library(call: Arguments) -> Arguments:
    """The library's part, with K contiguous in both operands, and with K and N padded."""
    k, n = call.b.shape[-2:]
    more_k, more_n = -k % _UNIT if k else _UNIT, 0 if call.extras() else -n % _UNIT
    a = layout.aligned(layout.padded(call.a, more_k), True)
    b = layout.aligned(layout.padded(call.b.mT, more_k, more_n), True).mT
    bare = call._replace(a=a, b=b, bias=None, scale_a=None, scale_b=None, scale_out=None)
    if not _library_finishes(call):
        sums = torch.int32 if a.dtype == torch.int8 else torch.float32
        return bare._replace(epilogue=DEFAULT, out_dtype=sums)

    scale_a, scale_out, bias = call.scale_a, call.scale_out, call.bias
    if scale_out is not None and call.out_dtype.itemsize > 1:
        # It scales only an FP8 result, so here scale_out goes into both of the terms.
        bias = None if bias is None else (bias * _column(scale_out).squeeze(0)).to(bias.dtype)
        scale_a, scale_out = _times(scale_a, scale_out), None
    scale_a, scale_b, scale_out, scale_aux = (
        None if x is None else layout.aligned(_column(x))
        for x in (scale_a, call.scale_b, scale_out, call.scale_aux)
    )
    bias = None if bias is None else layout.padded(bias, more_n)
    return bare._replace(
        bias=bias, scale_a=scale_a, scale_b=scale_b, scale_out=scale_out, scale_aux=scale_aux
    )


def run_experts(call: Arguments) -> Tensor:
    """for_library's call, with its sizes on the host."""
    assert call.sizes is not None
    experts, _, n = call.b.shape
    named: Any = {name: getattr(call, name) for name in ("a", "b", "sizes", "epilogue")}
    for name in ("bias", "scale_a", "scale_b", "scale_out"):
        x = getattr(call, name)
        named[name] = None if x is None else layout.aligned(x).expand(experts, -1)
    out = call.a.new_empty(len(call.a), n, dtype=call.out_dtype)
    launch_now("blaslt.product", out.device, **named, out=out)
    return out


def on_host(call: Arguments) -> Arguments:
    if call.sizes is None:
        return call
    return call._replace(sizes=sizes_to_host(call.sizes, len(call.a), call.a.device, "blaslt"))


def finish(call: Arguments, sums: Tensor) -> Tensor:
    """Turns the result of for_library's call into that of `call`."""
    sums = sums[..., : call.b.shape[-1]]
    if _library_finishes(call) or call.out_dtype == torch.int32:
        return sums
    one = sums.new_ones(1, dtype=torch.float32)
    scale = _column(_times(_times(one, call.scale_a), _times(call.scale_b, call.scale_out)))
    bias = torch.zeros_like(one) if call.bias is None else call.bias.float()
    bias = (bias if call.scale_out is None else bias * _column(call.scale_out)).unsqueeze(-2)
    saturates = call.out_dtype.itemsize == 1
    out = sums.new_empty(sums.shape, dtype=torch.float32 if saturates else call.out_dtype)
    if call.sizes is None:
        torch.addcmul(bias[0] if bias.dim() > sums.dim() else bias, sums, scale, out=out)
    else:
        sizes, experts = call.sizes.tolist(), len(call.sizes)
        parts = (x[: sum(sizes)].split(sizes) for x in (sums, out))
        terms = bias.expand(experts, 1, -1), scale.expand(experts, 1)
        for rows, result, own_bias, own_scale in zip(*parts, *terms, strict=True):
            torch.addcmul(own_bias, rows, own_scale, out=result)
        out[sum(sizes) :].zero_()
    if not saturates:
        return out
    if call.out_dtype == torch.int8:
        return out.round_().clamp_(-128, 127).to(torch.int8)
    largest = torch.finfo(call.out_dtype).max
    return out.clamp_(-largest, largest).to(call.out_dtype)


def _library_finishes(call: Arguments) -> bool:
    if call.a.dtype == torch.int8 or call.extras():
        return call.a.dtype != torch.int8
    bf16, fp16 = torch.bfloat16, torch.float16
    bias_types = {bf16: [bf16], fp16: [fp16], torch.float8_e4m3fn: [bf16, fp16]}  # by the result's
    return call.out_dtype in bias_types and (
        call.bias is None or (call.bias.dtype in bias_types[call.out_dtype] and not call.batch())
    )


def _column(scale: Tensor | None) -> Tensor:
    """[1, 1], or [E, 1]."""
    assert scale is not None
    return scale.reshape(-1, 1)


def _times(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return y if x is None else x if y is None else _column(x) * _column(y)
