"""The custom ops: their fake tensors, what they save, and their derivatives."""

from grouped_gemm.autograd._buffers import around_composed, layer_with_buffers
from grouped_gemm.autograd._composed import Composed
from grouped_gemm.autograd._ended import end, ended_product
from grouped_gemm.autograd._fp8_copies import keep_fp8_weights, note_autocast
from grouped_gemm.autograd._layer import layer
from grouped_gemm.autograd._layer_backward import Buffers, GradBuffer
from grouped_gemm.autograd._library import define, is_watched
from grouped_gemm.autograd._product import product, product_into
from grouped_gemm.autograd._router import route
from grouped_gemm.autograd._routing import cast_rows, combine, dots, gather, sort_slots
from grouped_gemm.autograd._sms import reserve_sms, reserved

__all__ = [
    "Buffers",
    "Composed",
    "GradBuffer",
    "around_composed",
    "cast_rows",
    "combine",
    "define",
    "dots",
    "end",
    "ended_product",
    "gather",
    "is_watched",
    "keep_fp8_weights",
    "layer",
    "layer_with_buffers",
    "note_autocast",
    "product",
    "product_into",
    "reserve_sms",
    "reserved",
    "route",
    "sort_slots",
]
