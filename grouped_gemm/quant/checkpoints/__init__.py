"""Reads and writes other packages' quantised weights as they are. Each reader has a file."""

from grouped_gemm.quant.checkpoints._layer import MARKS
from grouped_gemm.quant.checkpoints._read import from_checkpoint, scheme_of
from grouped_gemm.quant.checkpoints._write import (
    compressed_tensors,
    compressed_tensors_scheme,
    gpt_oss,
)

__all__ = [
    "MARKS",
    "compressed_tensors",
    "compressed_tensors_scheme",
    "from_checkpoint",
    "gpt_oss",
    "scheme_of",
]
