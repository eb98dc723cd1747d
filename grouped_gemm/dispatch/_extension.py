"""The compiled module, and the passing of tensors to it."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

# In the order of DType in csrc/grouped_gemm/problem.hpp.
DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64),
    *(torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
)
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


@functools.cache
def kernels() -> ModuleType:
    name = "libtorch_hip.so" if torch.version.hip else "libtorch_cuda.so"
    library = Path(torch.__file__).parent / "lib" / name
    if torch.version.hip and library.exists():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # our HIP kernels bind to its runtime
    module = importlib.import_module("_grouped_gemm_kernels")
    module.set_torch_library(str(library))
    return module


def scratch(problem: Problem, size: int) -> Tensor:
    return problem.out.new_empty(size, dtype=torch.uint8)


def launch(
    function: Callable[..., None], problem: Problem, scratch: Tensor | None, *rest: object
) -> None:
    """Calls a compiled back end on the problem's device and torch's current stream there."""
    a, b, sizes, bias, out, trans_a, accumulate = problem
    address = 0 if scratch is None else scratch.data_ptr()
    tensors = raw(a), raw(b), raw(sizes), raw(bias), raw(out)
    device = out.get_device()
    encoded = _queue(device), *tensors, trans_a, accumulate, allows_tf32(a.dtype), address
    _on(device, function, encoded, *rest)


def call(function: Callable[..., Any], device: int, *arguments: object) -> Any:
    """Likewise for any other compiled function."""
    return _on(device, function, _queue(device), *arguments)


def _on(device: int, function: Callable[..., Any], *arguments: object) -> Any:
    if device == torch._C._cuda_getDevice():
        return function(*arguments)
    with torch.cuda.device(device):
        return function(*arguments)


def raw(tensor: Tensor | None) -> tuple[int, int, tuple[int, ...], tuple[int, ...]] | None:
    if tensor is None:
        return None
    return tensor.data_ptr(), CODES[tensor.dtype], tensor.shape, tensor.stride()


def _queue(device: int) -> tuple[int, int]:
    return device, torch._C._cuda_getCurrentRawStream(device)


def allows_tf32(dtype: torch.dtype) -> bool:
    if dtype != torch.float32:
        return False
    # From torch 2.9 on, allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"
