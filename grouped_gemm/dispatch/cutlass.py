"""The `cutlass` back end: CUTLASS's grouped kernel, for sm_80 and newer."""

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, alignment, machine
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)


def unavailability(device: torch.device) -> str | None:
    return machine.nvidia_fault(device, 80)


def refusal(problem: Problem) -> str | None:
    return None


def run(problem: Problem) -> Tensor | None:
    return alignment.with_whole_vectors(
        problem, lambda whole: alignment.with_aligned_inputs(whole, _run_aligned)
    )


def _run_aligned(problem: Problem) -> Tensor | None:
    if problem.bias is None:
        return alignment.with_aligned_output(problem, _launch)
    # The epilogue adds one matrix, of the output's type: the bias, or else the old output.
    problem = problem._replace(bias=alignment.aligned(problem.bias.to(problem.out.dtype)))
    place = alignment.in_temporary if problem.accumulate else alignment.with_aligned_output
    return place(problem, _launch)


def _launch(problem: Problem) -> None:
    kernels = _extension.kernels()
    size = kernels.cutlass_scratch_bytes(len(problem.sizes), problem.out.shape[-1], problem.trans_a)
    _extension.launch(kernels.cutlass_gmm, problem, _extension.scratch(problem, size))
