"""How each format's weights are packed."""

from grouped_gemm.quant.formats._integer import DEPTH_UNIT, Packed, Packing, allocate

__all__ = ["DEPTH_UNIT", "Packed", "Packing", "allocate"]
