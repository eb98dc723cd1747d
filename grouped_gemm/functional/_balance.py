"""Measures how evenly a routing loads the experts."""

import math
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.functional._router import FAINT, SCORES, Aux, Routing


def auxiliary(
    routing: Routing, score: str = "sigmoid", by_sequence: bool = False, group: Any = None
) -> Aux:
    """The load-balancing loss of Switch Transformers, and the z-loss of ST-MoE.

    Dropped slots count in neither, and nor does a token that has no other.
    """
    *leading, experts = routing.scores.shape
    if by_sequence and (group is not None or not leading):
        raise ValueError(
            "balance_by_sequence is True; expected x as [..., tokens, H], and no balance_group"
        )
    # Without by_sequence, all tokens are one sequence.
    cut = len(leading) - 1 if by_sequence else 0
    shape = math.prod(leading[:cut]), math.prod(leading[cut:])
    dtype = torch.promote_types(routing.scores.dtype, torch.float)
    ids = routing.expert_ids.long().reshape(*shape, routing.expert_ids.shape[-1])
    kept = (ids >= 0) & (ids < experts)
    bins = torch.where(kept, ids, experts).flatten(1)
    counts = bins.new_zeros(shape[0], experts + 1).scatter_add(1, bins, torch.ones_like(bins))
    counts = counts[:, :experts]
    load = summed(counts, group)
    load = load.to(dtype) / load.sum(1, keepdim=True).clamp(min=1)

    routed = kept.any(-1, keepdim=True)
    tokens = routed.sum((1, 2))
    logits = torch.where(routed, routing.logits.reshape(*shape, experts).to(dtype), 0)
    scores = torch.where(routed, routing.scores.reshape(*shape, experts).to(dtype), 0)
    shares = _shares(scores, logits, SCORES.get(score, 1.0)).sum(1)
    each = experts * (load * shares).sum(1) / tokens.clamp(min=1)
    z_loss = (logits.logsumexp(-1, True).square() * routed).sum() / tokens.sum().clamp(min=1)
    return Aux(each.sum() / (tokens > 0).sum().clamp(min=1), z_loss, counts.sum(0))


def summed(counts: Tensor, group: Any) -> Tensor:
    """Over a process group's ranks, if one is given."""
    if group is not None:
        counts = counts.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(counts, group=group)
    return counts


def _shares(scores: Tensor, logits: Tensor, power: float) -> Tensor:
    """Each score over its token's sum. Those too faint to divide come from the logits."""
    total = scores.sum(-1, keepdim=True)
    faint = (logits.amax(-1, keepdim=True) < FAINT) & (total < 1e-12)
    shares = scores / torch.where(faint | (total == 0), 1, total)
    return torch.where(faint, (logits if power == 1 else logits * power).softmax(-1), shares)
