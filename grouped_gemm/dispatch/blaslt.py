"""The `blaslt` back end: one cuBLASLt or hipBLASLt call per expert, in C++."""

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, alignment, machine, torch_loop
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = True
DTYPES = torch_loop.DTYPES


def unavailability(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it needs a GPU, and the device is {device}"
    return machine.build_fault()


def refusal(problem: Problem) -> str | None:
    a = problem.a
    if torch.version.hip:
        return "hipBLASLt has no float64" if a.dtype == torch.float64 else None
    if a.dtype == torch.bfloat16 and machine.sm(a.device) < 80:
        return f"it takes bfloat16 from sm_80 on, and this GPU is sm_{machine.sm(a.device)}"
    return None


def run(problem: Problem) -> Tensor | None:
    if problem.a.shape[1] == 0:  # nothing to multiply, and the libraries take no empty matrix
        torch_loop.run(problem)
        return None
    bias = problem.bias
    if bias is not None:
        bias = alignment.aligned(bias.to(problem.out.dtype))
    return alignment.with_aligned_inputs(
        problem._replace(sizes=problem.sizes.contiguous(), bias=bias),
        lambda ready: alignment.with_aligned_output(ready, _launch),
        distinct_lines=True,
    )


def _launch(problem: Problem) -> None:
    kernels = _extension.kernels()
    workspace = _extension.scratch(problem, kernels.blaslt_scratch_bytes)
    _extension.launch(kernels.blaslt_gmm, problem, workspace)
