"""Mixture-of-experts matrix products for PyTorch, at the speed of one dense GEMM."""

from grouped_gemm import backend, blaslt, nn, ops
from grouped_gemm.functional import Activation, gmm, linear, mlp, moe
from grouped_gemm.ops import permute, sinkhorn_kernel, unpermute

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "backend",
    "blaslt",
    "gmm",
    "linear",
    "mlp",
    "moe",
    "nn",
    "ops",
    "permute",
    "sinkhorn_kernel",
    "unpermute",
]
