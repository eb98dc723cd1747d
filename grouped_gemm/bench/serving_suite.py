"""The serving suite: moe's forward pass from one token to a long prompt, against the roofline."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import moe, quantize
from grouped_gemm.bench import layer
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, verify
from grouped_gemm.bench.timing import graphed, race
from grouped_gemm.bench.workloads import WORKLOADS, Workload

TOKENS = (1, 8, 64, 256, 1024, 4096)
_CPU_TOKENS = (1, 8, 64)


def _routings(tokens: int) -> int:
    """They take turns in one graph, so that weights come from memory and not from L2."""
    return 16 if tokens < 64 else 2


@functools.cache
def _roofs(settings: Settings) -> tuple[float, float]:
    """The bytes that a large copy reads and writes in a second, and a dense product's FLOPs."""
    on_gpu = settings.device.type == "cuda"
    source, size = settings.randn(2**28 if on_gpu else 2**20), 8192 if on_gpu else 256
    a, b = settings.randn(2, size, size)
    product: Callable[[], object] = partial(torch.mm, a, b.T)
    if settings.precision and on_gpu:
        one, (a, b) = (
            a.new_ones((), dtype=torch.float32),
            (x.to(torch.float8_e4m3fn) for x in (a, b)),
        )
        product = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=settings.dtype)
    calls: Any = {"copy": partial(torch.empty_like(source).copy_, source), "product": product}
    seconds = race(calls, settings.method, settings.device)
    return 2 * source.nbytes / seconds["copy"], 2 * size**3 / seconds["product"]


def _in_turn(
    function: layer.Contender, inputs: layer.Inputs, tokens: int
) -> Callable[[], list[Tensor]]:
    batches = zip(*(x.split(tokens) for x in inputs[:3]), strict=True)
    calls = [partial(function, *batch, *inputs[3:]) for batch in batches]

    def run() -> list[Tensor]:
        return [call() for call in calls]

    if not inputs.x.is_cuda:
        return run
    replay = graphed([run])
    return lambda: replay()[0]


@torch.no_grad()
def _run(workload: Workload, settings: Settings) -> Iterator[Result]:
    plain = stacks = layer.make_inputs(replace(workload, tokens=1), settings)[3:]
    if format := settings.format:
        group_size = 128 if format == "fp8" else layer.GROUP_SIZES[format]
        packed: Any = [quantize(x, format, group_size) for x in stacks]
        stacks, plain = packed, tuple(x.dequantize() for x in packed)
    rate, flops = _roofs(settings)
    for tokens in TOKENS if settings.device.type == "cuda" else _CPU_TOKENS:
        count = _routings(tokens)
        routed = replace(workload, tokens=count * tokens)
        ids, weights = (x.to(settings.device) for x in routed.routing())
        inputs = layer.Inputs(settings.randn(routed.tokens, workload.hidden), ids, weights, *stacks)
        expected, calls = layer.reference(*inputs[:3], *plain), {}
        for name, backend in settings.ours().items():
            function = partial(moe, precision=settings.precision, backend=backend)
            calls[name] = _in_turn(function, inputs, tokens)
            verify(
                name, [torch.cat(calls[name]())], [expected], 1 / (4 if settings.precision else 16)
            )
        seconds = {x: t / count for x, t in race(calls, settings.method, settings.device).items()}
        touched = sum(len(each.unique()) for each in ids.split(tokens)) / count
        moved = touched * sum(x.nbytes for x in stacks) / workload.experts
        work = 6 * tokens * workload.top_k * workload.hidden * workload.intermediate
        seconds[BASELINE] = max(moved / rate, work / flops)
        yield Result(workload.name, f"T={tokens}", work, seconds)


_NAMES = "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3-ep8", "gpt-oss-20b"
SUITE = Suite(
    "serve", "the roofline", "TFLOP/s", len(TOKENS), _run, tuple(map(WORKLOADS.__getitem__, _NAMES))
)
