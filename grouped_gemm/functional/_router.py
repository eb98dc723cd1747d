"""Chooses each token's experts."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import autograd
from grouped_gemm.backends import torch_router
from grouped_gemm.plan import ProductInputs, ProductOptions
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private
from grouped_gemm.steps import Routed, Rule


class Routing(NamedTuple):
    """What a router returns.

    Attributes:
        expert_ids: [..., top_k].
        expert_weights: [..., top_k].
        logits: [..., E].
        scores: [..., E], not negative.

    Examples:
        >>> ids, weights, logits, scores = grouped_gemm.nn.Router(16, 4, 2)(torch.randn(10, 16))
    """

    expert_ids: Tensor
    expert_weights: Tensor
    logits: Tensor
    scores: Tensor


def route(
    x: Tensor,
    weight: Tensor,
    rule: Rule,
    selection_bias: Tensor | None,
    padding_mask: Tensor | None,
    expert_ids: Tensor | None,
    sequences: int,
) -> tuple[Tensor, Routed]:
    """The logits, and what follows from them."""
    _check(x, weight, rule, padding_mask, expert_ids)
    if selection_bias is not None:
        check.device("selection_bias", selection_bias, x.device)
        check.shape("selection_bias", selection_bias, [("E", weight.shape[0])])
    padding = None if padding_mask is None else padding_mask.to(torch.int8)
    if padding_mask is not None:  # which may hold anything
        x = x.masked_fill(padding_mask.unsqueeze(-1), 0)
    # Near ties between experts are decided by bits that 16-bit logits do not have.
    dtype = torch.promote_types(x.dtype, torch.float32)
    # Our ops have no forward mode, and know no tensor subclass such as DTensor.
    if private.in_forward_mode() or not _is_plain(x, weight):
        with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.to(dtype), weight.to(dtype))
        given = selection_bias, padding, expert_ids
        return logits, torch_router.route(logits, *given, rule, sequences)
    if x.dtype != weight.dtype:
        x, weight = x.to(dtype), weight.to(dtype)
    options = ProductOptions(trans_b=True, dtype=dtype, steady=True)
    logits = autograd.product(ProductInputs(x, weight, bias=None, sizes=None), options)[0]
    tensors = logits, selection_bias, padding, expert_ids
    return logits, Routed(*autograd.route(tensors, rule, rows=sequences))


def _is_plain(*tensors: Tensor) -> bool:
    return not any(hasattr(x, "__tensor_flatten__") for x in tensors)


def _check(
    x: Tensor, weight: Tensor, rule: Rule, padding_mask: Tensor | None, expert_ids: Tensor | None
) -> None:
    check.tensor("x", x, check.FLOATS)
    check.device("the router's weight", weight, x.device)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., H={weight.shape[1]}]")
    if (slots := math.prod(x.shape[:-1]) * rule.top_k) > check.MAX_DIMENSION:
        raise ValueError(
            f"x has {slots} slots at top_k = {rule.top_k}; expected at most {check.MAX_DIMENSION}"
        )
    tokens = [("tokens", size) for size in x.shape[:-1]]
    if padding_mask is not None:
        check.tensor("padding_mask", padding_mask, [torch.bool])
        check.device("padding_mask", padding_mask, x.device)
        check.shape("padding_mask", padding_mask, tokens)
    if expert_ids is not None:
        check.tensor("expert_ids", expert_ids, check.INTEGERS)
        check.device("expert_ids", expert_ids, x.device)
        check.shape("expert_ids", expert_ids, [*tokens, ("top_k", rule.top_k)])
