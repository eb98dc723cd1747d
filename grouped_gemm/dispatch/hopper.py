"""The `hopper` back end: our persistent wgmma kernel for sm_90."""

from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, machine
from grouped_gemm.dispatch.alignment import exchanges, with_aligned_inputs, with_aligned_output
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
_COUNTER_BYTES = 8


def unavailability(device: torch.device) -> str | None:
    if fault := machine.nvidia_fault(device, 90, 90):
        return fault
    return None if hasattr(_extension.kernels(), "hopper_bf16") else machine.not_built_for(90)


def refusal(problem: Problem) -> str | None:
    return None


class Gather(NamedTuple):
    """Says that an operand holds tokens, and that its row i is to be row slots[i] // top_k."""

    slots: Tensor
    top_k: int


def run(problem: Problem, gather: Gather | None = None) -> Tensor | None:
    """A gather applies to `a`, and needs trans_a and an output of the inputs' type."""
    of_b = exchanges(problem)

    def fill(ready: Problem) -> None:
        launch("gmm", ready, gather, of_b=of_b)

    return with_aligned_inputs(problem, lambda ready: with_aligned_output(ready, fill))


def launch(
    name: str, problem: Problem, gather: Gather | None, *rest: object, of_b: bool = False
) -> None:
    """Calls one of csrc/grouped_gemm/hopper.hpp's products, on aligned tensors."""
    kernels = _extension.kernels()
    products = kernels.hopper_bf16 if problem.a.dtype == torch.bfloat16 else kernels.hopper_fp16
    counter = _extension.scratch(problem, _COUNTER_BYTES)
    _extension.launch(getattr(products, name), problem, counter, encode(gather, of_b), *rest)


def encode(gather: Gather | None, of_b: bool = False) -> tuple[object, int, bool]:
    slots, top_k = gather or (None, 1)
    return _extension.raw(slots), top_k, of_b
