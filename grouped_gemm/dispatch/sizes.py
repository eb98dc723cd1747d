"""Checks group sizes, and moves them to where a back end reads them."""

import os

import torch
from torch import Tensor


def host_may_check(values: Tensor) -> bool:
    """Whether to check `values` here. Otherwise a bad one stops a kernel, with no message."""
    if not values.is_cuda:
        return True
    blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    return blocking and not torch.cuda.is_current_stream_capturing()


def check(sizes: Tensor, rows: int) -> None:
    values = sizes.tolist()
    if min(values, default=0) < 0:
        index = values.index(min(values))
        raise ValueError(f"batch_sizes[{index}] is {values[index]}; expected 0 or more")
    if sum(values) > rows:
        raise ValueError(f"batch_sizes sum to {sum(values)}; expected at most the {rows} rows")


def on_device(sizes: Tensor, device: torch.device) -> Tensor:
    """Contiguous sizes on `device`, without a synchronisation."""
    if sizes.is_cuda:
        return sizes.contiguous()
    # Always a copy, even of pinned sizes: the caller may change them before the GPU reads them.
    pinned = torch.empty(sizes.shape, dtype=sizes.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(sizes).to(device, non_blocking=True)
