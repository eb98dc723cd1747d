"""The weight formats, a file each, and the packing that they share."""

from grouped_gemm.quant.formats._format import Format, Levels
from grouped_gemm.quant.formats._fp8 import cast_lines
from grouped_gemm.quant.formats._packed import (
    BY_CODE,
    DEPTH_UNIT,
    FORMATS,
    Packed,
    Packing,
    allocate,
)

__all__ = [
    "BY_CODE",
    "DEPTH_UNIT",
    "FORMATS",
    "Format",
    "Levels",
    "Packed",
    "Packing",
    "allocate",
    "cast_lines",
]
