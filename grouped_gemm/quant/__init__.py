"""Weight-only quantisation: the weight type, its making, and other packages' checkpoints."""

from grouped_gemm.quant._given import check_format
from grouped_gemm.quant._holders import follow_offloading, real, replace, upgrade
from grouped_gemm.quant._quantize import quantize, quantize_like
from grouped_gemm.quant._weight import (
    QuantizedWeight,
    as_arguments,
    from_state_dict,
    transpose,
    wrap,
)
from grouped_gemm.quant.checkpoints import from_checkpoint

__all__ = [
    "QuantizedWeight",
    "as_arguments",
    "check_format",
    "follow_offloading",
    "from_checkpoint",
    "from_state_dict",
    "quantize",
    "quantize_like",
    "real",
    "replace",
    "transpose",
    "upgrade",
    "wrap",
]
