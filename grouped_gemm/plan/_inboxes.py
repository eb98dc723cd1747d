"""The steps by which sharded experts use their inboxes. See csrc/routing/exchange.hpp."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from grouped_gemm.plan._spec import FIXED, Schedule
from grouped_gemm.plan._steps import Steps
from grouped_gemm.steps import ROWS, TOKENS, Value


class NoteOptions(NamedTuple):
    rank: int
    room: int
    experts: int
    gives_heads: bool


class PushOptions(NamedTuple):
    rank: int
    room: int
    offset: int


class TakeOptions(NamedTuple):
    scale: float


def _send(steps: Steps, values: Sequence[Value], options: NoteOptions) -> list[Value]:
    """Gives the tokens' places."""
    (ids, weights), (tag, inboxes) = map(steps.builder.contiguous, values[:2]), values[2:]
    places = steps.builder.empty([TOKENS, inboxes.shape[0]], torch.int32)
    _launch(
        steps,
        "send_notes",
        options,
        ids=ids,
        weights=weights,
        places=places,
        tag=tag,
        inboxes=inboxes,
    )
    return [places]


def _read(steps: Steps, values: Sequence[Value], options: NoteOptions) -> list[Value | None]:
    """Gives each place's ids, its weights and itself, and the heads. Its rows are the places."""
    builder, (_, like, tag, inboxes) = steps.builder, values
    ids, weights = (builder.empty([ROWS, like.shape[1]], x) for x in (torch.int32, like.dtype))
    places = builder.empty([ROWS, 1], torch.int32)
    heads = builder.empty([inboxes.shape[0], 2], torch.int32) if options.gives_heads else None
    _launch(
        steps,
        "read_notes",
        options,
        ids=ids,
        weights=weights,
        places=places,
        tag=tag,
        inboxes=inboxes,
        heads=heads,
    )
    return [ids, weights, places, heads]


def _launch(steps: Steps, name: str, options: NoteOptions, **values: Value | None) -> None:
    rank, room, experts, _ = options
    steps.builder.launch(name, **values, rank=rank, room=room, experts=experts)


def _push(steps: Steps, values: Sequence[Value], options: PushOptions) -> list[Value]:
    x, places, inboxes = values
    contiguous = steps.builder.contiguous
    a, places = x if x.strides else contiguous(x), contiguous(places)
    steps.builder.launch("push_rows", a=a, places=places, inboxes=inboxes, **options._asdict())
    return []


def _take(steps: Steps, values: Sequence[Value], options: TakeOptions) -> list[Value]:
    """Sums each row's places in the inbox, in order."""
    places, inbox = steps.builder.contiguous(values[0]), values[1]
    out = steps.builder.empty([TOKENS, inbox.shape[1]], inbox.dtype)
    steps.builder.launch("combine", tokens=out, sorted=inbox, rows=places, scale=options.scale)
    return [out]


_NOTES, _COUNTS = ("ids", "weights", "tag", "inboxes"), (TOKENS, TOKENS, FIXED, FIXED)
SEND_NOTES = Schedule("send_notes", _NOTES, NoteOptions, lambda *_: _COUNTS, _send)
READ_NOTES = Schedule("read_notes", _NOTES, NoteOptions, lambda *_: _COUNTS, _read)
PUSH = Schedule("push", ("x", "places", "inboxes"), PushOptions, lambda *_: _COUNTS[:3], _push)
TAKE = Schedule("take", ("places", "inbox"), TakeOptions, lambda *_: (TOKENS, ROWS), _take)
