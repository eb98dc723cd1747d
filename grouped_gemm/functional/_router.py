"""Chooses each token's experts, and measures how evenly."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.runtime import checks as check

SCORES = ("softmax", "sigmoid")
_FAINT = -40  # below this logit, a sigmoid is exp to every bit of fp64


class Routing(NamedTuple):
    """What a router returns."""

    expert_ids: Tensor  # [..., top_k]
    expert_weights: Tensor  # [..., top_k]
    logits: Tensor  # [..., E]
    scores: Tensor  # [..., E], not negative


class Aux(NamedTuple):
    """A layer's auxiliary losses, unscaled, and its load."""

    load_balancing_loss: Tensor  # 1 when the load is even
    z_loss: Tensor
    tokens_per_expert: Tensor  # [E], int64


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    selection_bias: Tensor | None,
) -> Routing:
    check.tensor("x", x, check.FLOATS)
    check.device("the router's weight", weight, x.device)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., H={weight.shape[1]}]")
    # Near ties between experts are decided by bits that 16-bit scores do not have.
    dtype = torch.promote_types(x.dtype, torch.float32)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.to(dtype), weight.to(dtype))
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    ids = _choose(logits.detach(), scores.detach(), selection_bias, top_k)
    if not renormalize:
        return Routing(ids, scores.gather(-1, ids), logits, scores)
    # From logarithms, since the chosen scores may all underflow.
    chosen = logits.gather(-1, ids)
    weights = (chosen if score == "softmax" else F.logsigmoid(chosen)).softmax(-1)
    return Routing(ids, weights, logits, scores)


def _choose(logits: Tensor, scores: Tensor, selection_bias: Tensor | None, top_k: int) -> Tensor:
    """Scores that underflow or saturate are equal, but their logits still tell them apart."""
    if selection_bias is None:
        return logits.topk(top_k).indices
    by_logit = logits.argsort(descending=True)
    merits = (scores + selection_bias).gather(-1, by_logit)
    return by_logit.gather(-1, merits.argsort(dim=-1, descending=True, stable=True)[..., :top_k])


def auxiliary(routing: Routing) -> Aux:
    """The load-balancing loss of Switch Transformers, and the z-loss of ST-MoE.

    Dropped slots count in neither, and nor does a token that has no other.
    """
    experts, dtype = (
        routing.scores.shape[-1],
        torch.promote_types(routing.scores.dtype, torch.float),
    )
    ids = routing.expert_ids.long()
    kept = (ids >= 0) & (ids < experts)
    bins = torch.where(kept, ids, experts).flatten()
    counts = bins.new_zeros(experts + 1).scatter_add(0, bins, torch.ones_like(bins))[:experts]
    load = counts.to(dtype) / counts.sum().clamp(min=1)

    routed = kept.any(-1).reshape(-1, 1)
    tokens = routed.sum().clamp(min=1)
    logits = torch.where(routed, routing.logits.reshape(-1, experts).to(dtype), 0)
    scores = torch.where(routed, routing.scores.reshape(-1, experts).to(dtype), 0)
    balance = experts * (load * _shares(scores, logits).sum(0)).sum() / tokens
    return Aux(balance, (logits.logsumexp(-1, True).square() * routed).sum() / tokens, counts)


def _shares(scores: Tensor, logits: Tensor) -> Tensor:
    """Each score over its token's sum. Sigmoids too faint to divide give the logits' softmax."""
    total = scores.sum(-1, keepdim=True)
    faint = (logits.amax(-1, keepdim=True) < _FAINT) & (total < 1e-12)
    shares = scores / torch.where(faint | (total == 0), 1, total)
    return torch.where(faint, logits.softmax(-1), shares)
