"""The suites for quantised weights, against the same call with 16-bit ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import linear, moe, quantize
from grouped_gemm.bench import layer
from grouped_gemm.bench.dense_suites import without_experts
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import graphed, race
from grouped_gemm.bench.workloads import Workload

DECODE_TOKENS = (1, 16, 128)
_TORCH_INT4 = "torch int4"
_COLD_BYTES = 2**27  # of packed copies that `linear` takes in turn, so that none stays in L2


def _contenders(
    inputs: layer.Inputs, settings: Settings
) -> Iterator[tuple[str, layer.Contender, layer.Inputs, layer.Inputs]]:
    """Each one's name, function and inputs, and the dequantised inputs of its reference."""
    yield BASELINE, moe, inputs, inputs
    for format in layer.GROUP_SIZES:
        given, plain = layer.quantized(inputs, format)
        for name, backend in settings.ours().items():
            yield f"{name} {format}", partial(moe, backend=backend), given, plain


def _forward(workload: Workload, settings: Settings) -> Iterator[Result]:
    calls = {}
    for name, function, given, plain in _contenders(
        layer.make_inputs(workload, settings), settings
    ):
        calls[name] = partial(function, *given)
        verify(name, [calls[name]()], [layer.reference(*layer.widened(plain))])
    flops = 6 * workload.rows * workload.hidden * workload.intermediate
    yield Result(workload.name, "forward", flops, race(calls, settings.method, settings.device))


def _torch_int4(n: int, k: int, settings: Settings) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """torch's own kernel on random weights in groups of 128, and what those stand for."""
    values = torch.randint(16, (n, k), dtype=torch.uint8, device=settings.device)
    weight = torch._convert_weight_to_int4pack(values[:, ::2] << 4 | values[:, 1::2], 8)
    scales_and_zeros = settings.randn(k // 128, n, 2, scale=0.2 * k**-0.5)
    scales, zeros = scales_and_zeros.float().repeat_interleave(128, 0).permute(2, 1, 0)
    plain = (values.float() - 8) * scales + zeros
    return lambda x: torch._weight_int4pack_mm(x, weight, 128, scales_and_zeros), plain


def _linear(workload: Workload, settings: Settings) -> Iterator[Result]:
    n, k, gpu = workload.intermediate, workload.hidden, settings.device.type == "cuda"
    copies = min(-(-_COLD_BYTES * 2 // (n * k)), 64) if gpu else 1
    probe = settings.randn(max(DECODE_TOKENS), k)
    products: dict[str, list[Callable[[Tensor], Tensor]]] = {}

    def enter(name: str, product: Callable[[Tensor], Tensor], plain: Tensor) -> None:
        for rows in DECODE_TOKENS:
            verify(name, [product(probe[:rows])], [probe[:rows].float() @ plain.float().T])
        products.setdefault(name, []).append(product)

    absent: dict[str, str] = {}
    for _ in range(copies):
        weight = settings.randn(n, k, scale=k**-0.5)
        enter(BASELINE, partial(linear, weight=weight), weight)
        packed = quantize(weight, "int4", layer.GROUP_SIZES["int4"])
        for name, backend in settings.ours().items():
            enter(
                f"{name} int4", partial(linear, weight=packed, backend=backend), packed.dequantize()
            )
        if settings.peers:
            absent |= admit({_TORCH_INT4: lambda: enter(_TORCH_INT4, *_torch_int4(n, k, settings))})

    def in_turn(x: Tensor, name: str) -> Callable[[], object]:
        def run() -> list[Tensor]:
            return [product(x) for product in products[name]]

        return graphed([run]) if gpu else run

    for rows in DECODE_TOKENS:
        calls = {name: in_turn(probe[:rows], name) for name in products}
        seconds = {
            name: t / copies for name, t in race(calls, settings.method, settings.device).items()
        }
        yield Result(
            workload.name, f"{rows} rows", n * k * settings.dtype.itemsize, seconds, absent
        )


_LINEARS = tuple(
    replace(without_experts(1, k, n), name=f"{k} to {n}")
    for k, n in ((4096, 4096), (4096, 14336), (14336, 4096))
)
FORWARD = Suite("quantized-forward", "16 bits", "TFLOP/s", 1, _forward)
LINEAR = Suite("quantized-linear", "16 bits", "TB/s", len(DECODE_TOKENS), _linear, _LINEARS)
