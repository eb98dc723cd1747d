"""Megatron-Core's routed experts on ours."""

from grouped_gemm.integrations.megatron._experts import Experts
from grouped_gemm.integrations.megatron._spec import use_grouped_gemm

__all__ = ["Experts", "use_grouped_gemm"]
