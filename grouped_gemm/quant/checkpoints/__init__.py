"""Reads other packages' quantised weights as they are. Each format has a file."""

from grouped_gemm.quant.checkpoints._layer import MARKS
from grouped_gemm.quant.checkpoints._read import METHODS, from_checkpoint, scheme_of

__all__ = ["MARKS", "METHODS", "from_checkpoint", "scheme_of"]
