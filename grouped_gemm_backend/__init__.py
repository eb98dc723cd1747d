"""The compiled module of the older grouped_gemm packages, which some callers import directly."""

from torch import Tensor

from grouped_gemm import backend
from grouped_gemm.backend import permute, sinkhorn, unpermute, unpermute_bwd

__all__ = ["gmm", "permute", "sinkhorn", "unpermute", "unpermute_bwd"]


def gmm(a: Tensor, b: Tensor, c: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> None:
    """Writes into `c`, which errors call `out`."""
    if c is None:
        raise TypeError("c is None; expected a tensor for the result")
    backend.gmm(a, b, batch_sizes, trans_a, trans_b, c)
