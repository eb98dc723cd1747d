"""The router's step in torch's ops, which autograd can follow. Its kernels do the same."""

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.steps import SCORES, Routed, Rule

_FAINT = -40  # below this logit, sigmoid and softplus are exp to every bit of fp64


def route(
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    given: Tensor | None,
    rule: Rule,
    sequences: int,
) -> Routed:
    score = SCORES[rule.score]
    scores = _scores(logits, score)
    ids = _choose(logits.detach(), scores.detach(), bias, rule) if given is None else given.long()
    ids = ids if padding is None else ids.masked_fill(padding.bool().unsqueeze(-1), -1)
    places, kept = _places(ids, logits)
    if rule.renormalize:
        weights = _renormalized(logits.gather(-1, places), kept, score)
    else:
        weights = scores.gather(-1, places)
    routed = Routed(torch.where(kept, weights * rule.scale, 0), scores, ids)
    return tally(routed, logits, score, sequences) if rule.tallies else routed


def tally(routed: Routed, logits: Tensor, score: str, sequences: int) -> Routed:
    """With the losses' sums. The scores may be any router's, if none is negative."""
    dtype = torch.promote_types(routed.scores.dtype, torch.float)
    ids, logits, scores = (_cut(x, sequences) for x in (routed.ids, logits, routed.scores))
    places, kept = _places(ids.long(), logits)
    counts = places.new_zeros(sequences, logits.shape[-1])
    counts = counts.scatter_add(1, places.flatten(1), kept.flatten(1).long())
    counted = kept.any(-1, keepdim=True)
    logits, scores = (torch.where(counted, x.to(dtype), 0) for x in (logits, scores))
    # Scores too faint to divide come from the logits.
    total = scores.sum(-1, keepdim=True)
    faint = (logits.amax(-1, keepdim=True) < _FAINT) & (total < 1e-12)
    shares = scores / torch.where(faint | (total == 0), 1, total)
    roots = logits / 2 if score == "sqrt_softplus" else logits
    shares = torch.where(faint, roots.softmax(-1), shares).sum(1)
    squares = (logits.logsumexp(-1, True).square() * counted).sum((1, 2))
    return Routed(
        routed.weights, routed.scores, routed.ids, shares, squares, counts, counted.sum((1, 2))
    )


def gradient(logits: Tensor, ids: Tensor, rule: Rule, *grads: Tensor | None) -> Tensor:
    """Of the logits, from those of the weights, scores, shares and squares. Any may be None."""
    of_weights, of_scores, of_shares, of_squares = grads
    score, (places, kept) = SCORES[rule.score], _places(ids, logits)
    of_logs = torch.zeros_like(logits)
    of_scores = of_logs if of_scores is None else of_scores
    if of_weights is not None:
        of_weights = torch.where(kept, of_weights * rule.scale, 0)
    if of_weights is not None and rule.renormalize:
        weights = _renormalized(logits.gather(-1, places), kept, score)
        of_logs = of_logs.scatter_add(-1, places, kept * _through_softmax(weights, of_weights))
    elif of_weights is not None:
        of_scores = of_scores.scatter_add(-1, places, of_weights)
    scores, counted = _scores(logits, score), kept.any(-1, keepdim=True)
    of_logs = of_logs + (
        _through_softmax(scores, of_scores) if score == "softmax" else scores * of_scores
    )
    if of_shares is not None:
        shares = _cut(_log_scores(logits, score).softmax(-1), of_shares.shape[0])
        each = _through_softmax(shares, of_shares.unsqueeze(1)).view_as(logits)
        of_logs = of_logs + torch.where(counted, each, 0)
    result = of_logs * _log_slopes(logits, score)
    if of_squares is not None:
        each = _cut(2 * logits.logsumexp(-1, True) * logits.softmax(-1), of_squares.shape[0])
        result = result + torch.where(
            counted, (each * of_squares[:, None, None]).view_as(logits), 0
        )
    return result.contiguous()


def _cut(x: Tensor, sequences: int) -> Tensor:
    """[..., n] as [S, tokens, n]."""
    return x.reshape(sequences, x.numel() // max(sequences * x.shape[-1], 1), x.shape[-1])


def _places(ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Indices for all slots, and which are kept. moe names an id that is out of range."""
    places = ids.clamp(0, logits.shape[-1] - 1)
    return places, places == ids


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
    usual = F.softplus(logits.clamp(min=_FAINT), threshold=-_FAINT).log()
    return torch.where(logits <= _FAINT, logits, usual) / 2


def _log_slopes(logits: Tensor, score: str) -> Tensor | int:
    if score != "sqrt_softplus":
        return 1 if score == "softmax" else torch.sigmoid(-logits)
    logits = logits.clamp(min=_FAINT)
    return logits.sigmoid() / F.softplus(logits, threshold=-_FAINT) / 2


def _renormalized(chosen: Tensor, kept: Tensor, score: str) -> Tensor:
    """From logarithms, since the scores of those logits may all underflow."""
    return torch.where(kept, _log_scores(chosen, score), torch.finfo(chosen.dtype).min).softmax(-1)


def _through_softmax(result: Tensor, grad: Tensor) -> Tensor:
    return result * (grad - (result * grad).sum(-1, keepdim=True))


def _choose(logits: Tensor, scores: Tensor, bias: Tensor | None, rule: Rule) -> Tensor:
    """Scores that underflow or saturate are equal, but their logits still tell them apart."""
    by_logit = _descending(logits)
    if bias is None and not rule.num_groups:
        return by_logit[..., : rule.top_k].contiguous()
    merits = scores if bias is None else scores + bias
    if rule.num_groups:
        groups = merits.unflatten(-1, (rule.num_groups, -1))
        best = groups.topk(min(rule.group_top_k, groups.shape[-1])).values.sum(-1)
        chosen = _descending(best)[..., : rule.top_groups]
        others = torch.ones_like(best, dtype=torch.bool).scatter(-1, chosen, False)
        merits = groups.masked_fill(others.unsqueeze(-1), -torch.inf).flatten(-2)
    return by_logit.gather(-1, _descending(merits.gather(-1, by_logit))[..., : rule.top_k])


def _descending(x: Tensor) -> Tensor:
    """Ties go to the lower index."""
    return x.argsort(dim=-1, descending=True, stable=True)
