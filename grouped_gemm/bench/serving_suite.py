"""The serving suite: moe's forward pass from one token to a long prompt, against the roofline."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import moe, nn, quantize
from grouped_gemm.bench import layer
from grouped_gemm.bench.model_suite import RANK
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, verify
from grouped_gemm.bench.timing import graphed, race
from grouped_gemm.bench.workloads import WORKLOADS, UsageError, Workload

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
    function: layer.Contender, inputs: Sequence[Tensor], tokens: int
) -> Callable[[], list[Tensor]]:
    batches = zip(*(x.split(tokens) for x in inputs[:3]), strict=True)
    calls = [partial(function, *batch, *inputs[3:]) for batch in batches]

    def run() -> list[Tensor]:
        return [call() for call in calls]

    if not inputs[0].is_cuda:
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
        inputs = [*_routed(workload, tokens, settings), *stacks]
        expected, calls = layer.reference(*inputs[:3], *plain), {}
        for name, backend in settings.ours().items():
            function = partial(moe, precision=settings.precision, backend=backend)
            calls[name] = _in_turn(function, inputs, tokens)
            verify(
                name, [torch.cat(calls[name]())], [expected], 1 / (4 if settings.precision else 16)
            )
        seconds, work = _race(calls, tokens, settings), _flops(workload, tokens)
        touched = statistics.mean(len(ids.unique()) for ids in inputs[1].split(tokens))
        moved = touched * sum(x.nbytes for x in stacks) / workload.experts
        seconds[BASELINE] = max(moved / rate, work / flops)
        yield Result(workload.name, f"T={tokens}", work, seconds)


@torch.no_grad()
def _adapted(workload: Workload, settings: Settings) -> Iterator[Result]:
    """With peft's LoRA on both weights, in fp32 as peft keeps it."""
    try:
        import peft
    except ImportError as error:
        raise UsageError(f"the serve-lora suite needs peft: {error}") from error
    shape = workload.hidden, workload.intermediate, workload.experts
    experts = nn.Experts(
        *shape, precision=settings.precision, device=settings.device, dtype=settings.dtype
    )
    if format := settings.format:
        nn.quantize_module(experts, format, layer.GROUP_SIZES[format])
    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=RANK, target_modules=[], target_parameters=names, init_lora_weights=False
    )
    holder: Any = torch.nn.ModuleDict({"experts": experts})
    peft.get_peft_model(holder, config)
    for tokens in (1, 16):
        inputs = _routed(workload, tokens, settings)
        calls = {
            OURS: _in_turn(holder.experts, inputs, tokens),
            BASELINE: _in_turn(experts, inputs, tokens),
        }
        with torch.enable_grad():  # then the factors go through the grouped products
            expected = holder.experts(*inputs).detach()
        verify(OURS, [torch.cat(calls[OURS]())], [expected], 1 / (4 if settings.precision else 16))
        yield Result(
            workload.name, f"T={tokens}", _flops(workload, tokens), _race(calls, tokens, settings)
        )


def _routed(workload: Workload, tokens: int, settings: Settings) -> list[Tensor]:
    """The tokens, the ids and the weights of all routings."""
    routed = replace(workload, tokens=_routings(tokens) * tokens)
    return [
        settings.randn(routed.tokens, routed.hidden),
        *(x.to(settings.device) for x in routed.routing()),
    ]


def _race(
    calls: Mapping[str, Callable[[], object]], tokens: int, settings: Settings
) -> dict[str, float]:
    seconds = race(calls, settings.method, settings.device)
    return {name: total / _routings(tokens) for name, total in seconds.items()}


def _flops(workload: Workload, tokens: int) -> int:
    return 6 * tokens * workload.top_k * workload.hidden * workload.intermediate


_NAMES = "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3-ep8", "gpt-oss-20b"
_WORKLOADS = tuple(WORKLOADS[name] for name in _NAMES)
SUITE = Suite("serve", "the roofline", "TFLOP/s", len(TOKENS), _run, _WORKLOADS, charts_cases=True)
LORA = Suite("serve-lora", "no adapter", "TFLOP/s", 2, _adapted, (WORKLOADS["qwen3-30b-a3b"],))
