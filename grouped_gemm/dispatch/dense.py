"""The rules by which a dense product goes to our Hopper kernel or to the vendor's library."""

import functools

import torch
from torch import Tensor

from grouped_gemm._checks import MAX_DIMENSION
from grouped_gemm.dispatch import choice
from grouped_gemm.dispatch.alignment import is_packed

# Sizes without an address, which make our own kernels take all rows as one group.
ONE_GROUP = torch.empty(1, dtype=torch.int32, device="meta")


def one_group(x: Tensor, backend: str | None) -> Tensor:
    """The sizes that make all of x's rows one group, where that back end reads them."""
    on_host = backend is not None and choice.BACKENDS[backend].READS_SIZES_ON_HOST
    return torch.full((1,), x.shape[0], dtype=torch.int32, device="cpu" if on_host else x.device)


def vendor_takes(first: Tensor, *rest: Tensor | None) -> bool:
    """Whether to call the library on these as they lie, for an epilogue that torch lacks."""
    if not _has_vendor(first.device, first.dtype) or choice.forced(None) == "torch":
        return False
    return all(x is None or is_packed(x) for x in (first, *rest))


@functools.cache
def _has_vendor(device: torch.device, dtype: torch.dtype) -> bool:
    """For 16 bits, from sm_80 on."""
    return choice.unfitness("cutlass", device, dtype) is None


def prefers_hopper(rows: int, features: int, depth: int, gated: bool) -> bool:
    """Our kernel saves the activation's pass, or a gate's two. It loses a share of one tile's time,
    which grows with the depth, since the library fits its tiles to the shape."""
    return rows <= MAX_DIMENSION and rows * features * (1 + gated) >= 8192 * max(depth, 2048)
