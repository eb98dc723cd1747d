"""The compiled module, and the passing of tensors to it."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

# In the order of DType in csrc/grouped_gemm/problem.hpp.
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


@functools.cache
def kernels() -> ModuleType:
    module = importlib.import_module("_grouped_gemm_kernels")
    library = "libtorch_hip.so" if torch.version.hip else "libtorch_cuda.so"
    module.set_torch_library(str(Path(torch.__file__).parent / "lib" / library))
    return module


def scratch(problem: Problem, size: int) -> Tensor:
    return problem.out.new_empty(size, dtype=torch.uint8)


def launch(function: Callable[..., None], problem: Problem, scratch: Tensor) -> None:
    """Calls a compiled back end on the problem's device and torch's current stream there."""
    a, b, sizes, bias, out, trans_a, accumulate = problem
    device = out.get_device()
    with torch.cuda.device(device):
        function(
            _raw(a),
            _raw(b),
            _raw(sizes),
            None if bias is None else _raw(bias),
            _raw(out),
            trans_a,
            accumulate,
            a.dtype == torch.float32 and _allows_tf32(),
            scratch.data_ptr(),
            device,
            torch._C._cuda_getCurrentRawStream(device),
        )


def _raw(tensor: Tensor) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    return tensor.data_ptr(), _CODES[tensor.dtype], tensor.shape, tensor.stride()


def _allows_tf32() -> bool:
    # From torch 2.9 on, allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"
