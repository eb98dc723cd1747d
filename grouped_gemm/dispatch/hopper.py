"""The `hopper` back end: our persistent wgmma kernel for sm_90."""

import torch

from grouped_gemm.dispatch import _extension
from grouped_gemm.dispatch.alignment import run_aligned
from grouped_gemm.dispatch.problem import Problem

READS_SIZES_ON_HOST = False
_COUNTER_BYTES = 4


def refusal(problem: Problem) -> str | None:
    a = problem.a
    if not a.is_cuda or torch.version.hip:
        return f"it needs an NVIDIA GPU, and the inputs are on {a.device}"
    if a.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, and the inputs are {a.dtype}"
    major, minor = _extension.capability(a.get_device())
    if major != 9:
        return f"it needs sm_90, and this GPU is sm_{major}{minor}"
    if not hasattr(_extension.kernels(), "hopper_gmm"):
        return "this build has no sm_90 code: rebuild with 9.0 in TORCH_CUDA_ARCH_LIST"
    return None


def run(problem: Problem) -> None:
    run_aligned(problem, _launch)


def _launch(problem: Problem) -> None:
    _extension.launch(_extension.kernels().hopper_gmm, problem, _COUNTER_BYTES)
