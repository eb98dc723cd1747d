"""The symmetric memory in which a group's ranks write to each other, and whether they can."""

import itertools
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grouped_gemm import runtime
from grouped_gemm.distributed._wire import read_later
from grouped_gemm.runtime import private

_ALIGNMENT = 256


class Memory:
    """Each rank's inbox: notes, and then rows. All layers on the group share it."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.ranks, self.rank = group.size(), group.rank()
        self.room = 16  # the tokens of each rank, for calls that do not say
        self.note_bytes = self.row_bytes = 0
        self.inbox = self.addresses = torch.empty(0)  # this rank's, and where each rank's lies
        self._handle: Any = None
        self._in_graphs: dict[int, object] = {}  # what a CUDA graph uses outlives its successor

    def reserve(self, note_bytes: int, row_bytes: int) -> None:
        """To grow is a collective."""
        is_capturing = torch.cuda.is_current_stream_capturing()
        if note_bytes > self.note_bytes or row_bytes > self.row_bytes:
            if is_capturing:
                raise RuntimeError(
                    "sharded experts must enlarge their inboxes, which a CUDA graph cannot "
                    "capture; expected one call with this max_tokens before the capture"
                )
            self.note_bytes = max(self.note_bytes, note_bytes + -note_bytes % _ALIGNMENT)
            self.row_bytes = max(self.row_bytes, row_bytes + -row_bytes % _ALIGNMENT)
            self._allocate(self.note_bytes + self.row_bytes)
        if is_capturing:
            self._in_graphs[id(self.inbox)] = self.inbox, self.addresses, self._handle

    def rows(self, count: int, like: Tensor) -> Tensor:
        end = self.note_bytes + count * like.shape[1] * like.element_size()
        return self.inbox[self.note_bytes : end].view(like.dtype).view(count, like.shape[1])

    def barrier(self) -> None:
        """On the current stream. At the group's time limit it stops the GPU's work."""
        self._handle.barrier(0, self._milliseconds)

    def read_later(self, counts: Tensor) -> Callable[[], list[int]]:
        return read_later(counts)

    def _allocate(self, size: int) -> None:
        torch.cuda.synchronize(self.device)  # the inbox before this one may be in use
        with torch.inference_mode(False):
            self.inbox, self._handle = private.symmetric_bytes(size, self.device, self.group)
            starts = self._handle.buffer_ptrs
            offset = self.inbox.data_ptr() - starts[self.rank]
            self.addresses = torch.tensor([x + offset for x in starts], device=self.device)
        self._milliseconds = round(1000 * private.time_limit(self.group, self.device))


memories: dict[int, Memory] = {}  # ops name one by its index
_indices = itertools.count()


def register(memory: Memory) -> int:
    memories[index := next(_indices)] = memory
    return index


def find_memory(group: dist.ProcessGroup, device: torch.device) -> int | None:
    """The index of the group's, if all its ranks reach each other's. A collective."""
    asked = os.environ.get("GROUPED_GEMM_EXCHANGE") or None
    if asked not in (None, "all_to_all"):
        raise ValueError(f"GROUPED_GEMM_EXCHANGE is {asked!r}; expected 'all_to_all' or nothing")
    if device.type != "cuda":
        return None
    places = _of_all_ranks((socket.gethostname(), _name(device.index)), group)
    if not all(_of_all_ranks(not asked and _reaches(device, places, group.rank()), group)):
        return None
    if not any(memory.group is group for memory in memories.values()):
        return register(Memory(group, device))
    return next(index for index, memory in memories.items() if memory.group is group)


def _reaches(device: torch.device, places: list[tuple[str, str]], rank: int) -> bool:
    machine = runtime.machine(device)
    if machine.nvidia_fault(75) or not private.has_symmetric_memory(device):
        return False
    visible = {(places[rank][0], _name(i)): i for i in range(torch.cuda.device_count())}
    may_share = os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
    others = [visible.get(place) for other, place in enumerate(places) if other != rank]
    return None not in others and all(
        may_share
        if other == device.index
        else runtime.kernels().shares_atomics(device.index, other)
        for other in others
    )


def _name(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _of_all_ranks(own: object, group: dist.ProcessGroup) -> list:
    found: list[object] = [None] * group.size()
    dist.all_gather_object(found, own, group)
    return found
