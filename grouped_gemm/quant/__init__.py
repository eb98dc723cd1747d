"""Weight-only quantisation: the weight type, its making, and other packages' checkpoints."""

from grouped_gemm.quant._quantize import quantize
from grouped_gemm.quant._weight import (
    QuantizedWeight,
    Weight,
    as_arguments,
    check_format,
    from_state_dict,
    wrap,
)
from grouped_gemm.quant.checkpoints import from_checkpoint

__all__ = [
    "QuantizedWeight",
    "Weight",
    "as_arguments",
    "check_format",
    "from_checkpoint",
    "from_state_dict",
    "quantize",
    "wrap",
]
