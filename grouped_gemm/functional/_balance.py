"""Measures how evenly a routing loads the experts."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.backends import torch_router
from grouped_gemm.functional._router import Routing
from grouped_gemm.steps import Routed


class Aux(NamedTuple):
    """A layer's auxiliary losses, unscaled, and its load.

    Attributes:
        load_balancing_loss: E times the sum, over the experts, of each one's share of the choices
            times its mean share of the scores. It is 1 at an even load.
        z_loss: the mean square of the logits' logsumexp.
        tokens_per_expert: [E], int64.

    Examples:
        >>> layer = grouped_gemm.nn.MoE(16, 32, num_experts=4, top_k=2)
        >>> y, aux = layer(torch.randn(10, 16), return_aux=True)
        >>> loss = y.square().mean() + 0.01 * aux.load_balancing_loss + 0.001 * aux.z_loss
    """

    load_balancing_loss: Tensor
    z_loss: Tensor
    tokens_per_expert: Tensor


class Balance:
    """One call's losses. A Router that is given it leaves its result there, with their sums."""

    def __init__(self, x: Tensor, by_sequence: bool, group: Any) -> None:
        if by_sequence and (group is not None or x.dim() < 2):
            raise ValueError(
                "balance_by_sequence is True; expected x as [..., tokens, H], and no balance_group"
            )
        # Without by_sequence, all tokens are one sequence.
        self.sequences = math.prod(x.shape[:-2]) if by_sequence else 1
        self.by_sequence, self.group = by_sequence, group
        self.routed: Routed | None = None
        self.logits: Tensor | None = None

    def losses(self, routing: Routing, score: str) -> Aux:
        """The load-balancing loss of Switch Transformers, and the z-loss of ST-MoE.

        Dropped slots count in neither, and nor does a token that has no other.
        """
        sums, ids, logits, scores = self.routed, routing.expert_ids, routing.logits, routing.scores
        # Another router's, or one that a hook has changed.
        if sums is None or not (
            ids is sums.ids and logits is self.logits and scores is sums.scores
        ):
            sums = torch_router.tally(Routed(None, scores, ids), logits, score, self.sequences)
        dtype, load = sums.shares.dtype, summed(sums.counts, self.group)
        tokens = sums.tokens.to(dtype).clamp(min=1)
        whole, squares, counts = (
            load.sum(1, dtype=dtype).clamp(min=1) * tokens,
            sums.squares,
            sums.counts,
        )
        if self.by_sequence:
            whole = whole * (sums.tokens > 0).sum().clamp(min=1)
            squares, counts, tokens = squares.sum(), counts.sum(0), sums.tokens.sum().clamp(min=1)
        factors = load / (whole.unsqueeze(1) / load.shape[1])
        return Aux((factors * sums.shares).sum(), (squares / tokens).view(()), counts.view(-1))


def summed(counts: Tensor, group: Any) -> Tensor:
    """Over a process group's ranks, if one is given."""
    if group is not None:
        counts = counts.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(counts, group=group)
    return counts
