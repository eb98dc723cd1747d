"""The host suite: what an eager call costs the CPU, when each call has a new number of tokens."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import gmm, moe, quantize
from grouped_gemm.backends import BACKENDS
from grouped_gemm.bench import layer
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit
from grouped_gemm.bench.workloads import Workload

_TOKENS = range(16, 48)  # too few calls to fill the GPU's queue, at which a launch would wait
_ROUNDS = 8  # for each of the method's
Calls = Sequence[Callable[[], object]]


def _run(workload: Workload, settings: Settings) -> Iterator[Result]:
    whole = layer.make_inputs(replace(workload, tokens=_TOKENS[-1], recorded=None), settings)
    up, down = whole.up, whole.down
    batches = [[t[:tokens].clone() for t in whole[:3]] for tokens in _TOKENS]
    expert = [weight.clone() for weight in (*up[0].chunk(2), down[0])]
    packed = quantize(up, "int4", 128), quantize(down, "int4", 128)
    flops = 2 * int(statistics.mean(_TOKENS)) * workload.top_k * down[0].numel()

    def result(case: str, work: int, ours: Callable[..., Calls], theirs: Calls) -> Result:
        calls = {name: ours(backend) for name, backend in settings.ours().items()}
        seconds = _race(calls | {BASELINE: theirs}, settings)
        details = {"Microseconds of the host": {name: 1e6 * t for name, t in seconds.items()}}
        return Result(workload.name, case, work * flops, seconds, details=details)

    rows = [x.repeat(workload.top_k, 1) for x, _, _ in batches]
    sizes = [ids.flatten().bincount(minlength=len(up)) for _, ids, _ in batches]

    def products(backend: str | None) -> Calls:
        on_host = backend is not None and BACKENDS[backend].reads_sizes_on_host
        each = zip(rows, [x.cpu() for x in sizes] if on_host else sizes, strict=True)
        return [partial(gmm, a, up, n, trans_b=True, backend=backend) for a, n in each]

    def layers(weights: Sequence[object], backend: str | None) -> Calls:
        return [partial(moe, *batch, *weights, backend=backend) for batch in batches]

    def steps(function: layer.Contender, fields: int, weights: Sequence[Tensor]) -> Calls:
        return [Step(function, [*batch[:fields], *weights], batch[0].clone()) for batch in batches]

    dense = [partial(_dense_mlp, x, *expert) for x, _, _ in batches]
    yield result("gmm", 2, products, _torchs_products(rows, up.mT, sizes))
    yield result("moe", 3, partial(layers, (up, down)), dense)
    if set(settings.ours().values()) <= {None, "hopper", "cutlass", "torch"}:
        yield result("int4 moe", 3, partial(layers, packed), dense)
    yield result(
        "moe, both passes",
        9,
        lambda backend: steps(partial(moe, backend=backend), 3, (up, down)),
        steps(_dense_mlp, 1, expert),
    )


def _dense_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _torchs_products(rows: list[Tensor], b: Tensor, sizes: list[Tensor]) -> Calls:
    """Its grouped op, with the offsets given; or, where it has none, one expert's product."""
    ends = [x.cumsum(0, dtype=torch.int32) for x in sizes]
    if admit({"torch": lambda: torch._grouped_mm(rows[0], b, offs=ends[0])}):
        return [partial(torch.mm, a, b[0]) for a in rows]
    return [partial(torch._grouped_mm, a, b, offs=x) for a, x in zip(rows, ends, strict=True)]


def _race(contenders: dict[str, Calls], settings: Settings) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    on_gpu = settings.device.type == "cuda"
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(settings.method.rounds * (_ROUNDS if on_gpu else 1)):
            for name, calls in contenders.items():
                samples[name] += map(_seconds, calls)
                if on_gpu:
                    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


SUITE = Suite("host", "torch", "TFLOP/s enqueued", 4, _run, (Workload("tiny", 256, 128, 8, 2, 47),))
