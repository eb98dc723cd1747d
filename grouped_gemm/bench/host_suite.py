"""The host suite: what one eager gmm call without gradients costs the CPU."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from grouped_gemm.bench import gemm_suite
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit
from grouped_gemm.bench.workloads import Workload

_CALLS = 32  # too few to fill the GPU's queue, at which a launch would wait


def _run(workload: Workload, settings: Settings) -> Iterator[Result]:
    case = next(gemm_suite.cases(workload, settings))
    calls: dict[str, Callable[[], object]] = {
        name: partial(case.ours, backend) for name, backend in settings.ours().items()
    }
    peers = {"torch._grouped_mm": case.grouped_mm} if settings.peers else {}
    absent = admit(peers)
    calls |= {name: call for name, call in peers.items() if name not in absent}
    calls[BASELINE] = case.dense

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(settings.method.rounds):
        for name, call in calls.items():
            samples[name] += [_seconds(call) for _ in range(_CALLS)]
            if settings.device.type == "cuda":
                torch.cuda.synchronize()
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    details = {"Microseconds of the host": {name: 1e6 * t for name, t in seconds.items()}}
    yield Result(workload.name, "call", case.flops, seconds, absent, details)


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


SUITE = Suite("host", "dense", "TFLOP/s enqueued", 1, _run)
