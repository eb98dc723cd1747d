"""The suites for precision="fp8", against our own 16-bit call. All run from a CUDA graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import gmm, keep_fp8_weights, moe, quantize
from grouped_gemm.bench import fp8_peers, layer
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import race_graphs
from grouped_gemm.bench.workloads import Workload

MICROBATCHES = 8
_SCALES = {"channels": None, "blocks": 128}
_verify = partial(verify, share=1 / 4)
Calls = dict[str, Callable[[], object]]


def _contenders(
    function: Callable[..., Tensor], weights: list[Tensor], settings: Settings
) -> Iterator[tuple[str, Callable[..., Tensor], list[Any]]]:
    """Each one's name, function and weights."""
    yield BASELINE, function, weights
    for scales, group_size in _SCALES.items():
        packed = [quantize(weight, "fp8", group_size) for weight in weights]
        for name, backend in settings.ours().items():
            yield f"{name} {scales}", partial(function, precision="fp8", backend=backend), packed


def _products(workload: Workload, settings: Settings) -> Iterator[Result]:
    hidden, inner = workload.hidden, workload.intermediate
    yield _product(workload, "up", 2 * inner, hidden, settings)
    yield _product(workload, "down", hidden, inner, settings)


def _product(workload: Workload, case: str, n: int, k: int, settings: Settings) -> Result:
    a, b = settings.randn(workload.rows, k), settings.randn(workload.experts, n, k, scale=k**-0.5)
    sizes = torch.tensor(workload.sizes(), device=settings.device)
    expected = gmm(a.float(), b.float(), sizes, trans_b=True, backend="torch")
    calls: Calls = {}
    for name, function, weights in _contenders(gmm, [b], settings):
        calls[name] = call = partial(function, a, *weights, sizes, trans_b=True)
        _verify(name, [call()], [expected])

    def enter(name: str) -> None:
        peer = fp8_peers.PEERS[name](a, b, sizes)
        _verify(name, [peer.run()[peer.rows]], [expected])
        calls[name] = peer.run

    absent = admit({name: partial(enter, name) for name in fp8_peers.PEERS if settings.peers})
    return Result(
        workload.name,
        case,
        2 * workload.rows * n * k,
        race_graphs(calls, settings.method, settings.device),
        absent,
    )


def _forward(workload: Workload, settings: Settings) -> Iterator[Result]:
    inputs = layer.make_inputs(workload, settings)
    expected = layer.reference(*layer.widened(inputs))
    calls: Calls = {}
    for name, function, weights in _contenders(moe, list(inputs[3:]), settings):
        calls[name] = call = partial(function, *inputs[:3], *weights)
        _verify(name, [call()], [expected])
    flops = 6 * workload.rows * workload.hidden * workload.intermediate
    yield Result(
        workload.name, "forward", flops, race_graphs(calls, settings.method, settings.device)
    )


def _microbatches(step: Step) -> None:
    with keep_fp8_weights():
        for _ in range(MICROBATCHES):
            step()


def _step(workload: Workload, settings: Settings) -> Iterator[Result]:
    inputs = layer.make_inputs(workload, settings)
    routed = partial(Step, inputs=inputs, grad=settings.randn(*inputs.x.shape))
    expected = routed(layer.reference).in_fp32()
    calls: Calls = {BASELINE: partial(_microbatches, routed(moe))}
    errors = {}
    for name, backend in settings.ours().items():
        step = routed(partial(moe, precision="fp8", backend=backend))
        errors[name] = max(map(_percent_off, step(), expected))
        if not errors[name] < 15:
            raise RuntimeError(f"{name} gave a wrong result, off by {errors[name]:.3g}%")
        calls[name] = partial(_microbatches, step)
    expected.clear()
    flops = MICROBATCHES * 18 * workload.rows * workload.hidden * workload.intermediate
    details = {
        "Largest error of a result in norm, in tenths of a percent": {
            name: 10 * error for name, error in errors.items()
        }
    }
    yield Result(
        workload.name,
        "step",
        flops,
        race_graphs(calls, settings.method, settings.device),
        details=details,
    )


def _percent_off(result: Tensor, expected: Tensor) -> float:
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return 100 * float(norm(result - expected) / norm(expected))


GEMM = Suite("fp8-gemm", "16 bits", "TFLOP/s", 2, _products)
FORWARD = Suite("fp8-forward", "16 bits", "TFLOP/s", 1, _forward)
STEP = Suite("fp8-step", "16 bits", "TFLOP/s", 1, _step)
