"""The layer suite: moe with SwiGLU, forward and backward, against the six bare dense products."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import mlp, moe
from grouped_gemm.backends import BACKENDS
from grouped_gemm.bench import gemm_suite, layer
from grouped_gemm.bench.suite import BASELINE, MIB, Result, Settings, Suite, admit, peak_mib, verify
from grouped_gemm.bench.timing import graphed, race
from grouped_gemm.bench.workloads import Workload

SORTED, COMPOSED, TRANSFORMERS = "mlp, sorted rows", "composed", "transformers"


@dataclass(frozen=True)
class Step:
    """A forward and backward pass."""

    function: layer.Contender
    inputs: Sequence[Tensor]
    grad: Tensor

    def leaves(self) -> list[Tensor]:
        return [x.requires_grad_() for x in self.inputs if x.is_floating_point()]

    def __call__(self) -> list[Tensor]:
        leaves = self.leaves()
        out = self.function(*self.inputs)
        return [out.detach(), *torch.autograd.grad(out, leaves, self.grad)]

    def in_fp32(self) -> list[Tensor]:
        """Rounded afterwards, to save memory."""
        wide = Step(self.function, layer.widened(self.inputs), self.grad.float())
        return [x.to(self.grad.dtype) for x in wide()]

    def kept_mib(self) -> float:
        """For backward, beyond the inputs."""
        self.leaves()
        before = torch.cuda.memory_allocated()
        out = self.function(*self.inputs)
        return (torch.cuda.memory_allocated() - before - out.nbytes) / MIB


def run(workload: Workload, settings: Settings) -> Iterator[Result]:
    inputs = layer.make_inputs(workload, settings)
    routed = partial(Step, inputs=inputs, grad=settings.randn(*inputs.x.shape))
    expected = routed(layer.reference).in_fp32()
    steps: dict[str, Step] = {}

    def enter(name: str, function: layer.Contender) -> None:
        step = routed(function)
        verify(name, step(), expected)
        steps[name] = step

    for name, backend in settings.ours().items():
        enter(name, partial(moe, backend=backend))
    absent = {}
    if settings.peers:
        steps[SORTED] = _sorted_step(workload, inputs, settings)
        enter(COMPOSED, layer.composed)
        absent = admit(
            {TRANSFORMERS: lambda: enter(TRANSFORMERS, layer.transformers_experts(inputs.up))}
        )
    expected.clear()

    details = _details(steps, workload, settings) if settings.device.type == "cuda" else {}
    products = list(gemm_suite.cases(workload, settings))

    def dense() -> None:
        for product in products:
            product.dense()

    def bare(backend: str) -> None:
        for product in products:
            product.ours(backend)

    contenders: dict[str, Callable[[], object]] = {}
    for name, backend in settings.ours().items():
        contenders[name] = step = steps.pop(name)
        waits = backend is not None and BACKENDS[backend].reads_sizes_on_host
        if settings.device.type == "cuda" and not waits:
            contenders[f"{name} graph"] = graphed([step])
        if backend is not None:
            contenders[f"{backend} products"] = partial(bare, backend)
    seconds = race({**contenders, **steps, BASELINE: dense}, settings.method, settings.device)
    seconds[BASELINE] *= products[0].real_share
    flops = sum(product.flops for product in products)
    yield Result(workload.name, "layer", flops, seconds, absent, details)


def _sorted_step(workload: Workload, inputs: layer.Inputs, settings: Settings) -> Step:
    def function(x: Tensor, weights: Tensor, *rest: Tensor, backend: str | None = None) -> Tensor:
        return mlp(x, *rest, row_weights=weights[:, 0], backend=backend)

    sizes = torch.tensor(workload.sizes(), device=settings.device)
    x, grad = (settings.randn(workload.rows, workload.hidden) for _ in range(2))
    weights = inputs.weights.detach().view(-1, 1).clone()
    step = Step(function, [x, weights, inputs.up, inputs.down, sizes], grad)
    verify(SORTED, step(), replace(step, function=partial(function, backend="torch")).in_fp32())
    return step


def _details(
    steps: dict[str, Step], workload: Workload, settings: Settings
) -> dict[str, dict[str, float]]:
    pre = workload.rows * 2 * workload.intermediate * settings.dtype.itemsize / MIB
    return {
        "MiB kept for backward": {"pre-act": pre} | {n: s.kept_mib() for n, s in steps.items()},
        "MiB at the peak": {name: peak_mib(step) for name, step in steps.items()},
    }


def add_kernel_times(result: Result, workload: Workload, settings: Settings) -> None:
    """Call it after all races: once used, the profiler slows every later launch."""
    inputs = layer.make_inputs(workload, settings)
    function = partial(moe, backend=next(iter(settings.ours().values())))
    step = Step(function, inputs, settings.randn(*inputs.x.shape))
    result.details["Microseconds in each kernel"] = kernel_times(step)


def kernel_times(step: Callable[[], object], repeats: int = 10) -> dict[str, float]:
    """Each launch of a step, in order."""
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    times: dict[str, float] = {}
    each = max(len(events) // repeats, 1)
    for index, event in enumerate(events):
        name = f"{index % each + 1}. {_short_name(event.name)}"
        times[name] = times.get(name, 0) + event.time_range.elapsed_us() / repeats
    return times


def _short_name(name: str) -> str:
    if "hopper_grouped_gemm" in name:
        kinds = {"Activate": "up, activated", "Differentiate": "down input grad, differentiated"}
        plain = "weight grad" if "Product)2" in name else "product"
        kind = next((label for key, label in kinds.items() if key in name), plain)
        return f"hopper {kind}" + ("" if "Operand)0" in name else ", gathering")
    bare = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return bare.rpartition("::")[2].removeprefix("void ").strip()


SUITE = Suite("layer", "dense", "TFLOP/s", 1, run)
