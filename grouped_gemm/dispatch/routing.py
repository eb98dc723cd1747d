"""Moves rows between token order and expert order: by our kernels, or else by torch's ops.

csrc/routing/routing.hpp says what each function computes, and how `rows` marks dropped slots.
"""

import functools

import torch
from torch import Tensor

from grouped_gemm._checks import FP8
from grouped_gemm.dispatch import _extension, machine
from grouped_gemm.dispatch._extension import raw
from grouped_gemm.dispatch.choice import forced
from grouped_gemm.dispatch.sizes import host_may_check


def sort(ids: Tensor, experts: int, backend: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's slot, each slot's sorted row in the shape of `ids`, and the sizes."""
    flat = ids.flatten().contiguous()
    if host_may_check(flat) and len(bad := flat[(flat < -1) | (flat > experts)]):
        raise ValueError(
            f"expert_ids has {bad[0].item()}; expected 0 to {experts - 1}, "
            f"or -1 or {experts} for a dropped slot"
        )
    slots, rows, sizes = allocate_sort(ids, experts)
    if _has_kernels(ids, backend):
        kernels, device = _extension.kernels(), ids.get_device()
        size = _extension.call(kernels.sort_scratch_bytes, device, len(flat), experts)
        scratch = slots.new_empty(size // 4 + 1)
        _extension.call(kernels.sort, device, *map(raw, (flat, slots, rows, sizes, scratch)))
        return slots, rows, sizes

    torch._assert_async(((flat >= -1) & (flat <= experts)).all(), "an expert id is out of range")
    keys, order = torch.where(flat < 0, experts, flat).int().sort(stable=True)
    count = torch.arange(len(flat), dtype=torch.int32, device=ids.device)
    rows.view(-1).scatter_(0, order, torch.where(keys < experts, count, -2 - count))
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
    return slots.copy_(order), rows, sizes.copy_(torch.searchsorted(keys, bounds).diff())


def allocate_sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    empty = functools.partial(ids.new_empty, dtype=torch.int32)
    return empty(ids.numel()), empty(ids.shape), empty(experts)


def gather(
    tokens: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    count: int,
    owned: bool,
    backend: str | None,
) -> Tensor:
    """[T, H] -> [count, H]. `owned` promises that each of those rows belongs to a slot."""
    if _has_kernels(tokens, backend):
        out = (tokens.new_empty if owned else tokens.new_zeros)(count, tokens.shape[1])
        _launch("gather", _lines(tokens), out, rows, weights)
        return out
    if tokens.dtype in FP8 and weights is None:
        return gather(tokens.view(torch.uint8), rows, None, count, owned, "torch").view(
            tokens.dtype
        )
    if tokens.dtype in FP8:
        return _narrow(gather(tokens.float(), rows, weights, count, owned, "torch"), tokens.dtype)
    values = tokens.unsqueeze(1).expand(*rows.shape, -1)
    if weights is not None:
        values = (values * weights.unsqueeze(-1)).to(tokens.dtype)
    out = tokens.new_zeros(count + 1, tokens.shape[1])  # the last row takes the dropped slots
    out[torch.where(rows < 0, count, rows)] = values
    return out[:count]


def combine(ordered: Tensor, rows: Tensor, weights: Tensor | None, backend: str | None) -> Tensor:
    """[count, H] -> [T, H]."""
    if _has_kernels(ordered, backend):
        out = ordered.new_empty(len(rows), ordered.shape[1])
        _launch("combine", out, _lines(ordered), rows, weights)
        return out
    values = _by_slot(ordered, rows)
    if weights is not None:
        values = values * torch.where(rows < 0, 0, weights).unsqueeze(-1)
    return _narrow(values.sum(1), ordered.dtype).contiguous()


def dots(tokens: Tensor, ordered: Tensor, rows: Tensor, backend: str | None) -> Tensor:
    """[T, H] and [count, H] -> [T, k], in the type of the weights."""
    dtype = weight_dtype(tokens.dtype)
    if _has_kernels(tokens, backend):
        out = tokens.new_empty(rows.shape, dtype=dtype)
        _launch("dots", _lines(tokens), _lines(ordered), rows, out)
        return out
    sums = (_by_slot(ordered, rows) * tokens.to(dtype).unsqueeze(1)).sum(-1)
    return torch.where(rows < 0, 0, sums).contiguous()


def weight_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def unmarked(rows: Tensor) -> Tensor:
    """Sort's rows, with those of dropped slots as plain as the others."""
    return torch.where(rows < 0, -2 - rows, rows)


def _by_slot(ordered: Tensor, rows: Tensor) -> Tensor:
    """A dropped slot reads a row of zeros, put first so that a row past the end stays an error."""
    dtype = torch.float32 if ordered.dtype in FP8 else ordered.dtype
    padded = ordered.new_zeros(ordered.shape[0] + 1, ordered.shape[1], dtype=dtype)
    padded[1:] = ordered
    return padded[rows.clamp(min=-1) + 1]


def _narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 saturates."""
    if dtype in FP8:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def _lines(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _launch(
    name: str, tokens: Tensor, ordered: Tensor, rows: Tensor, weights: Tensor | None
) -> None:
    tensors = tokens, ordered, rows.contiguous(), None if weights is None else weights.contiguous()
    _extension.call(getattr(_extension.kernels(), name), tokens.get_device(), *map(raw, tensors))


def _has_kernels(x: Tensor, backend: str | None) -> bool:
    if not x.is_cuda or (name := forced(backend)) == "torch":
        return False
    # Like blaslt, they have never run on an AMD GPU, so they come only with it.
    if torch.version.hip and (name != "blaslt" or x.dtype in FP8):
        return False
    return _built_for(x.device)


@functools.cache
def _built_for(device: torch.device) -> bool:
    fault = machine.amd_fault(device) if torch.version.hip else machine.nvidia_fault(device, 80)
    return not fault and hasattr(_extension.kernels(), "sort")
