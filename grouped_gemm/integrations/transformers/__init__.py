"""Importing this gives transformers experts_implementation="grouped_gemm", and our quantiser."""

from grouped_gemm.integrations.transformers._config import NAME
from grouped_gemm.integrations.transformers._experts import is_experts, is_known
from grouped_gemm.integrations.transformers._fp8_experts import is_their_fp8, obstacles
from grouped_gemm.integrations.transformers._load import from_pretrained
from grouped_gemm.integrations.transformers._models import experts_weights, use_our_experts
from grouped_gemm.integrations.transformers._quantizer import mark_quantized

__all__ = [
    "NAME",
    "experts_weights",
    "from_pretrained",
    "is_experts",
    "is_known",
    "is_their_fp8",
    "mark_quantized",
    "obstacles",
    "use_our_experts",
]
