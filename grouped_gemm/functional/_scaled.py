"""Rows that arrive in FP8, with their scales: the type that they are multiplied in, and checks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from grouped_gemm.backends.fp8 import SCALE_SPAN
from grouped_gemm.runtime import checks as check

_SCALES = (*check.FLOATS, getattr(torch, "float8_e8m0fnu", torch.float32))  # from torch 2.7 on


def rows_dtype(*others: object) -> torch.dtype:
    """That of the first plain tensor among the weights, the biases and `out`, or else bf16."""
    for x in others:
        if isinstance(x, Tensor) and not check.is_packed(x) and x.dtype in check.FLOATS:
            return x.dtype
    return torch.bfloat16


def stand_in(rows: Tensor, dtype: torch.dtype | None) -> Tensor:
    """What the other checks get in the place of rows that are multiplied in that type."""
    return rows if dtype is None else rows.new_empty((), dtype=dtype).expand(rows.shape)


def check_scales(
    name: str, rows: Tensor, scales: Tensor | None, others: Mapping[str, object]
) -> None:
    scales_name = f"{name}_scales"
    if scales is None:
        if getattr(rows, "dtype", None) is torch.float8_e4m3fn:
            raise TypeError(f"{name} is {rows.dtype}, but {scales_name} is None; expected scales")
        return
    check.tensor(name, rows, [torch.float8_e4m3fn])
    check.tensor(scales_name, scales, _SCALES)
    check.device(scales_name, scales, rows.device)
    leading, spans = [*rows.shape[:-1]], -(-rows.shape[-1] // SCALE_SPAN) if rows.dim() else 1
    if [*scales.shape] not in (leading, [*leading, 1], [*leading, spans]):
        raise ValueError(
            f"{scales_name} has shape {[*scales.shape]}; expected {leading} or {[*leading, 1]} for "
            f"a scale for each row, or {[*leading, spans]} for one for each {SCALE_SPAN} values"
        )
    check.detached({name: rows, scales_name: scales, **others}, f"{scales_name}=")
