"""The steps that are no product, in torch's ops. See csrc/routing/routing.hpp."""

import torch
from torch import Tensor

from grouped_gemm.backends.sizes import host_may_check
from grouped_gemm.backends.spans import zero_unused
from grouped_gemm.runtime import private
from grouped_gemm.runtime.checks import FP8, weight_dtype
from grouped_gemm.steps import Activation, derivative


def check_ids(ids: Tensor, experts: int) -> None:
    if host_may_check(ids) and len(bad := ids[(ids < -1) | (ids > experts)]):
        raise ValueError(
            f"expert_ids has {bad[0].item()}; expected 0 to {experts - 1}, "
            f"or -1 or {experts} for a dropped slot"
        )


def sort(
    ids: Tensor,
    weights: Tensor | None,
    slots: Tensor,
    rows: Tensor,
    sizes: Tensor,
    row_weights: Tensor | None,
) -> None:
    flat, experts = ids.flatten(), len(sizes)
    private.assert_on_device(
        ((flat >= -1) & (flat <= experts)).all(), "an expert id is out of range"
    )
    keys, order = torch.where(flat < 0, experts, flat).int().sort(stable=True)
    count = torch.arange(len(flat), dtype=torch.int32, device=ids.device)
    dropped = torch.where(count < len(slots), -2 - count, -1)
    rows.view(-1).scatter_(0, order, torch.where(keys < experts, count, dropped))
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
    sizes.copy_(torch.searchsorted(keys, bounds).diff())
    keys, order = keys[: len(slots)], order[: len(slots)]
    slots.copy_(order)
    if weights is not None and row_weights is not None:
        row_weights.copy_(torch.where(keys < experts, weights.flatten()[order], 0))


def gather(tokens: Tensor, rows: Tensor, weights: Tensor | None, count: int) -> Tensor:
    if tokens.dtype in FP8 and weights is None:
        return gather(tokens.view(torch.uint8), rows, None, count).view(tokens.dtype)
    if tokens.dtype in FP8:
        return _narrow(gather(tokens.float(), rows, weights, count), tokens.dtype)
    values = tokens.unsqueeze(1).expand(*rows.shape, -1)
    if weights is not None:
        values = (values * weights.unsqueeze(-1)).to(tokens.dtype)
    out = tokens.new_zeros(count + 1, tokens.shape[1])  # the last row takes the dropped slots
    out[torch.where(rows < 0, count, rows)] = values
    return out[:count]


def combine(ordered: Tensor, rows: Tensor, weights: Tensor | None, by_row: bool) -> Tensor:
    values = _by_slot(ordered, rows)
    if weights is not None and by_row:
        values = values * _by_slot(weights.unsqueeze(1), rows)
    elif weights is not None:
        values = values * torch.where(rows < 0, 0, weights).unsqueeze(-1)
    return _narrow(values.sum(1), ordered.dtype).contiguous()


def dots(tokens: Tensor, ordered: Tensor, rows: Tensor) -> Tensor:
    sums = (_by_slot(ordered, rows) * tokens.to(weight_dtype(tokens.dtype)).unsqueeze(1)).sum(-1)
    return torch.where(rows < 0, 0, sums).contiguous()


def weigh(
    matrix: Tensor, row_weights: Tensor, sizes: Tensor | None, starts: Tensor | None, out: Tensor
) -> None:
    weights = row_weights.unsqueeze(1)
    torch.mul(matrix, weights if sizes is None else zero_unused(weights, sizes, starts), out=out)


def add_bias(matrix: Tensor, bias: Tensor, sizes: Tensor) -> None:
    """Unused rows get a row of zeros, which stands after the last expert's."""
    rows = torch.arange(len(matrix), device=matrix.device)
    experts = torch.searchsorted(sizes.cumsum(0), rows, right=True)
    matrix += torch.nn.functional.pad(bias, (0, 0, 0, 1))[experts]


def activate(activation: Activation, pre: Tensor, row_weights: Tensor | None) -> Tensor:
    if row_weights is None:
        return activation(pre).to(pre.dtype).contiguous()
    return (activation(pre.to(row_weights.dtype)) * row_weights[:, None]).to(pre.dtype).contiguous()


def end(out: Tensor, residual: Tensor | None, multiplies: bool, relu: bool) -> None:
    if residual is not None:
        (out.mul_ if multiplies else out.add_)(residual)
    if relu:
        out.relu_()


def differentiate(
    grad: Tensor,
    out: Tensor,
    activation: Activation,
    pre: Tensor,
    row_weights: Tensor | None,
    addend: Tensor | None,
    rows: Tensor | None,
    scaled: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    """`out` may be `pre`, and `scaled` may be `grad`."""
    grad, pre = (x.to(weight_dtype(x.dtype)) for x in (grad, pre))
    weights = 1 if row_weights is None else row_weights[:, None]
    hidden = activation(pre)
    out.copy_(derivative(activation, pre, grad * weights))
    if grad_weights is not None:
        sums = (grad * hidden).sum(1, keepdim=True) + (0 if addend is None else addend)
        grad_weights.copy_((sums if rows is None else _by_slot(sums, rows))[..., 0])
    if scaled is not None:
        torch.mul(hidden, weights, out=scaled)


def column_sums(matrix: Tensor, row_weights: Tensor | None, out: Tensor) -> None:
    """Of all rows."""
    out.copy_((matrix if row_weights is None else matrix * row_weights[:, None]).sum(0))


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
