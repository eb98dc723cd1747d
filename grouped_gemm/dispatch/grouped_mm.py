"""The `grouped_mm` back end: torch's own grouped op, which has kernels for sm_90 and sm_100.

That op checks no sizes, leaves unused rows unwritten, and on sm_100 gives an empty expert a weight
gradient of garbage (pytorch/pytorch#172439). Two small kernels around it mend all three.
"""

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension, alignment, machine
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16,)
_MAX_EXPERTS = 1023
_TORCH_HAS_KERNELS = torch.__version__ >= "2.9"


def unavailability(device: torch.device) -> str | None:
    if fault := machine.nvidia_fault(device, 90, 103):
        return fault
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if machine.sm(device) == 103 and cuda < (12, 9):
        return f"on sm_103 it needs a torch built with CUDA 12.9 or newer, not {torch.version.cuda}"
    return None if _TORCH_HAS_KERNELS else f"it needs torch 2.9 or newer, not {torch.__version__}"


def refusal(problem: Problem) -> str | None:
    if problem.bias is not None:
        return "torch's op has no bias"
    if problem.out.dtype != torch.bfloat16:
        return f"torch's op has no {problem.out.dtype} output"
    if len(problem.sizes) > _MAX_EXPERTS:
        return f"torch's op takes at most {_MAX_EXPERTS} experts, not {len(problem.sizes)}"
    return None


def run(problem: Problem) -> Tensor | None:
    if problem.a.numel() == 0 or problem.b.numel() == 0:
        return torch.zeros_like(problem.out)
    return alignment.with_whole_vectors(
        problem, lambda whole: alignment.with_aligned_inputs(whole, _multiply, distinct_lines=True)
    )


def _multiply(problem: Problem) -> Tensor:
    kernels = _extension.kernels()
    ends = problem.out.new_empty(len(problem.sizes), dtype=torch.int32)
    _extension.launch(kernels.grouped_mm_find_ends, problem, ends)
    a, b = _with_checkable_strides(problem.a), _with_checkable_strides(problem.b)
    result = torch._grouped_mm(a.mT if problem.trans_a else a, b, offs=ends)
    _extension.launch(kernels.grouped_mm_zero_gaps, problem._replace(out=result), ends)
    return result


def _with_checkable_strides(x: Tensor) -> Tensor:
    """A dimension of size 1 may have any stride, but torch's op checks it like the others."""
    if x.shape[0] > 1:
        return x
    return x.as_strided(x.shape, (x.numel(), *x.stride()[1:]))
