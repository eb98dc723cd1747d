"""Importing this gives transformers experts_implementation="grouped_gemm", and our quantiser."""

from grouped_gemm.integrations.transformers import _fp8_experts  # noqa: F401
from grouped_gemm.integrations.transformers._experts import NAME, is_experts, is_known
from grouped_gemm.integrations.transformers._load import from_pretrained
from grouped_gemm.integrations.transformers._quantizer import experts_weights, mark_quantized

__all__ = ["NAME", "experts_weights", "from_pretrained", "is_experts", "is_known", "mark_quantized"]
