"""The compiled module, and the passing of tensors to it."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

# In the order of DType in csrc/grouped_gemm/problem.hpp.
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


@functools.cache
def kernels() -> ModuleType:
    try:
        return importlib.import_module("_grouped_gemm_kernels")
    except ImportError as error:
        raise RuntimeError(
            f"grouped_gemm's GPU kernels are missing ({error}). Build them with `pip install .` in "
            "its source tree, with GROUPED_GEMM_TARGET unset, or pass backend='torch'."
        ) from error


@functools.cache
def capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def launch(function: Callable[..., None], problem: Problem, scratch_bytes: int) -> None:
    """Calls a compiled back end on the problem's device and torch's current stream there."""
    a, b, sizes, bias, out, trans_a, accumulate = problem
    device = out.get_device()
    scratch = out.new_empty(scratch_bytes, dtype=torch.uint8)
    with torch.cuda.device(device):
        function(
            _raw(a),
            _raw(b),
            _raw(sizes),
            None if bias is None else _raw(bias),
            _raw(out),
            trans_a,
            accumulate,
            scratch.data_ptr(),
            device,
            torch._C._cuda_getCurrentRawStream(device),
        )


def _raw(tensor: Tensor) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    return tensor.data_ptr(), _CODES[tensor.dtype], tensor.shape, tensor.stride()
