"""Races functions against each other on a device that runs at its power limit."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch


class Method(NamedTuple):
    window: float  # seconds, for the warm-up and again for the measurement
    rounds: int


FULL = Method(0.1, 4)
QUICK = Method(0.03, 2)
CPU = Method(0.005, 2)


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
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(method.rounds):
        for name in order:
            samples[name].append(_seconds(contenders[name], calls[name], calls[name], device))
        order.reverse()
    return {name: statistics.median(times) for name, times in samples.items()}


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
