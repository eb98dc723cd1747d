"""Rows between ranks by torch.distributed's all-to-all, on any device and network."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from grouped_gemm.autograd import combine, gather, sort_slots
from grouped_gemm.distributed._wire import OUT_OF_STEP, Arrival, Route, Slots, read_later
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private


class AllToAll:
    def __init__(
        self, group: dist.ProcessGroup, ranks: int, rank: int, backend: str | None
    ) -> None:
        self.group, self.ranks, self.rank, self.backend = group, ranks, rank, backend

    def send(self, rows: Sequence[Tensor], slots: Slots) -> Callable[[], Arrival]:
        ids, experts = slots.ids.long(), slots.experts
        in_range = ((ids >= -1) & (ids <= experts * self.ranks)).all()
        private.assert_on_device(in_range, "expert_ids has an id out of range")
        every_rank = torch.arange(self.ranks, device=ids.device)
        hits = ((ids // experts).unsqueeze(-1) == every_rank).sum(1)

        def arrive(route: Route, ids: Tensor, count: int | None) -> Arrival:
            *came, weights = [self.to_experts(x, route) for x in (*rows, slots.weights)]
            ids = ids - self.rank * experts
            return Arrival(
                route, came, torch.where((ids >= 0) & (ids < experts), ids, -1), weights, count
            )

        if (room := slots.room) is not None:
            places = every_rank * room + torch.arange(len(ids), device=ids.device).unsqueeze(1)
            route = Route(torch.where(hits > 0, places, -1).int(), room)
            padded = torch.nn.functional.pad(ids, (0, 0, 0, room - len(ids)), value=-1)
            notes = torch.cat([padded, slots.tag.expand(room, 1)], 1).repeat(self.ranks, 1)
            notes = self._carry(notes, None, None)
            private.assert_on_device((notes[:, -1] == slots.tag).all(), OUT_OF_STEP)
            return lambda: arrive(route, notes[:, :-1], None)

        # Ranks take the experts' place in this sort.
        goals = torch.where(hits > 0, every_rank, -1)
        order, places, counts = sort_slots(goals, self.ranks, self.backend)
        own = torch.stack([counts.long(), hits.sum(0), slots.tag.expand(self.ranks)], 1)
        read = read_later(torch.cat([own, self._carry(own, None, None)], 1).flatten())

        def finish() -> Arrival:
            figures = read()
            sent, _, own_tags, received, own_slots, tags = (figures[i::6] for i in range(6))
            if tags != own_tags:
                raise RuntimeError(OUT_OF_STEP)
            came = self._carry(ids[order[: sum(sent)] // self.ranks], sent, received)
            route = Route(places.clamp(min=-1), sent=sent, received=received)
            return arrive(route, came, sum(own_slots))

        return finish

    def to_experts(self, x: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        count = self.ranks * route.room if route.sent is None else sum(route.sent)
        weights, is_full = _weights(x, route, scale), route.sent is not None
        sent = gather(x, route.places, weights, count, is_full, self.backend)
        return self._carry(sent, route.sent, route.received)

    def to_tokens(self, y: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        came = self._carry(y, route.received, route.sent)
        return combine(came, route.places, _weights(y, route, scale), True, self.backend)

    def _carry(self, rows: Tensor, sent: list[int] | None, received: list[int] | None) -> Tensor:
        if rows.dtype in check.FP8:  # which not every back end of torch's takes
            return self._carry(rows.view(torch.uint8), sent, received).view(rows.dtype)
        out = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self.group)
        return out


def _weights(like: Tensor, route: Route, scale: float) -> Tensor | None:
    if scale == 1:
        return None
    return torch.full_like(route.places, scale, dtype=check.weight_dtype(like.dtype))
