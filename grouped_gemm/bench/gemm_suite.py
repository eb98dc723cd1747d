"""The GEMM suite: a layer's up and down products, each forward and for both gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import gmm
from grouped_gemm.backends import BACKENDS
from grouped_gemm.bench import quack_peer
from grouped_gemm.bench.suite import BASELINE, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import race
from grouped_gemm.bench.workloads import Workload

PASSES = ("forward", "input grad", "weight grad")


@dataclass(frozen=True)
class Case:
    """a @ b[g] on each group's rows if b is a stack, and a.T @ b if it is a matrix."""

    name: str
    a: Tensor
    b: Tensor
    sizes: Tensor
    host_sizes: Tensor  # for the loops, which would otherwise wait for the GPU
    # The operands of the dense product, on equal groups: both are stacks.
    dense_a: Tensor
    dense_b: Tensor

    @property
    def trans_a(self) -> bool:
        return self.b.dim() == 2

    @property
    def flops(self) -> int:
        return 2 * self.a.numel() * self.b.shape[-1]

    @property
    def real_share(self) -> float:
        """Of dense's rows, which are rounded up if they do not divide evenly."""
        return self.a.numel() / self.dense_a.numel()

    def ours(self, backend: str | None = None) -> Tensor:
        on_host = backend is not None and BACKENDS[backend].reads_sizes_on_host
        sizes = self.host_sizes if on_host else self.sizes
        return gmm(self.a, self.b, sizes, trans_a=self.trans_a, backend=backend)

    def dense(self) -> Tensor:
        return torch.bmm(self.dense_a, self.dense_b)

    def grouped_mm(self) -> Tensor:
        ends = self.sizes.cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(self.a.mT if self.trans_a else self.a, self.b, offs=ends)

    def loop(self, mm: Callable[..., object] = torch.mm) -> Tensor:
        sizes = self.host_sizes.tolist()
        if self.trans_a:
            out = self.a.new_empty(len(sizes), self.a.shape[1], self.b.shape[1])
            triples = zip(self.a.mT.split(sizes, 1), self.b.split(sizes), out, strict=True)
        else:
            out = self.a.new_empty(self.a.shape[0], self.b.shape[2])
            triples = zip(self.a.split(sizes), self.b, out.split(sizes), strict=True)
        for left, right, result in triples:
            mm(left, right, out=result)
        return out


def cases(workload: Workload, settings: Settings) -> Iterator[Case]:
    rows, hidden, intermediate = workload.rows, workload.hidden, workload.intermediate
    host_sizes = torch.tensor(workload.sizes())
    sizes = host_sizes.to(settings.device), host_sizes
    groups = min(workload.experts, rows)
    each = -(-rows // groups)
    randn = settings.randn
    for name, k, n in (("up", hidden, 2 * intermediate), ("down", intermediate, hidden)):
        x, grad, w = randn(groups, each, k), randn(groups, each, n), randn(workload.experts, n, k)
        x_rows, grad_rows = x.flatten(0, 1)[:rows], grad.flatten(0, 1)[:rows]
        yield Case(f"{name} {PASSES[0]}", x_rows, w.mT, *sizes, x, w[:groups].mT)
        yield Case(f"{name} {PASSES[1]}", grad_rows, w, *sizes, grad, w[:groups])
        yield Case(f"{name} {PASSES[2]}", grad_rows, x_rows, *sizes, grad.mT, x)


def run(workload: Workload, settings: Settings) -> Iterator[Result]:
    for case in cases(workload, settings):
        contenders, absent = _checked_contenders(case, settings)
        seconds = race(contenders, settings.method, settings.device)
        seconds[BASELINE] *= case.real_share
        yield Result(workload.name, case.name, case.flops, seconds, absent)


def _checked_contenders(
    case: Case, settings: Settings
) -> tuple[dict[str, Callable[[], Tensor]], dict[str, str]]:
    """The contenders whose results are right, and what kept each other one out."""
    verify("dense", [case.dense()[-1]], [case.dense_a[-1].float() @ case.dense_b[-1].float()])
    expected = case.loop(lambda a, b, out: out.copy_(a.float() @ b.float()))
    contenders: dict[str, Callable[[], Tensor]] = {}

    def enter(name: str, function: Callable[[], Tensor]) -> None:
        verify(name, [function()], [expected])
        contenders[name] = function

    for name, backend in settings.ours().items():
        enter(name, partial(case.ours, backend))
    contenders[BASELINE] = case.dense
    peers = {"torch._grouped_mm": case.grouped_mm, "torch.mm loop": case.loop}
    checks: dict[str, Callable[[], None]] = {
        name: partial(enter, name, peer) for name, peer in peers.items()
    }
    if quack_peer.runs_on(settings.device):
        checks["quack"] = lambda: enter("quack", quack_peer.tuned(case.a, case.b, case.sizes))
    return contenders, admit(checks if settings.peers else {})


SUITE = Suite("gemm", "dense", "TFLOP/s", 2 * len(PASSES), run)
