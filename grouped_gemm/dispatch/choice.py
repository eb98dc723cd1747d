"""Chooses the back end for a problem."""

import functools
import os
import warnings

import torch

from grouped_gemm.dispatch import blaslt, cutlass, grouped_mm, hopper, machine, torch_loop
from grouped_gemm.dispatch.problem import Backend, Problem

# The fastest first. The last takes everything.
BACKENDS: dict[str, Backend] = {
    "hopper": hopper,
    "grouped_mm": grouped_mm,
    "cutlass": cutlass,
    "blaslt": blaslt,
    "torch": torch_loop,
}


def forced(backend: str | None) -> str | None:
    """The back end that the argument or else the environment names, if either does."""
    source = "backend"
    if backend is None:
        source, backend = "GROUPED_GEMM_BACKEND", os.environ.get("GROUPED_GEMM_BACKEND") or None
    if backend is not None and not (isinstance(backend, str) and backend in BACKENDS):
        raise ValueError(f"{source} is {backend!r}; expected one of {', '.join(BACKENDS)}")
    return backend


def choose(problem: Problem, backend: str | None) -> str:
    device, dtype = problem.a.device, problem.a.dtype
    if backend := forced(backend):
        if reason := unfitness(backend, device, dtype) or BACKENDS[backend].refusal(problem):
            raise ValueError(f"backend {backend!r} cannot run this: {reason}")
        return backend
    for name in defaults(device, dtype):
        if not BACKENDS[name].refusal(problem):
            break
    if BACKENDS[name].READS_SIZES_ON_HOST and problem.sizes.is_cuda:
        warn_of_loop(name, device, dtype)
    return name


def warn_of_loop(name: str, device: torch.device, dtype: torch.dtype) -> None:
    _warn_once(
        f"grouped_gemm is using the per-expert loop {name!r}, which waits for the GPU on each "
        "call to read batch_sizes. 'cutlass' would read them there, but "
        f"{unfitness('cutlass', device, dtype)}."
    )


@functools.cache
def defaults(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The back ends to try unasked, in order. A faulty install is never a silent slow path."""
    if fault := machine.install_fault(device):
        raise RuntimeError(
            f"grouped_gemm cannot use {device}, since {fault}. backend='torch' works."
        )
    if device.type != "cuda" or torch.version.hip:  # blaslt has never run on an AMD GPU
        return ("torch",)
    gpu = machine.sm(device)
    if gpu == 90 and (reason := hopper.unavailability(device)):
        _warn_once(f"grouped_gemm is not using its fastest kernel, since {reason}.")
    names = [name for name in BACKENDS if name != "grouped_mm" or gpu >= 100]
    return tuple(name for name in names if not unfitness(name, device, dtype))


@functools.cache
def unfitness(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    backend = BACKENDS[name]
    if reason := backend.unavailability(device):
        return reason
    if dtype not in backend.DTYPES:
        return f"it takes {' and '.join(map(str, backend.DTYPES))}, and the inputs are {dtype}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
