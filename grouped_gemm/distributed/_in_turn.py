"""Several ranks on one GPU, as threads that take turns from barrier to barrier.

They run the kernels of real ranks, with no wire and no wait. The benchmark times that.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from grouped_gemm.distributed._layer import Sharding
from grouped_gemm.distributed._memory import Memory, memories, register

T = TypeVar("T")


class _Member(NamedTuple):
    """What a Sharding asks of its mesh, and a Memory of its group."""

    ranks: int
    own: int
    device_type: str = "cuda"

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return self.own

    def get_local_rank(self) -> int:
        return self.own


class _Turns:
    def __init__(self, ranks: int) -> None:
        self.batons = [threading.Semaphore(rank == 0) for rank in range(ranks)]
        self.events: dict[int, torch.cuda.Event] = {}
        self.inboxes: dict[int, list[Tensor]] = {}  # by their size

    def take(self, rank: int) -> None:
        if not self.batons[rank].acquire(timeout=20):
            raise RuntimeError("a rank has failed, or made other calls than the rest")

    def pass_on(self, rank: int) -> None:
        self.batons[(rank + 1) % len(self.batons)].release()


class _Memory(Memory):
    def __init__(self, member: Any, device: torch.device, turns: _Turns) -> None:
        super().__init__(member, device)
        self.turns = turns
        self._read: Callable[[], list[int]] = list

    def barrier(self) -> None:
        stream = torch.cuda.current_stream()
        self.turns.events[self.rank] = stream.record_event()
        self.turns.pass_on(self.rank)
        self.turns.take(self.rank)
        for event in self.turns.events.values():
            stream.wait_event(event)

    def read_later(self, counts: Tensor) -> Callable[[], list[int]]:
        """A CUDA graph gets the counts of the call before it."""
        if not torch.cuda.is_current_stream_capturing():
            self._read = super().read_later(counts)().copy
        return self._read

    def _allocate(self, size: int) -> None:
        if size not in self.turns.inboxes:
            like = torch.empty(0, dtype=torch.uint8, device=self.device)
            self.turns.inboxes[size] = [like.new_empty(size) for _ in range(self.ranks)]
        every = self.turns.inboxes[size]
        self.inbox = every[self.rank]
        self.addresses = torch.tensor([x.data_ptr() for x in every], device=self.device)


class InTurn:
    """`shardings` has what each rank's experts would hold."""

    def __init__(self, ranks: int, max_tokens: int | None) -> None:
        self._turns, self.shardings = _Turns(ranks), []
        device, tag = torch.device("cuda", torch.cuda.current_device()), torch.tensor(0).cuda()
        for rank in range(ranks):
            member: Any = _Member(ranks, rank)
            index = register(_Memory(member, device, self._turns))
            weakref.finalize(self, memories.pop, index)
            self.shardings.append(Sharding(member, max_tokens, index))
            self.shardings[-1].tag = tag

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Each rank's result, on the current stream."""
        stream, trains = torch.cuda.current_stream(), torch.is_grad_enabled()

        errors: list[Exception] = []

        def as_rank(rank: int) -> T:
            self._turns.take(rank)
            try:
                with (
                    torch.cuda.stream(stream),
                    torch.set_grad_enabled(trains),
                    torch.autograd.set_multithreading_enabled(False),
                ):
                    return work(rank)
            except Exception as error:
                errors.append(error)
                raise errors[0] from errors[0].__cause__  # the others only follow from it
            finally:
                self._turns.pass_on(rank)

        self._turns.events.clear()
        with ThreadPoolExecutor(ranks := len(self.shardings)) as threads:
            return list(threads.map(as_rank, range(ranks)))
