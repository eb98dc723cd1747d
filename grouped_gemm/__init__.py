"""Mixture-of-experts matrix products for PyTorch, at the speed of one dense GEMM."""

from grouped_gemm import backend, nn, ops
from grouped_gemm.functional import Activation, gmm, mlp, moe
from grouped_gemm.ops import permute, sinkhorn_kernel, unpermute

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "backend",
    "gmm",
    "mlp",
    "moe",
    "nn",
    "ops",
    "permute",
    "sinkhorn_kernel",
    "unpermute",
]
