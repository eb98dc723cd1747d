"""What the two ways of moving rows between ranks have in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

OUT_OF_STEP = "the ranks are calling different layers; expected every rank to make the same calls"


class Slots(NamedTuple):
    """A rank's routing, which travels with its tokens."""

    ids: Tensor  # [T, k], among all ranks' experts
    weights: Tensor
    experts: int  # of each rank
    tag: Tensor  # which tells one layer's rows from another's
    room: int | None  # the most tokens that any rank has. Without it the host reads the counts


class Route(NamedTuple):
    """A token goes once to each rank that has any of its experts."""

    places: Tensor  # [T, ranks]: where each token lies on its way to each rank, or -1
    room: int = 0
    origins: Tensor | None = None  # [rows, 1]: where each row that has come lay in the inbox
    sent: list[int] | None = None  # to each rank in an all-to-all, unless all get `room`
    received: list[int] | None = None


class Arrival(NamedTuple):
    route: Route
    rows: list[Tensor]
    ids: Tensor  # among this rank's experts, or -1
    weights: Tensor
    slots: int | None  # that are not -1, if the host knows


class Wire(Protocol):
    """Nothing here has autograd. Every rank must make the same calls."""

    def send(self, rows: Sequence[Tensor], slots: Slots) -> Callable[[], Arrival]:
        """Starts the tokens on their way. The function that it gives may wait for the GPU."""

    def to_experts(self, x: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        """A row for each token, to a row for each that has come."""

    def to_tokens(self, y: Tensor, route: Route, scale: float = 1.0) -> Tensor:
        """The reverse. It sums a token's rows in fp32 or better, in the order of the ranks."""


def read_later(counts: Tensor) -> Callable[[], list[int]]:
    """Reading them waits for the work that is queued now, and not for any that follows."""
    if not counts.is_cuda:
        return counts.tolist
    copy, done = counts.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(counts.device))

    def read() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return read
