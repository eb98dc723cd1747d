"""The `torch` back end: one torch.mm per expert, on any device."""

import torch
from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = True
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def unavailability(device: torch.device) -> str | None:
    return None


def refusal(problem: Problem) -> str | None:
    return None


def run(problem: Problem) -> None:
    a, b, sizes, bias, out, trans_a, accumulate = problem
    counts = sizes.tolist()
    used = sum(counts)
    if trans_a:
        groups = zip(a[:used].mT.split(counts, 1), b[:used].split(counts), out, strict=True)
        for left, right, result in groups:
            product(left, right, None, result, accumulate)
        return
    if not accumulate:
        out[used:].zero_()
    for expert, (rows, result) in enumerate(
        zip(a[:used].split(counts), out[:used].split(counts), strict=True)
    ):
        if counts[expert]:
            product(rows, b[expert], None if bias is None else bias[expert], result, accumulate)


def product(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """Autocast leaves these in-place and out= calls alone."""
    if a.dtype != out.dtype:  # widening is exact, so the output gets the unrounded sum
        a, b, bias = a.float(), b.float(), None if bias is None else bias.float()
    if bias is not None:
        torch.addmm(out + bias if accumulate else bias, a, b, out=out)
    elif accumulate:
        out.addmm_(a, b)
    else:
        torch.mm(a, b, out=out)
