"""Loads the compiled module, and calls it."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from grouped_gemm.runtime import constants, private


@functools.cache
def kernels() -> ModuleType:
    name = "libtorch_hip.so" if torch.version.hip else "libtorch_cuda.so"
    library = Path(torch.__file__).parent / "lib" / name
    if torch.version.hip and library.exists():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # our HIP kernels bind to its runtime
    module = importlib.import_module("_grouped_gemm_kernels")
    if getattr(module, "constants", None) != constants.summary():
        raise ImportError(f"{module.__file__} was built from another version of grouped_gemm")
    module.set_torch_library(str(library))
    return module


def call(function: Callable[..., Any], device: int, *arguments: object) -> Any:
    """Calls a compiled function on that GPU, and on torch's current stream there."""
    stream = private.current_stream(device)
    if device == private.current_device():
        return function(device, stream, *arguments)
    with torch.cuda.device(device):
        return function(device, stream, *arguments)


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of a shape, strides and a type. On a GPU, that must be the current one."""
    if device.type == "cuda":
        return private.empty_on_gpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def allows_tf32(dtype: torch.dtype) -> bool:
    if dtype != torch.float32:
        return False
    # From torch 2.9 on, allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"
