"""The vendor library's matmul itself: its epilogues, its scaled products and its algorithms."""

from grouped_gemm.blaslt._call import FP8, Arguments, checked
from grouped_gemm.blaslt._matmul import algorithms, library_matmul, matmul, op
from grouped_gemm.blaslt.epilogues import EPILOGUES, unpack_relu_mask

__all__ = [
    "EPILOGUES",
    "FP8",
    "Arguments",
    "algorithms",
    "checked",
    "library_matmul",
    "matmul",
    "op",
    "unpack_relu_mask",
]
