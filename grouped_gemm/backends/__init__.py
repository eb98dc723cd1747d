"""The back ends, which turn steps into launches or into torch's ops. The only callers of C++."""

from grouped_gemm.backends._kernel import Kernel, Reason, Request
from grouped_gemm.backends._program import launch_now, make_program
from grouped_gemm.backends._table import (
    BACKENDS,
    DENSE_KERNELS,
    KERNELS,
    default_kernels,
    forced_backend,
    fp8_kernel,
    warn_if_slow,
)

__all__ = [
    "BACKENDS",
    "DENSE_KERNELS",
    "KERNELS",
    "Kernel",
    "Reason",
    "Request",
    "default_kernels",
    "forced_backend",
    "fp8_kernel",
    "launch_now",
    "make_program",
    "warn_if_slow",
]
