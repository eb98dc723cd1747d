"""The autograd functions of the older grouped_gemm packages."""

from torch import Tensor

from grouped_gemm import backend, functional

__all__ = ["GroupedGemm", "backend", "gmm"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The fourth argument is trans_b, where that of grouped_gemm.gmm is trans_a."""
    return functional.gmm(a, b, batch_sizes, trans_b=trans_b)


class GroupedGemm:
    apply = staticmethod(gmm)
