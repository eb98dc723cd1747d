"""Weight-only int8 and int4: the weight type, its making, and other packages' checkpoints."""

from grouped_gemm.quant._quantize import quantize
from grouped_gemm.quant._weight import QuantizedWeight, from_state_dict
from grouped_gemm.quant.checkpoints import from_checkpoint

__all__ = ["QuantizedWeight", "from_checkpoint", "from_state_dict", "quantize"]
