"""Sinkhorn's balancing of a router's scores."""

import math

import torch
from torch import Tensor

from grouped_gemm.runtime import checks as check

_MOST_ROUNDS = 10_000


def sinkhorn(cost: Tensor, tol: float) -> Tensor:
    """Stops once the columns' sums are on average within `tol` of their target, relatively.

    That test waits for the GPU in each round. It works on logarithms, so no cost overflows.
    """
    check.tensor("cost", cost, check.FLOATS)
    check.shape("cost", cost, [("rows", None), ("columns", None)])
    if not tol > 0:
        raise ValueError(f"tol is {tol}; expected a positive number")
    if cost.numel() == 0:
        return torch.empty_like(cost)
    rows, columns = cost.shape
    logs = cost.detach().to(torch.promote_types(cost.dtype, torch.float32))
    for _ in range(_MOST_ROUNDS):
        logs = logs.log_softmax(1) - math.log(rows)
        excess = logs.logsumexp(0) + math.log(columns)
        logs -= excess
        if not math.isfinite(error := excess.abs().mean().item()):
            raise ValueError("cost has NaN, +inf, or a whole line of -inf; expected finite values")
        if error <= tol:
            return logs.exp().to(cost.dtype)
    raise ValueError(f"tol is {tol}, but {_MOST_ROUNDS} rounds reach only {error:.2g}")
