"""The raw functions of the older grouped_gemm packages: no autograd."""

import torch
from torch import Tensor

from grouped_gemm import functional

__all__ = ["gmm", "permute", "sinkhorn", "unpermute", "unpermute_bwd"]


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    c: Tensor | None = None,
) -> Tensor:
    """The older packages' raw grouped product, with no autograd.

    Args:
        a: as for `grouped_gemm.gmm`.
        b: likewise.
        batch_sizes: likewise.
        trans_a: likewise.
        trans_b: likewise.
        c: receives the result. Errors call it `out`.

    Returns:
        The result, which is `c` if that is given.

    Examples:
        >>> rows, out = torch.randn(10, 16), torch.empty(2, 16, 16)
        >>> grouped_gemm.backend.gmm(rows, rows, torch.tensor([7, 3]), trans_a=True, c=out) is out
        True
    """
    with torch.no_grad():
        return functional.gmm(a, b, batch_sizes, trans_a, trans_b, out=c)


def permute(
    input: Tensor,
    indices: Tensor,
    num_out_tokens: int,
    workspace: list[Tensor],
    max_expanded_token_num: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Needs no workspace, and hands back the one that it was given."""
    with torch.no_grad():
        return *functional.permute(input, indices, num_out_tokens), workspace


def unpermute(
    input: Tensor, row_id_map: Tensor, prob: Tensor | None, max_tokens: int, num_topK: int
) -> Tensor:
    """An empty 1-D `prob` stands for None."""
    with torch.no_grad():
        return functional.unpermute(input, row_id_map, _given(prob), num_topK, max_tokens)


def unpermute_bwd(
    input_bwd: Tensor, input_fwd: Tensor, row_id_map: Tensor, prob: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of unpermute's `input` and `prob`, from that of its result."""
    with torch.no_grad():
        return functional.unpermute_gradients(input_bwd, input_fwd, row_id_map, _given(prob))


def sinkhorn(cost: Tensor, tol: float = 1e-4) -> Tensor:
    return functional.sinkhorn(cost, tol)


def _given(prob: Tensor | None) -> Tensor | None:
    return None if isinstance(prob, Tensor) and prob.shape == (0,) else prob
