"""Rows between ranks, by all-to-all, with autograd."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

OUT_OF_STEP = "the ranks are calling different layers; expected every rank to make the same calls"


class Route(NamedTuple):
    """How many rows go to each rank of a group, and how many come from it. None is equal shares."""

    group: dist.ProcessGroup
    sent: list[int] | None = None
    received: list[int] | None = None


def agree(group: dist.ProcessGroup, rows: Tensor, slots: Tensor, tag: Tensor) -> tuple[Route, int]:
    """From the rows and slots for each rank: the route, and the slots that come to this one.

    Waits for the device once.
    """
    sent = torch.stack([rows.long(), slots, tag.expand_as(slots)], 1)
    both = torch.cat([sent, carry(sent, *Route(group))], 1).T.tolist()
    sent_rows, _, own_tags, received_rows, received_slots, tags = both
    if tags != own_tags:
        raise RuntimeError(OUT_OF_STEP)
    return Route(group, sent_rows, received_rows), sum(received_slots)


def carry(
    rows: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None
) -> Tensor:
    out = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
    return out


class Send(torch.autograd.Function):
    """Carries tokens and weights in one node, so all ranks carry their gradients in one order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, route: Route) -> tuple[Tensor, Tensor]:
        ctx.route, ctx.needs = route, (x.requires_grad, weights.requires_grad)
        x, weights = carry(x, *route), carry(weights, *route)
        if not ctx.needs[0]:
            ctx.mark_non_differentiable(x)
        elif not ctx.needs[1]:
            ctx.mark_non_differentiable(weights)
        return x, weights

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.route
        return (
            carry(grad_x, group, received, sent) if ctx.needs[0] else None,
            carry(grad_weights, group, received, sent) if ctx.needs[1] else None,
            None,
        )


class Return(torch.autograd.Function):
    """Carries results back along the route."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return carry(y, route.group, route.received, route.sent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return carry(grad, *ctx.route), None
