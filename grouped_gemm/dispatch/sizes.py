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


def prepare(sizes: Tensor, rows: Tensor, host_reader: str | None = None) -> Tensor:
    """The sizes of `rows`: on the host if a back end that reads them there is named."""
    if host_reader or not sizes.is_cuda:
        if rows.is_cuda and torch.cuda.is_current_stream_capturing():
            cause = f"backend {host_reader!r} reads them" if host_reader else "they are"
            raise ValueError(
                f"A CUDA graph would replay stale batch_sizes, since {cause} on the host; "
                "expected sizes on the GPU, and a back end that reads them there"
            )
        sizes = sizes.cpu()
    if host_may_check(sizes):
        _check(sizes, rows.shape[0])
    return sizes if host_reader else _on_device(sizes, rows.device)


def zero_unused(matrix: Tensor, sizes: Tensor) -> Tensor:
    """With zeros in the rows past the sum of the sizes."""
    used = torch.arange(matrix.shape[0], device=matrix.device) < sizes.sum()
    return torch.where(used.unsqueeze(1), matrix, 0)


def _check(sizes: Tensor, rows: int) -> None:
    values = sizes.tolist()
    if min(values, default=0) < 0:
        index = values.index(min(values))
        raise ValueError(f"batch_sizes[{index}] is {values[index]}; expected 0 or more")
    if sum(values) > rows:
        raise ValueError(f"batch_sizes sum to {sum(values)}; expected at most the {rows} rows")


def _on_device(sizes: Tensor, device: torch.device) -> Tensor:
    """Contiguous sizes on `device`, without a synchronisation."""
    if sizes.is_cuda:
        return sizes.contiguous()
    # Always a copy, even of pinned sizes: the caller may change them before the GPU reads them.
    pinned = torch.empty(sizes.shape, dtype=sizes.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(sizes).to(device, non_blocking=True)
