"""Prints what a bug report needs: python -m grouped_gemm.info."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

import grouped_gemm
from grouped_gemm.backends import BACKENDS, default_kernels
from grouped_gemm.runtime import Build, Machine, machine
from grouped_gemm.runtime.checks import FLOATS
from grouped_gemm.steps import Weights

_OLDER_PACKAGES = ("grouped-gemm", "nv-grouped-gemm")
_VARIABLES = ("GROUPED_GEMM_BACKEND", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING")


def report() -> Iterator[str]:
    yield f"grouped_gemm {grouped_gemm.__version__} in {Path(grouped_gemm.__file__).parent}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"torch {torch.__version__} (CUDA {torch.version.cuda}, ROCm {torch.version.hip})"
    yield from _build(machine(torch.device("cpu")))
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        yield "GPUs: none that torch can use"
    for device in gpus or [torch.device("cpu")]:
        yield ""
        yield from _device(machine(device))
    for name in _OLDER_PACKAGES:
        for older in metadata.distributions(name=name):
            yield (
                f"\nWARNING: {name} {older.version} is installed too, and its files overwrite "
                f"ours. Run `pip uninstall {name} moe-grouped-gemm`, then install this again."
            )


def _build(host: Machine) -> Iterator[str]:
    if isinstance(build := host.build, Build):
        built = ", ".join(build.architectures) or "any GPU"
        yield f"kernels: {build.platform} {_dotted(build.toolkit)} for {built}"
        if build.platform == "cuda":
            yield (
                f"driver: for CUDA {_dotted(build.driver)}" if any(build.driver) else "driver: none"
            )
    else:
        yield "kernels: none"
    if fault := host.build_fault():
        yield f"WARNING: {fault}"


def _device(found: Machine) -> Iterator[str]:
    if found.is_gpu:
        gpu = torch.cuda.get_device_properties(found.device)
        kind = found.amd_name or f"sm_{found.sm}"
        yield f"{found.device}: {gpu.name}, {kind}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        yield f"{found.device}:"
    for name, backend in BACKENDS.items():
        reason = backend.unavailability(found)
        yield f"  {name:<11}{f'does not run: {reason}' if reason else 'runs'}"
    if fault := found.install_fault():
        yield f"  WARNING: {fault}"
        return
    for dtype in FLOATS:
        names = [kernel.backend for kernel in default_kernels(found, dtype, Weights.PLAIN)]
        yield f"  order for {dtype}: {', '.join(names)}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if __name__ == "__main__":
    print(*report(), sep="\n")
