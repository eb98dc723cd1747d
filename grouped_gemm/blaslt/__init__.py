"""The vendor library's matmul itself: its epilogues, its scaled products and its algorithms."""

from grouped_gemm.blaslt._epilogues import EPILOGUES, unpack_relu_mask
from grouped_gemm.blaslt._matmul import algorithms, matmul

__all__ = ["EPILOGUES", "algorithms", "matmul", "unpack_relu_mask"]
