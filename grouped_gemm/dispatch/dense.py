"""The rules by which a dense product goes to our Hopper kernel or to the vendor's library."""

import torch
from torch import Tensor

from grouped_gemm.dispatch import choice

# Sizes without an address, which make our own kernels take all rows as one group.
ONE_GROUP = torch.empty(1, dtype=torch.int32, device="meta")


def one_group(x: Tensor, backend: str | None) -> Tensor:
    """The sizes that make all of x's rows one group, where that back end reads them."""
    on_host = backend is not None and choice.BACKENDS[backend].READS_SIZES_ON_HOST
    return torch.full((1,), x.shape[0], dtype=torch.int32, device="cpu" if on_host else x.device)


def may_use_vendor(x: Tensor) -> bool:
    """Whether to call the library ourselves, unasked, for an epilogue that torch does not use."""
    if not x.is_cuda or torch.version.hip or choice.forced(None) == "torch":
        return False
    return x.dtype.itemsize == 2 and choice.unfitness("cutlass", x.device, x.dtype) is None


def prefers_hopper(rows: int, features: int, depth: int) -> bool:
    return rows * features >= 2**23


def fuses_bias_gradient(features: int, rows: int, depth: int) -> bool:
    return depth <= 2048
