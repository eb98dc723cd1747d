"""Checks group sizes, and moves them to where a back end reads them."""

import os

import torch
from torch import Tensor

from grouped_gemm.steps import ROWS, Builder, Value


def host_may_check(values: Tensor) -> bool:
    """Whether to check `values` here. Otherwise a bad one stops a kernel."""
    if not values.is_cuda:
        return True
    blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    return blocking and not torch.cuda.is_current_stream_capturing()


def prepare(
    builder: Builder, sizes: Value, device: torch.device, host_reader: str | None, blocking: bool
) -> Value:
    """Contiguous sizes: on the host if a back end that reads them there is named."""
    if host_reader:
        result = builder.empty(sizes.shape, sizes.dtype)
        return builder.produce(result, sizes_to_host, sizes, ROWS, device, host_reader)
    if sizes.on_host:
        result = builder.empty(sizes.shape, sizes.dtype)
        return builder.produce(result, _sizes_to_device, sizes, ROWS, device)
    if blocking:
        builder.run(_check_sizes, sizes, ROWS)
    return builder.contiguous(sizes)


def one_group(builder: Builder, device: torch.device, on_host: bool) -> Value:
    place = torch.device("cpu") if on_host else device
    return builder.produce(builder.empty([1], torch.int32), _one_group, ROWS, place)


def sizes_to_host(sizes: Tensor, rows: int, device: torch.device, reader: str | None) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        cause = f"backend {reader!r} reads them" if reader else "they are"
        raise ValueError(
            f"A CUDA graph would replay stale batch_sizes, since {cause} on the host; "
            "expected sizes on the GPU, and a back end that reads them there"
        )
    sizes = sizes.cpu().contiguous()
    _check_sizes(sizes, rows)
    return sizes


def _check_sizes(sizes: Tensor, rows: int) -> None:
    values = sizes.tolist() if host_may_check(sizes) else []
    if min(values, default=0) < 0:
        index = values.index(min(values))
        raise ValueError(f"batch_sizes[{index}] is {values[index]}; expected 0 or more")
    if sum(values) > rows:
        raise ValueError(f"batch_sizes sum to {sum(values)}; expected at most the {rows} rows")


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Without a synchronisation."""
    # Always a copy, even of pinned values: the caller may change them before the GPU reads them.
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(values).to(device, non_blocking=True)


def _sizes_to_device(sizes: Tensor, rows: int, device: torch.device) -> Tensor:
    return upload(sizes_to_host(sizes, rows, device, None), device)


def _one_group(rows: int, device: torch.device) -> Tensor:
    return torch.full((1,), rows, dtype=torch.int32, device=device)
