"""MegaBlocks' compiled module, over grouped_gemm's routing kernels and torch's ops.

Everything runs on the GPU, with no synchronisation, and on the CPU. Outputs are written in place.
"""

import torch
from torch import Tensor

from grouped_gemm.autograd import sort_slots
from grouped_gemm.runtime import checks as check

__all__ = [
    "exclusive_cumsum",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "replicate_backward",
    "replicate_forward",
    "sort",
]

_INTEGERS = (torch.int16, torch.int32, torch.int64)
_ROUTING_BITS = check.MAX_EXPERTS.bit_length() - 1


def sort(x: Tensor, end_bit: int, x_out: Tensor, iota_out: Tensor) -> None:
    """A stable sort on the low end_bit bits. iota_out gets the places that values came from."""
    _check_input("x", x, _INTEGERS, 1)
    for name, out in (("x_out", x_out), ("iota_out", iota_out)):
        _check_output(name, out, x, x.dtype, x.shape)
    bits = 8 * x.element_size()
    if not 0 <= end_bit <= bits:
        raise ValueError(f"end_bit is {end_bit}; expected 0 to {bits}")
    if len(x) - 1 > torch.iinfo(x.dtype).max:
        raise ValueError(f"x has {len(x)} values; expected no more than {x.dtype} can number")
    keys = x if end_bit == bits else x & ((1 << end_bit) - 1)  # only the whole value has a sign
    if end_bit < bits and end_bit <= _ROUTING_BITS:
        order = sort_slots(keys.int(), 1 << end_bit, None)[0]
    else:
        order = keys.argsort(stable=True)
    x_out.copy_(x[order])
    iota_out.copy_(order)


def histogram(x: Tensor, num_bins: int) -> Tensor:
    """Counts along the last dimension, as int32. Values out of range are ignored."""
    _check_input("x", x, _INTEGERS, 1, 2)
    if num_bins < 0:
        raise ValueError(f"num_bins is {num_bins}; expected 0 or more")
    values = x.long()
    bins = torch.where((values >= 0) & (values < num_bins), values, num_bins)
    counts = x.new_zeros(*x.shape[:-1], num_bins + 1, dtype=torch.int32)
    counts.scatter_add_(-1, bins, torch.ones_like(x, dtype=torch.int32))
    return counts[..., :num_bins].contiguous()


def inclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> None:
    _check_cumsum(x, dim, out)
    out.copy_(x.cumsum(1))


def exclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> None:
    _check_cumsum(x, dim, out)
    out.copy_(x.cumsum(1) - x)


def indices(
    padded_bins: Tensor,
    block_size: int,
    output_block_rows: int,
    output_block_columns: int,
    out: Tensor,
) -> None:
    """The column of each block of a block-diagonal matrix, row by row, as int16."""
    _check_input("padded_bins", padded_bins, _INTEGERS, 1)
    _check_output("out", out, padded_bins, torch.int16, (output_block_rows * output_block_columns,))
    if block_size < 1:
        raise ValueError(f"block_size is {block_size}; expected 1 or more")
    if (columns := len(padded_bins) * output_block_columns) > 2**15:
        raise ValueError(f"the matrix has {columns} block columns; expected at most int16's 32768")
    bins = _bin_of_each(padded_bins // block_size, output_block_rows)
    within = torch.arange(output_block_columns, device=out.device)
    out.copy_((bins.unsqueeze(1) * output_block_columns + within).flatten())


def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> None:
    """Repeats x [rows, bins] over each bin's span. Columns past the last end get zeros."""
    _check_replicate("x", x, bins, out)
    check.shape("x", x, [("rows", None), ("bins", len(bins))])
    padded = torch.nn.functional.pad(x.detach(), (0, 1))
    out.copy_(padded[:, _bin_of_each(bins, out.shape[1])])


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor) -> None:
    """Sums grad's columns over each bin's span."""
    _check_replicate("grad", grad, bins, out)
    check.shape("out", out, [("rows", len(grad)), ("bins", len(bins))])
    # Each bin on its own: differences of a running sum would spread a NaN and lose digits.
    values = grad.detach().T.to(torch.float64).contiguous()
    ends = torch.nn.functional.pad(bins.long(), (1, 0)).clamp(0, len(values))
    if out.numel():
        out.copy_(torch.segment_reduce(values, "sum", offsets=ends, unsafe=True).T)


def _bin_of_each(ends: Tensor, count: int) -> Tensor:
    return torch.searchsorted(
        ends.long().contiguous(), torch.arange(count, device=ends.device), right=True
    )


def _check_cumsum(x: Tensor, dim: int, out: Tensor) -> None:
    _check_input("x", x, _INTEGERS, 2)
    _check_output("out", out, x, x.dtype, x.shape)
    if dim != 1:
        raise ValueError(f"dim is {dim}; expected 1")


def _check_input(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], *dims: int) -> None:
    check.tensor(name, x, dtypes)
    if x.dim() not in dims:
        expected = " or ".join(map(str, dims))
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {expected} dimensions")


def _check_output(
    name: str, out: Tensor, x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    check.tensor(name, out, (dtype,))
    check.device(name, out, x.device)
    if out.shape != shape:
        raise ValueError(f"{name} has shape {list(out.shape)}; expected {list(shape)}")


def _check_replicate(name: str, x: Tensor, bins: Tensor, out: Tensor) -> None:
    _check_input(name, x, (*check.FLOATS, *_INTEGERS), 2)
    _check_input("bins", bins, _INTEGERS, 1)
    _check_input("out", out, (x.dtype,), 2)
    check.device("bins", bins, x.device)
    _check_output("out", out, x, x.dtype, (len(x), out.shape[1]))
