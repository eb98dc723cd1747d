"""The back ends, and the choice among them. The only caller of C++."""

import functools
import os
import warnings

import torch

from grouped_gemm.dispatch import _extension, hopper, sizes, torch_loop
from grouped_gemm.dispatch.problem import Backend, Problem

__all__ = ["BACKENDS", "Problem", "choose", "forced", "run"]

# The fastest first. The last takes everything.
BACKENDS: dict[str, Backend] = {"hopper": hopper, "torch": torch_loop}


def forced(backend: str | None) -> str | None:
    """The back end that the argument or else the environment names, if either does."""
    source = "backend"
    if backend is None:
        source, backend = "GROUPED_GEMM_BACKEND", os.environ.get("GROUPED_GEMM_BACKEND") or None
    if backend is not None and not (isinstance(backend, str) and backend in BACKENDS):
        raise ValueError(f"{source} is {backend!r}; expected one of {', '.join(BACKENDS)}")
    return backend


def choose(problem: Problem, backend: str | None) -> str:
    if backend := forced(backend):
        if reason := BACKENDS[backend].refusal(problem):
            raise ValueError(f"backend {backend!r} cannot run this: {reason}")
        return backend
    if problem.a.is_cuda and not torch.version.hip:
        _extension.kernels()  # a missing build is an error, never a silent slow path
    reasons = []
    for name, candidate in BACKENDS.items():
        if not (reason := candidate.refusal(problem)):
            break
        reasons.append(f"Not {name!r}: {reason}.")
    if BACKENDS[name].READS_SIZES_ON_HOST and problem.sizes.is_cuda:
        _warn_of_synchronisation(name, " ".join(reasons))
    return name


def run(problem: Problem, backend: str | None) -> None:
    name = choose(problem, backend)
    chosen = BACKENDS[name]
    on_host = chosen.READS_SIZES_ON_HOST or not problem.sizes.is_cuda
    if on_host and problem.a.is_cuda and torch.cuda.is_current_stream_capturing():
        cause = f"backend {name!r} reads them" if chosen.READS_SIZES_ON_HOST else "they are"
        raise ValueError(
            f"A CUDA graph would replay stale batch_sizes, since {cause} on the host; "
            "expected sizes on the GPU, and a back end that reads them there"
        )

    values = problem.sizes.cpu() if on_host else problem.sizes
    if sizes.host_may_check(values):
        sizes.check(values, problem.a.shape[0])
    if problem.out.numel() == 0:
        return
    if not chosen.READS_SIZES_ON_HOST:
        values = sizes.on_device(values, problem.a.device)
    chosen.run(problem if values is problem.sizes else problem._replace(sizes=values))


@functools.cache
def _warn_of_synchronisation(name: str, reasons: str) -> None:
    warnings.warn(
        f"grouped_gemm is using the per-expert loop {name!r}, which waits for the GPU on each call "
        f"to read batch_sizes. {reasons}",
        stacklevel=2,
    )
