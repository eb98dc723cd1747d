"""The router's step and its gradient: by csrc/routing/router.cu, or by torch's ops."""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm.backends import torch_router
from grouped_gemm.backends.passes import Passes
from grouped_gemm.steps import ROWS, TOKENS, Routed, Rule, Value

_MOST_GROUPS = 64  # the kernel marks the chosen ones in one word


def route(passes: Passes, rule: Rule, logits: Value, *options: Value | None) -> Routed:
    """The rows count the sequences."""
    bias, padding, given = options
    builder, dtype, experts = passes.builder, logits.dtype, logits.shape[1]
    slots, empty = (TOKENS, rule.top_k), builder.empty
    results = [empty(slots, dtype), empty(logits.shape, dtype), empty(slots, torch.int64)]
    for kind in (dtype, torch.int64) if rule.tallies else ():
        results += [empty((ROWS, experts), kind), empty((ROWS,), kind)]
    routed = Routed(*results)
    if not _by_kernel(passes, dtype, rule.num_groups):
        builder.run(_route, logits, bias, padding, given, rule, ROWS, *results)
        return routed
    inputs = _contiguous(passes, logits=logits, padding=padding, given=given)
    inputs["bias"] = bias and builder.contiguous(bias, dtype)
    builder.launch("route", **inputs, **routed._asdict(), **_of_rule(rule))
    return routed


def gradient(passes: Passes, rule: Rule, logits: Value, ids: Value, *grads: Value | None) -> Value:
    builder = passes.builder
    out = builder.empty(logits.shape, logits.dtype)
    if not _by_kernel(passes, logits.dtype):
        return builder.produce(out, torch_router.gradient, logits, ids, rule, *grads)
    named = dict(zip(("weights", "scores", "shares", "squares"), grads, strict=True))
    inputs = _contiguous(passes, logits=logits, ids=ids, **named)
    builder.launch("route_gradient", **inputs, **_of_rule(rule), out=out)
    return out


def _of_rule(rule: Rule) -> dict[str, Value | float | None]:
    """The kernels tally if they are given room for it."""
    return rule._asdict() | {"tallies": None}


def _by_kernel(passes: Passes, dtype: torch.dtype, groups: int = 0) -> bool:
    fits = dtype == torch.float32 and groups <= _MOST_GROUPS
    reason = None if fits else f"they take fp32 logits, in up to {_MOST_GROUPS} groups"
    return not passes.builder.refused("the router's kernels", passes.refusal or reason)


def _contiguous(passes: Passes, **values: Value | None) -> dict[str, Value | float | None]:
    return {name: x and passes.builder.contiguous(x) for name, x in values.items()}


def _route(*arguments: Any) -> None:
    """torch_router.route's six, and then room for its results."""
    for out, result in zip(arguments[6:], torch_router.route(*arguments[:6]), strict=False):
        Tensor.copy_(out, result)
