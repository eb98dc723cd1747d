"""Rows between ranks, by all-to-all, with autograd."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Route(NamedTuple):
    """How many rows go to each rank of a group, and how many come from it."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    @staticmethod
    def agree(group: dist.ProcessGroup, rows: Tensor, slots: Tensor) -> tuple["Route", int]:
        """From the rows and slots for each rank: the route, and the slots that come to this one.

        Waits for the device once.
        """
        sent = torch.stack([rows.long(), slots], 1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        sent_rows, _, received_rows, received_slots = torch.cat([sent, received], 1).T.tolist()
        return Route(group, sent_rows, received_rows), sum(received_slots)

    def back(self) -> "Route":
        return Route(self.group, self.received, self.sent)

    def carry(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(sum(self.received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), self.received, self.sent, group=self.group)
        return out


class Exchange(torch.autograd.Function):
    """Carries several tensors in one node, so that all ranks carry their gradients in one order."""

    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        carried = tuple(map(route.carry, tensors))
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(
            *(x for x, need in zip(carried, needs, strict=True) if not need)
        )
        return carried

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        back, needs = ctx.route.back(), ctx.needs_input_grad[1:]
        return None, *(
            back.carry(g) if need else None for g, need in zip(grads, needs, strict=True)
        )
