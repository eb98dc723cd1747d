"""The `hopper` back end: our persistent wgmma kernel for sm_90."""

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, machine
from grouped_gemm.dispatch.alignment import with_aligned_inputs, with_aligned_output
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
_COUNTER_BYTES = 4


def unavailability(device: torch.device) -> str | None:
    if fault := machine.nvidia_fault(device, 90, 90):
        return fault
    return None if hasattr(_extension.kernels(), "hopper_gmm") else machine.not_built_for(90)


def refusal(problem: Problem) -> str | None:
    return None


def run(problem: Problem) -> Tensor | None:
    return with_aligned_inputs(problem, lambda ready: with_aligned_output(ready, _launch))


def _launch(problem: Problem) -> None:
    counter = _extension.scratch(problem, _COUNTER_BYTES)
    _extension.launch(_extension.kernels().hopper_gmm, problem, counter)
