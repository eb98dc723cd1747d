"""The suites without experts, against torch's own ops: dense, linear and fp8."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import Activation, blaslt, linear, nn
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import REPEATS, race, race_graphs, repeated
from grouped_gemm.bench.workloads import UsageError, Workload

LINEAR_ROWS = (1, 16, 128, 512, 2048, 16384)
LINEAR_ACTIVATIONS = ("gelu", "gelu_tanh", "swiglu")


def without_experts(tokens: int, hidden: int, intermediate: int) -> Workload:
    return Workload(f"{tokens} x {hidden}", hidden, intermediate, 1, 1, tokens)


MLPS = tuple(without_experts(t, h, 4 * h) for t, h in ((16384, 768), (8192, 2048), (4096, 5120)))
_LINEARS = tuple(replace(w, name=f"{w.hidden} to {w.intermediate}") for w in MLPS)
_CUBE = without_experts(8192, 8192, 8192)


def _eager(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, weight1, bias1), approximate="tanh"), weight2, bias2)


def _dense(workload: Workload, settings: Settings) -> Iterator[Result]:
    tokens, hidden, inner = workload.tokens, workload.hidden, workload.intermediate
    layer = nn.FusedDenseGeluDense(
        hidden, inner, hidden, device=settings.device, dtype=settings.dtype
    )
    inputs = [settings.randn(tokens, hidden), *layer.parameters()]
    eager = Step(_eager, inputs, settings.randn(tokens, hidden))
    expected = eager.in_fp32()
    steps = {BASELINE: eager}

    def enter(name: str, function: Callable[..., Tensor]) -> None:
        step = replace(eager, function=function)
        verify(name, step(), expected)
        steps[name] = step

    def enter_ours(name: str, backend: str | None) -> None:
        own = copy.copy(layer)  # with the same parameters
        own.backend = backend
        enter(name, lambda x, *_: own(x))

    for name, backend in settings.ours().items():
        enter_ours(name, backend)
    peers = {"torch.compile": lambda: enter("torch.compile", torch.compile(_eager, dynamic=False))}
    absent = admit(peers if settings.peers and settings.device.type == "cuda" else {})
    flops = 12 * tokens * hidden * inner
    yield Result(
        workload.name, "step", flops, race(steps, settings.method, settings.device), absent
    )
    seconds = race_graphs(steps, settings.method, settings.device)
    yield Result(workload.name, "step from a graph", flops, seconds, absent)


def _linear(workload: Workload, settings: Settings) -> Iterator[Result]:
    n, k = workload.intermediate // 2 * 2, workload.hidden
    weight, bias = settings.randn(n, k, scale=k**-0.5), settings.randn(n)
    for rows in LINEAR_ROWS:
        x = settings.randn(rows if settings.device.type == "cuda" else min(rows, 64), k)
        for name in LINEAR_ACTIVATIONS:
            seconds = _race_linear(x, weight, bias, Activation(name), settings)
            yield Result(workload.name, f"{rows} rows, {name}", 2 * x.numel() * n, seconds)


def _race_linear(
    x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, settings: Settings
) -> dict[str, float]:
    calls: dict[str, Callable[[], Tensor]] = {
        name: partial(linear, x, weight, bias, activation=activation, backend=backend)
        for name, backend in settings.ours().items()
    }
    calls[BASELINE] = lambda: activation(F.linear(x, weight, bias))
    expected = activation(F.linear(x.float(), weight.float(), bias.float()))
    for name, call in calls.items():
        verify(name, [call()], [expected])
    graphs = {name: repeated(call, x.is_cuda) for name, call in calls.items()}
    return {name: t / REPEATS for name, t in race(graphs, settings.method, settings.device).items()}


def _fp8(workload: Workload, settings: Settings) -> Iterator[Result]:
    if settings.device.type != "cuda":
        raise UsageError("the fp8 suite needs a GPU")
    m, k, n = workload.tokens, workload.hidden, workload.intermediate
    a, weight = (settings.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    scale = torch.full((), k**-0.25, device=settings.device)
    options = {"scale_a": scale, "scale_b": scale, "out_dtype": settings.dtype}
    calls = {
        name: partial(function, a, weight.T, **options)  # type: ignore[arg-type]
        for name, function in ((OURS, blaslt.matmul), (BASELINE, torch._scaled_mm))
    }
    for name, call in calls.items():
        verify(name, [call()], [a.float() @ weight.float().T * scale**2])
    yield Result(
        workload.name, "e4m3", 2 * m * k * n, race(calls, settings.method, settings.device)
    )


DENSE = Suite("dense", "eager", "TFLOP/s", 2, _dense, MLPS)
LINEAR = Suite(
    "linear", "torch", "TFLOP/s", len(LINEAR_ROWS) * len(LINEAR_ACTIVATIONS), _linear, _LINEARS
)
# Its one case starts on an idle GPU, whose speed then swings with a period of about a second.
FP8 = Suite("fp8", "torch._scaled_mm", "TFLOP/s", 1, _fp8, (_CUBE,), stretch=10)
