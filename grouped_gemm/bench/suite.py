"""What all suites share: their settings, their results, and the checking of contenders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.bench.timing import Method
from grouped_gemm.bench.workloads import WORKLOADS, Workload

OURS, BASELINE, AUTO = "grouped_gemm", "baseline", "auto"
MIB = 2**20


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    method: Method
    peers: bool
    backends: tuple[str, ...] = (AUTO,)
    format: str | None = None  # of the experts' weights
    precision: str | None = None

    def ours(self) -> dict[str, str | None]:
        """Our contenders' names, each with its `backend` argument."""
        return {
            OURS if name == AUTO else f"{OURS} {name}": None if name == AUTO else name
            for name in self.backends
        }

    def randn(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=scale)


@dataclass(frozen=True)
class Result:
    workload: str
    case: str
    work: int  # FLOPs or bytes
    seconds: dict[str, float]
    absent: dict[str, str] = field(default_factory=dict)  # why a peer has no time
    # Other figures, by title and then by contender or kernel.
    details: dict[str, dict[str, float]] = field(default_factory=dict)

    def ratio(self, contender: str) -> float:
        return self.seconds[BASELINE] / self.seconds[contender]


class Suite(NamedTuple):
    name: str
    baseline: str  # what a ratio of 1 stands for
    unit: str  # of the baseline's rate
    cases: int  # for each workload
    run: Callable[[Workload, Settings], Iterator[Result]]
    workloads: tuple[Workload, ...] = tuple(WORKLOADS.values())  # unless others are asked for
    stretch: int = 1  # how many times as long as usual its timing windows are
    charts_cases: bool = False  # in place of the workloads


def admit(peers: Mapping[str, Callable[[], object]]) -> dict[str, str]:
    """Runs each peer's check, and returns why those that fail stay out."""
    absent = {}
    for name, check in peers.items():
        try:
            check()
        except (RuntimeError, AttributeError, ImportError) as error:  # a peer is not everywhere
            absent[name] = str(error).partition("\n")[0].partition(". ")[0]
    return absent


def peak_mib(step: Callable[[], object]) -> float:
    """GPU memory at the step's peak, beyond what was held before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def verify(
    name: str, results: Sequence[Tensor], expected: Sequence[Tensor], share: float = 1 / 16
) -> None:
    """Allows that share of each row's largest value, which by default is a few roundings."""
    for result, right in zip(results, expected, strict=True):
        scale = right.abs().amax(-1)
        error = (result - right).abs_().amax(-1)
        if not (error <= torch.maximum(scale, scale.mean()) * share).all():
            raise RuntimeError(f"{name} gave a wrong result, off by up to {error.max().item():.3g}")
