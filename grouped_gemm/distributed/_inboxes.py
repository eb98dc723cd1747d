"""Rows between the ranks of an NVLink domain, which write them into each other's inboxes.

Rows move by a barrier, a push, a barrier and a read. The first says that all ranks have read what
was in their inboxes. Notes need no such barrier, since rows have moved after the last ones.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grouped_gemm import plan
from grouped_gemm.autograd import define, gather, is_watched, sort_slots
from grouped_gemm.distributed._memory import Memory, memories
from grouped_gemm.distributed._wire import OUT_OF_STEP, Arrival, Route, Slots


class Inboxes:
    def __init__(self, index: int) -> None:
        self.index = index  # among the memories

    def send(self, rows: Sequence[Tensor], slots: Slots) -> Callable[[], Arrival]:
        if slots.room is None:
            return self._send_counted(rows, slots)
        trade = _trade_op if is_watched() else _trade
        places, ids, weights, origins = trade(*slots, _widest(rows, slots), self.index)
        route = Route(places, slots.room, origins)
        arrival = Arrival(route, [self.to_experts(x, route) for x in rows], ids, weights, None)
        return lambda: arrival

    def to_experts(self, x: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        carry: Callable[..., Tensor] = _carry_op if is_watched() else _carry
        return carry(x, route.places, route.origins, route.room, scale, self.index)

    def to_tokens(self, y: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        carry: Callable[..., Tensor] = _carry_op if is_watched() else _carry
        return carry(y, route.origins, route.places, route.room, scale, self.index)

    def _send_counted(self, rows: Sequence[Tensor], slots: Slots) -> Callable[[], Arrival]:
        """The rows travel while the host reads the counts. If they had no room, all goes again."""
        memory = memories[self.index]
        room = memory.room
        notes = _notes(memory, slots._replace(room=room), _widest(rows, slots), gives_heads=True)
        places, ids, weights, origins, heads = notes
        order, ranked, count = sort_slots(origins.clamp(max=0), 1, None)
        own_slots = (ids >= 0).sum(dtype=torch.int32)
        read = memory.read_later(torch.cat([heads.flatten(), count, own_slots[None]]))
        _push(memory, rows[0], places, room)
        # A gather takes only floats, and copies their bits.
        ids, weights = (
            gather(x.view(torch.float32), ranked, None, len(x), True, None).view(x.dtype)
            for x in (ids, weights)
        )

        def finish() -> Arrival:
            *heads, count, own_slots = read()
            if len(set(heads[::2])) > 1:
                raise RuntimeError(OUT_OF_STEP)
            if (most := max(heads[1::2])) > room:
                memory.room = 1 << (most - 1).bit_length()
                return self._send_counted(rows, slots)()
            route = Route(places, room, origins := order[:count, None])
            came = [_take(memory, rows[0], origins, room, 1.0)]
            came += [self.to_experts(x, route) for x in rows[1:]]
            return Arrival(route, came, ids[:count], weights[:count], own_slots)

        return finish


def _widest(rows: Sequence[Tensor], slots: Slots) -> int:
    """The bytes of a row of all that will travel, so that the inboxes grow once."""
    widths = [x.shape[1] * max(x.element_size(), 2) for x in (*rows, slots.weights)]
    return max(widths)


def _notes(memory: Memory, slots: Slots, row_bytes: int, gives_heads: bool) -> list[Tensor]:
    """Sends this rank's and reads the others'. csrc/routing/exchange.hpp says what they give."""
    ids, weights, experts, tag, room = slots
    assert room is not None
    count, note_bytes = memory.ranks * room, ids.shape[1] * (4 + weights.element_size())
    memory.reserve(8 * memory.ranks + count * note_bytes, count * row_bytes)
    tensors = ids, weights, tag, memory.addresses
    options = plan.NoteOptions(memory.rank, room, experts, gives_heads)
    places = plan.run(plan.SEND_NOTES, tensors, options)
    memory.barrier()
    return places + plan.run(plan.READ_NOTES, tensors, options, rows=count)


def _push(memory: Memory, x: Tensor, places: Tensor, room: int) -> None:
    memory.reserve(0, memory.ranks * room * x.shape[1] * x.element_size())
    memory.barrier()
    options = plan.PushOptions(memory.rank, room, memory.note_bytes)
    plan.run(plan.PUSH, (x, places, memory.addresses), options)
    memory.barrier()


def _take(memory: Memory, like: Tensor, places: Tensor, room: int, scale: float) -> Tensor:
    inbox = memory.rows(memory.ranks * room, like)
    return plan.run(plan.TAKE, (places, inbox), plan.TakeOptions(scale))[0]


def _trade(
    ids: Tensor,
    weights: Tensor,
    experts: int,
    tag: Tensor,
    room: int | None,
    row_bytes: int,
    index: int,
) -> tuple[Tensor, ...]:
    slots = Slots(ids, weights, experts, tag, room)
    return tuple(_notes(memories[index], slots, row_bytes, gives_heads=False)[:4])


def _fake_trade(
    ids: Tensor, weights: Tensor, experts: int, tag: Tensor, room: int, row_bytes: int, index: int
) -> tuple[Tensor, ...]:
    ranks, top_k = memories[index].ranks, ids.shape[1]
    shapes = (ids.shape[0], ranks), (ranks * room, top_k), (ranks * room, 1)
    places, own_ids, origins = (ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return places, own_ids, weights.new_empty(own_ids.shape), origins


def _carry(x: Tensor, sent: Tensor, taken: Tensor, room: int, scale: float, index: int) -> Tensor:
    """`sent` has the places of x's rows, and `taken` those of the result's."""
    _push(memories[index], x, sent, room)
    return _take(memories[index], x, taken, room, scale)


_trade_op = define(
    "trade_notes(Tensor ids, Tensor weights, int experts, Tensor tag, SymInt room, "
    "SymInt row_bytes, int index) -> (Tensor, Tensor, Tensor, Tensor)",
    _trade,
    _fake_trade,
)
_carry_op = define(
    "carry_rows(Tensor x, Tensor sent, Tensor taken, SymInt room, float scale, int index) "
    "-> Tensor",
    _carry,
    lambda x, sent, taken, *_: x.new_empty(taken.shape[0], x.shape[1]),
)
