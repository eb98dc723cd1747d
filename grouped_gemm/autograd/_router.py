"""The op under nn.Router, from the logits on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.backends import torch_router
from grouped_gemm.plan import ROUTE, ROUTE_GRADIENT
from grouped_gemm.steps import Routed


def _fake(call: Call) -> Routed:
    logits, rule = call.tensors[0], call.options
    slots, empty = (*logits.shape[:-1], rule.top_k), logits.new_empty
    results = [empty(slots), empty(logits.shape), empty(slots, dtype=torch.int64)]
    for kind in (logits.dtype, torch.int64) if rule.tallies else ():
        results += [empty(call.rows, logits.shape[-1], dtype=kind), empty(call.rows, dtype=kind)]
    return Routed(*results)


def _save(ctx: Any, call: Call, results: Sequence[Any]) -> None:
    ctx.save_for_backward(call.tensors[0], Routed(*results).ids)


def _backward(ctx: Any, *grads: Any) -> Sequence[Tensor]:
    (logits, ids), of, rule = ctx.saved_tensors, Routed(*grads), ctx.options
    four = of.weights, of.scores, *((of.shares, of.squares) if rule.tallies else (None, None))
    if torch.is_grad_enabled():  # for a second derivative
        return [torch_router.gradient(logits, ids, rule, *four)]
    return _gradient((logits, ids, *four), rule)


_COUNT = len(Routed._fields)
route = Op("route", ROUTE, _COUNT, _fake, Derivative(_save, _backward, _COUNT))
_gradient = Op(
    "route_gradient",
    ROUTE_GRADIENT,
    1,
    lambda call: [call.tensors[0].new_empty(call.tensors[0].shape)],
)
