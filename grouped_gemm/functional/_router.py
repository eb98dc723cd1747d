"""Chooses each token's experts."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.runtime import checks as check

# Where the logits are far below zero, each score is exp(logit * this), up to a common factor.
SCORES = {"softmax": 1.0, "sigmoid": 1.0, "sqrt_softplus": 0.5}
FAINT = -40  # below this logit, sigmoid and softplus are exp to every bit of fp64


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


class Rule(NamedTuple):
    """nn.Router's options."""

    top_k: int
    score: str
    renormalize: bool
    scale: float
    num_groups: int | None
    top_groups: int | None
    group_top_k: int


def route(
    x: Tensor,
    weight: Tensor,
    rule: Rule,
    selection_bias: Tensor | None,
    padding_mask: Tensor | None,
    expert_ids: Tensor | None,
) -> Routing:
    _check(x, weight, rule, padding_mask, expert_ids)
    padding = None if padding_mask is None else padding_mask.unsqueeze(-1)
    if padding is not None:  # which may hold anything
        x = x.masked_fill(padding, 0)
    # Near ties between experts are decided by bits that 16-bit scores do not have.
    dtype = torch.promote_types(x.dtype, torch.float32)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.to(dtype), weight.to(dtype))
    scores = _scores(logits, rule.score)
    if expert_ids is None:
        ids, dropped = _choose(logits.detach(), scores.detach(), selection_bias, rule), padding
    else:
        ids, dropped = expert_ids.long(), (expert_ids == -1) | (expert_ids == weight.shape[0])
        dropped = dropped if padding is None else dropped | padding
    weights = _weights(logits, scores, ids, dropped, rule)
    ids = ids if padding is None else ids.masked_fill(padding, -1)
    return Routing(ids, weights if rule.scale == 1 else weights * rule.scale, logits, scores)


def _check(
    x: Tensor, weight: Tensor, rule: Rule, padding_mask: Tensor | None, expert_ids: Tensor | None
) -> None:
    check.tensor("x", x, check.FLOATS)
    check.device("the router's weight", weight, x.device)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., H={weight.shape[1]}]")
    tokens = [("tokens", size) for size in x.shape[:-1]]
    if padding_mask is not None:
        check.tensor("padding_mask", padding_mask, [torch.bool])
        check.device("padding_mask", padding_mask, x.device)
        check.shape("padding_mask", padding_mask, tokens)
    if expert_ids is not None:
        check.tensor("expert_ids", expert_ids, check.INTEGERS)
        check.device("expert_ids", expert_ids, x.device)
        check.shape("expert_ids", expert_ids, [*tokens, ("top_k", rule.top_k)])


def _scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if score == "sigmoid" else _log_scores(logits, score).exp()


def _log_scores(logits: Tensor, score: str) -> Tensor:
    """Up to a constant for each token. They and their gradients are finite for any logit."""
    if score == "softmax":
        return logits
    if score == "sigmoid":
        return F.logsigmoid(logits)
    usual = F.softplus(logits.clamp(min=FAINT), threshold=-FAINT).log()
    return torch.where(logits <= FAINT, logits, usual) / 2


def _choose(logits: Tensor, scores: Tensor, selection_bias: Tensor | None, rule: Rule) -> Tensor:
    """Scores that underflow or saturate are equal, but their logits still tell them apart."""
    by_logit = _descending(logits)
    if selection_bias is None and rule.num_groups is None:
        return by_logit[..., : rule.top_k].contiguous()
    merits = scores if selection_bias is None else scores + selection_bias
    if rule.num_groups is not None:
        groups = merits.unflatten(-1, (rule.num_groups, -1))
        best = groups.topk(min(rule.group_top_k, groups.shape[-1])).values.sum(-1)
        chosen = _descending(best)[..., : rule.top_groups]
        others = torch.ones_like(best, dtype=torch.bool).scatter(-1, chosen, False)
        merits = groups.masked_fill(others.unsqueeze(-1), -torch.inf).flatten(-2)
    return by_logit.gather(-1, _descending(merits.gather(-1, by_logit))[..., : rule.top_k])


def _descending(x: Tensor) -> Tensor:
    """Ties go to the lower index."""
    return x.argsort(dim=-1, descending=True, stable=True)


def _weights(
    logits: Tensor, scores: Tensor, ids: Tensor, dropped: Tensor | None, rule: Rule
) -> Tensor:
    if dropped is not None:  # moe names any other id that is out of range
        ids = ids.clamp(0, logits.shape[-1] - 1)
    if rule.renormalize:  # from logarithms, since the chosen scores may all underflow
        logs = _log_scores(logits.gather(-1, ids), rule.score)
        if dropped is not None:
            logs = logs.masked_fill(dropped, torch.finfo(logs.dtype).min)
        weights = logs.softmax(-1)
    else:
        weights = scores.gather(-1, ids)
    return weights if dropped is None else weights.masked_fill(dropped, 0)
