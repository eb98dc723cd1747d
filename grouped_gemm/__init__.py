"""Mixture-of-experts matrix products for PyTorch, at the speed of one dense GEMM."""

from grouped_gemm import backend, blaslt, nn, ops, quant
from grouped_gemm.autograd import keep_fp8_weights, reserve_sms
from grouped_gemm.functional import Activation, gmm, linear, mlp, moe
from grouped_gemm.ops import permute, sinkhorn_kernel, unpermute
from grouped_gemm.quant import QuantizedWeight, quantize

__version__ = "0.3.0"
__all__ = [
    "Activation",
    "QuantizedWeight",
    "backend",
    "blaslt",
    "gmm",
    "keep_fp8_weights",
    "linear",
    "mlp",
    "moe",
    "nn",
    "ops",
    "permute",
    "quant",
    "quantize",
    "reserve_sms",
    "sinkhorn_kernel",
    "unpermute",
]
