"""Chooses each token's experts, and measures how evenly."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import _checks as check

SCORES = ("softmax", "sigmoid")
_TINY = 1e-20  # keeps scores that all underflow from dividing zero by zero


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
    merits = scores.detach() if selection_bias is None else scores.detach() + selection_bias
    ids = merits.topk(top_k).indices
    weights = scores.gather(-1, ids)
    return Routing(ids, _normalized(weights) if renormalize else weights, logits, scores)


def auxiliary(routing: Routing) -> Aux:
    """The load-balancing loss of Switch Transformers, and the z-loss of ST-MoE."""
    experts = routing.scores.shape[-1]
    ids = routing.expert_ids.flatten().long()
    bins = torch.where(ids < 0, experts, ids)
    counts = bins.new_zeros(experts + 1).scatter_add(0, bins, torch.ones_like(bins))[:experts]
    scores = _normalized(routing.scores).reshape(-1, experts)
    tokens = max(scores.shape[0], 1)
    load = counts / max(ids.shape[0], 1)
    balance = experts * (load * scores.sum(0)).sum() / tokens
    return Aux(balance, routing.logits.logsumexp(-1).square().sum() / tokens, counts)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)
