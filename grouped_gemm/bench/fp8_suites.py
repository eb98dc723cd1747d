"""The suites for precision="fp8", against our own 16-bit call. All run from a CUDA graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import gmm, keep_fp8_weights, moe, quantize
from grouped_gemm.bench import layer
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import race_graphs
from grouped_gemm.bench.workloads import Workload
from grouped_gemm.quant.formats import cast_lines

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

    def enter() -> None:
        run, rows = _torchs(a, b, sizes)
        _verify("torch", [run()[rows]], [expected])
        calls["torch"] = run

    absent = admit({"torch": enter} if settings.peers else {})
    return Result(
        workload.name,
        case,
        2 * workload.rows * n * k,
        race_graphs(calls, settings.method, settings.device),
        absent,
    )


def _torchs(a: Tensor, b: Tensor, sizes: Tensor) -> tuple[Callable[[], Tensor], Tensor]:
    """torch's scaled grouped product, and where each row lies in its result.

    The rows are padded and cast before the timing. It keeps the tensor cores' own sums.
    """
    more = -sizes % 16
    rows = torch.arange(len(a), device=a.device) + (more.cumsum(0) - more).repeat_interleave(sizes)
    a = a.new_zeros(len(a) + int(more.sum()), a.shape[1]).index_copy_(0, rows, a)
    (x, x_scales), (w, w_scales) = cast_lines(a), cast_lines(b)
    ends = (sizes + more).cumsum(0, dtype=torch.int32)
    product = partial(torch._scaled_grouped_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
    return partial(product, x, w.mT, x_scales[..., 0], w_scales[..., 0], ends), rows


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
