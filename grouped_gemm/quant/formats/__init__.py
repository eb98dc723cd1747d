"""The weight formats, a file each, and the packing that they share."""

from grouped_gemm.quant.formats._format import Format, Levels, Source
from grouped_gemm.quant.formats._fp8 import cast_lines
from grouped_gemm.quant.formats._packed import (
    BY_CODE,
    DEPTH_UNIT,
    FORMATS,
    PARTS,
    Packed,
    Packing,
    allocate,
)

__all__ = [
    "BY_CODE",
    "DEPTH_UNIT",
    "FORMATS",
    "PARTS",
    "Format",
    "Levels",
    "Packed",
    "Packing",
    "Source",
    "allocate",
    "cast_lines",
]
