"""Which rows the groups have, in torch's ops. None of it waits for a GPU."""

import torch
from torch import Tensor

from grouped_gemm.backends.sizes import host_may_check, upload
from grouped_gemm.runtime import private


def find_starts(
    sizes: Tensor, starts: Tensor | None, by_capacity: bool, rows: int, device: torch.device
) -> Tensor:
    """Each group's first row, checked, on that device. An empty group's is 0."""
    place = device if device.type == "cpu" else sizes.device
    sizes = sizes.to(place, torch.int64)
    if by_capacity:
        capacity = rows // max(len(sizes), 1)
        starts = torch.arange(len(sizes), device=place) * capacity
        _require(sizes <= capacity, f"expected at most the capacity, {capacity}", sizes)
    elif starts is None:
        starts = sizes.cumsum(0) - sizes
    starts = torch.where(sizes > 0, starts.to(place, torch.int64), 0)
    fits = (starts >= 0) & (starts <= rows - sizes)
    _require(fits, f"expected it within the {rows} rows", sizes, starts)
    # An empty group goes after all others, so that it stands between no two.
    ordered, order = torch.where(sizes > 0, starts, rows).sort(stable=True)
    following = torch.cat([ordered[1:], ordered.new_full([1], rows)])[: len(ordered)]
    apart = torch.empty_like(fits).scatter_(0, order, ordered + sizes[order] <= following)
    _require(apart, "expected it to end before the next group starts", sizes, starts)
    return starts if place == device else upload(starts, device)


def _require(holds: Tensor, expected: str, sizes: Tensor, starts: Tensor | None = None) -> None:
    if not host_may_check(holds):
        private.assert_on_device(holds.all(), f"a group's size or start is bad; {expected}")
    elif not holds.all():
        group = int(holds.int().argmin())
        start = "" if starts is None else f" and starts[{group}] is {int(starts[group])}"
        raise ValueError(f"batch_sizes[{group}] is {int(sizes[group])}{start}; {expected}")


def packed_places(sizes: Tensor, starts: Tensor, rows: int) -> Tensor:
    """[rows, 1]: where each row would lie if the groups were packed, or -1 for an unused one."""
    row, ends = torch.arange(rows, device=sizes.device), sizes.cumsum(0)
    group = torch.searchsorted(ends, row, right=True)
    # Packed rows past the last group's come from one more row, which is then cut off.
    shifts = torch.cat([starts - (ends - sizes), starts.new_zeros(1)])
    source = torch.where(group < len(sizes), row + shifts[group], rows)
    places = torch.full((rows + 1,), -1, dtype=torch.int32, device=sizes.device)
    return places.scatter_(0, source, row.int())[:rows, None].clone()


def used_rows(matrix: Tensor, sizes: Tensor, starts: Tensor | None) -> Tensor:
    """A mask for [M, N], or for [E, capacity, N]."""
    row = torch.arange(matrix.shape[-2], device=matrix.device)
    if matrix.dim() == 3:
        used = row < sizes.to(row.device, non_blocking=True).unsqueeze(1)
    elif starts is None:
        used = row < sizes.sum()
    else:
        edges = torch.stack([starts.long(), starts.long() + sizes])
        edges = edges.to(row.device, non_blocking=True).sort().values
        begun, ended = torch.searchsorted(edges, row.repeat(2, 1), right=True)
        used = begun > ended
    return used.unsqueeze(-1)


def zero_unused(matrix: Tensor, sizes: Tensor, starts: Tensor | None) -> Tensor:
    return torch.where(used_rows(matrix, sizes, starts), matrix, 0)


def clear_unused(matrix: Tensor, sizes: Tensor, starts: Tensor | None) -> None:
    matrix.masked_fill_(~used_rows(matrix, sizes, starts), 0)


def copy_used(target: Tensor, source: Tensor, sizes: Tensor, starts: Tensor | None) -> Tensor:
    return target.copy_(torch.where(used_rows(source, sizes, starts), source, target.detach()))
