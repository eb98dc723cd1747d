"""Races functions against each other on a device that runs at its power limit."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist


class Method(NamedTuple):
    window: float  # seconds, for the warm-up and again for the measurement
    rounds: int


FULL = Method(0.1, 4)
QUICK = Method(0.03, 2)
BRIEF = CPU = Method(0.005, 2)
REPEATS = 8
T = TypeVar("T")


def race(
    contenders: Mapping[str, Callable[[], object]], method: Method, device: torch.device
) -> dict[str, float]:
    """Each contender's median seconds per call.

    A burst after a slow rival would run on a cool chip and read too high. So each warms up under
    its own load, and the order reverses every round.
    """
    calls = {
        name: math.ceil(method.window / _seconds(function, 0, 3, device))
        for name, function in contenders.items()
    }
    if dist.is_available() and dist.is_initialized():  # all ranks must make the same calls
        dist.broadcast_object_list(agreed := [calls])
        (calls,) = agreed
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(method.rounds):
        for name in order:
            samples[name].append(_seconds(contenders[name], calls[name], calls[name], device))
        order.reverse()
    return {name: statistics.median(times) for name, times in samples.items()}


def race_graphs(
    contenders: Mapping[str, Callable[[], object]], method: Method, device: torch.device
) -> dict[str, float]:
    """On a GPU, each from a CUDA graph."""
    if device.type == "cuda":
        return race({name: graphed([call]) for name, call in contenders.items()}, method, device)
    return race(contenders, method, device)


def graphed(calls: Sequence[Callable[[], T]]) -> Callable[[], list[T]]:
    """Replays each call from a CUDA graph of its own."""
    calls[0]()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # earlier graphs' pools cannot be freed while capturing
    graphs, outputs, pool = [], [], torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in calls:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)
            try:
                outputs.append(call())
            finally:
                graphs[-1].capture_end()

    def replay() -> list[T]:
        for graph in graphs:
            graph.replay()
        return outputs

    return replay


def repeated(call: Callable[[], object], on_gpu: bool = True) -> Callable[[], object]:
    """REPEATS calls in one CUDA graph, so that the host's time does not count."""

    def calls() -> None:
        for _ in range(REPEATS):
            call()

    return graphed([calls]) if on_gpu else calls


def _seconds(function: Callable[[], object], warm: int, timed: int, device: torch.device) -> float:
    def repeat(count: int) -> None:
        for _ in range(count):
            function()

    repeat(warm)
    if device.type != "cuda":
        began = time.perf_counter()
        repeat(timed)
        return (time.perf_counter() - began) / timed
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    repeat(timed)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / timed
