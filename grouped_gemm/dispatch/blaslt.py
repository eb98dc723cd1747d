"""The `blaslt` back end: one cuBLASLt or hipBLASLt call per expert, in C++."""

from functools import partial

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, alignment, machine, torch_loop
from grouped_gemm.dispatch.problem import Problem
from grouped_gemm.dispatch.vendor import Finish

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


def run(problem: Problem, activation: str | None = None) -> Tensor | None:
    """`activation` is the library's RELU or GELU, and needs a K above zero."""
    if problem.a.shape[1] == 0:  # nothing to multiply, and the libraries take no empty matrix
        torch_loop.run(problem)
        return None
    bias = problem.bias
    epilogue = "_".join(filter(None, [activation, None if bias is None else "BIAS"]))
    fill = partial(launch, finish=Finish(epilogue or "DEFAULT"))
    if bias is not None:
        bias = alignment.aligned(bias.to(problem.out.dtype))
    return alignment.with_aligned_inputs(
        problem._replace(sizes=problem.sizes.contiguous(), bias=bias),
        lambda ready: alignment.with_aligned_output(ready, fill),
        distinct_lines=True,
    )


def launch(problem: Problem, finish: Finish) -> None:
    """On aligned tensors, and contiguous sizes on the host."""
    kernels = _extension.kernels()
    workspace = _extension.scratch(problem, kernels.blaslt_workspace_bytes)
    _extension.launch(kernels.blaslt_gmm, problem, workspace, finish.encode())
