"""Reads other packages' quantised weights as they are. Each format has a file."""

from grouped_gemm.quant.checkpoints._read import from_checkpoint

__all__ = ["from_checkpoint"]
