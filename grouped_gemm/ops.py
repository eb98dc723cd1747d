"""The autograd functions of the older grouped_gemm packages."""

from torch import Tensor

from grouped_gemm import backend, functional
from grouped_gemm.functional import sinkhorn

__all__ = ["GroupedGemm", "backend", "gmm", "permute", "sinkhorn_kernel", "unpermute"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The fourth argument is trans_b, where that of grouped_gemm.gmm is trans_a."""
    return functional.gmm(a, b, batch_sizes, trans_b=trans_b)


class GroupedGemm:
    apply = staticmethod(gmm)


def permute(
    input_act: Tensor, indices: Tensor, num_out_tokens: int | None = None, max_token_num: int = 0
) -> tuple[Tensor, Tensor]:
    """Sorts the slots of indices [T, k] by expert. Returns their rows, and the map for unpermute.

    max_token_num sized the older package's workspace, and has no effect.
    """
    return functional.permute(input_act, indices, num_out_tokens)


def unpermute(input_act: Tensor, row_id_map: Tensor, probs: Tensor | None = None) -> Tensor:
    """Sums each token's rows by probs [T, k]. Without probs, k is 1."""
    return functional.unpermute(input_act, row_id_map, probs, 1)


def sinkhorn_kernel(cost: Tensor, tol: float = 1e-4) -> Tensor:
    """exp(cost), scaled until rows sum to 1 / rows and columns to 1 / columns."""
    return sinkhorn(cost, tol)
