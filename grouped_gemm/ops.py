"""The autograd functions of the older grouped_gemm packages."""

from torch import Tensor

from grouped_gemm import backend, functional
from grouped_gemm.functional import sinkhorn

__all__ = ["GroupedGemm", "backend", "gmm", "permute", "sinkhorn_kernel", "unpermute"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The older packages' grouped product, with autograd.

    Args:
        a: [M, K].
        b: [E, K, N].
        batch_sizes: [E] rows for each group.
        trans_b: `b` is [E, N, K]. The fourth argument of `grouped_gemm.gmm` is `trans_a`.

    Returns:
        [M, N].

    Examples:
        >>> rows, weights = torch.randn(10, 16), torch.randn(2, 32, 16)
        >>> grouped_gemm.ops.gmm(rows, weights, torch.tensor([7, 3]), True).shape
        torch.Size([10, 32])
    """
    return functional.gmm(a, b, batch_sizes, trans_b=trans_b)


class GroupedGemm:
    apply = staticmethod(gmm)


def permute(
    input_act: Tensor, indices: Tensor, num_out_tokens: int | None = None, max_token_num: int = 0
) -> tuple[Tensor, Tensor]:
    """Copies each token to a row for each of its experts, sorted by expert. It has autograd.

    Args:
        input_act: the tokens, [T, H].
        indices: [T, k], their experts. One of -1 sorts last.
        num_out_tokens: keeps only that many rows.
        max_token_num: sized the older package's workspace, and has no effect.

    Returns:
        The rows, and an int32 map for `unpermute`. Its entry `j * T + t` is the row of token t's
        choice j, or -1.

    Examples:
        >>> tokens, ids = torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 2], [1, 0]])
        >>> rows, row_id_map = grouped_gemm.permute(tokens, ids)
        >>> rows.flatten()
        tensor([1., 2., 2., 1.])
    """
    return functional.permute(input_act, indices, num_out_tokens)


def unpermute(input_act: Tensor, row_id_map: Tensor, probs: Tensor | None = None) -> Tensor:
    """Sums each token's rows back into one. It has autograd.

    Args:
        input_act: the sorted rows, [M, H].
        row_id_map: from `permute`.
        probs: [T, k], the rows' weights. Without it, k is 1.

    Returns:
        [T, H].

    Examples:
        >>> tokens, ids = torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 2], [1, 0]])
        >>> rows, row_id_map = grouped_gemm.permute(tokens, ids)
        >>> grouped_gemm.unpermute(rows, row_id_map, torch.ones(2, 2)).flatten()
        tensor([2., 4.])
    """
    return functional.unpermute(input_act, row_id_map, probs, 1)


def sinkhorn_kernel(cost: Tensor, tol: float = 1e-4) -> Tensor:
    """Scales `exp(cost)` until its rows sum to 1 / rows and its columns to 1 / columns.

    It has no autograd, and waits for the GPU in each round.

    Args:
        cost: [rows, columns].
        tol: how near the columns' sums must come, relatively and on average.

    Returns:
        A new tensor of that shape.

    Examples:
        >>> grouped_gemm.sinkhorn_kernel(torch.zeros(2, 2))
        tensor([[0.2500, 0.2500],
                [0.2500, 0.2500]])
    """
    return sinkhorn(cost, tol)
