"""Modules: the parameters of the ops, and their initialisation."""

from grouped_gemm.functional import Aux, Routing
from grouped_gemm.nn._dense import (
    FusedDense,
    FusedDenseGeluDense,
    dense_no_bias_function,
    fused_dense_function,
    fused_dense_gelu_dense_function,
)
from grouped_gemm.nn._experts import Experts
from grouped_gemm.nn._linear import GroupedLinear
from grouped_gemm.nn._moe import MoE
from grouped_gemm.nn._parameters import reset_linear
from grouped_gemm.nn._peft import follow_peft
from grouped_gemm.nn._quantize import quantize_module
from grouped_gemm.nn._router import Router

__all__ = [
    "Aux",
    "Experts",
    "FusedDense",
    "FusedDenseGeluDense",
    "GroupedLinear",
    "MoE",
    "Router",
    "Routing",
    "dense_no_bias_function",
    "follow_peft",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
    "quantize_module",
    "reset_linear",
]
