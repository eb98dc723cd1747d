"""The custom ops: their fake tensors, what they save, and their derivatives."""

from grouped_gemm.autograd._composed import Composed
from grouped_gemm.autograd._fp8_copies import keep_fp8_weights, note_autocast
from grouped_gemm.autograd._layer import layer
from grouped_gemm.autograd._library import define, is_watched
from grouped_gemm.autograd._product import product, product_into
from grouped_gemm.autograd._routing import combine, dots, gather, sort_slots

__all__ = [
    "Composed",
    "combine",
    "define",
    "dots",
    "gather",
    "is_watched",
    "keep_fp8_weights",
    "layer",
    "note_autocast",
    "product",
    "product_into",
    "sort_slots",
]
