"""The ops: checks, custom ops, fake tensors and autograd."""

from grouped_gemm.functional._activation import Activation
from grouped_gemm.functional._gmm import gmm
from grouped_gemm.functional._linear import linear
from grouped_gemm.functional._mlp import mlp
from grouped_gemm.functional._moe import moe

__all__ = ["Activation", "gmm", "linear", "mlp", "moe"]
