"""The routing suite: the gather and the combine, as a share of a large copy's bandwidth."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from grouped_gemm.autograd import combine, gather, sort_slots
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, verify
from grouped_gemm.bench.timing import race
from grouped_gemm.bench.workloads import Workload


def _against_copy(
    contenders: dict[str, Callable[[], object]], moved: int, settings: Settings
) -> dict[str, float]:
    """The baseline is the time in which a copy moves as many bytes, read and written."""
    source = settings.randn(2**28 if settings.device.type == "cuda" else 2**20)
    copy = partial(torch.empty_like(source).copy_, source)
    seconds = race({**contenders, BASELINE: copy}, settings.method, settings.device)
    seconds[BASELINE] *= moved / (2 * source.nbytes)
    return seconds


def _routing(workload: Workload, settings: Settings) -> Iterator[Result]:
    ids, weights = (t.to(settings.device) for t in workload.routing())
    slots, rows, _ = sort_slots(ids, workload.experts, None)
    x, y = (settings.randn(count, workload.hidden) for count in (workload.tokens, workload.rows))
    cases = {
        "gather": (
            lambda: gather(x, rows, None, workload.rows, True, None),
            x[slots // workload.top_k],
        ),
        "combine": (
            lambda: combine(y, rows, weights, True, None),
            (y[rows] * weights.unsqueeze(-1)).sum(1),
        ),
    }
    for name, (function, expected) in cases.items():
        verify(OURS, [function()], [expected])
        moved = x.nbytes + y.nbytes
        yield Result(workload.name, name, moved, _against_copy({OURS: function}, moved, settings))


ROUTING = Suite("routing", "a copy", "TB/s", 2, _routing)
