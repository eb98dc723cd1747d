"""Prints what a bug report needs: python -m grouped_gemm.info."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

import grouped_gemm
from grouped_gemm.dispatch import _extension, choice, machine, torch_loop

_OLDER_PACKAGES = ("grouped-gemm", "nv-grouped-gemm")
_VARIABLES = ("GROUPED_GEMM_BACKEND", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING")


def report() -> Iterator[str]:
    yield f"grouped_gemm {grouped_gemm.__version__} in {Path(grouped_gemm.__file__).parent}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"torch {torch.__version__} (CUDA {torch.version.cuda}, ROCm {torch.version.hip})"
    yield from _build()
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        yield "GPUs: none that torch can use"
    for device in gpus or [torch.device("cpu")]:
        yield ""
        yield from _device(device)
    for name in _OLDER_PACKAGES:
        for older in metadata.distributions(name=name):
            yield (
                f"\nWARNING: {name} {older.version} is installed too, and its files overwrite "
                f"ours. Run `pip uninstall {name} moe-grouped-gemm`, then install this again."
            )


def _build() -> Iterator[str]:
    try:
        kernels = _extension.kernels()
    except ImportError:
        yield "kernels: none"
    else:
        built = ", ".join(kernels.architectures) or "any GPU"
        yield f"kernels: {kernels.platform} {_dotted(kernels.toolkit)} for {built}"
        if kernels.platform == "cuda":
            driver = kernels.driver()
            yield f"driver: for CUDA {_dotted(driver)}" if any(driver) else "driver: none"
    if fault := machine.build_fault():
        yield f"WARNING: {fault}"


def _device(device: torch.device) -> Iterator[str]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        kind = gpu.gcnArchName if torch.version.hip else f"sm_{machine.sm(device)}"
        yield f"{device}: {gpu.name}, {kind}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        yield f"{device}:"
    for name, backend in choice.BACKENDS.items():
        reason = backend.unavailability(device)
        yield f"  {name:<11}{f'does not run: {reason}' if reason else 'runs'}"
    if fault := machine.install_fault(device):
        yield f"  WARNING: {fault}"
        return
    for dtype in torch_loop.DTYPES:
        yield f"  order for {dtype}: {', '.join(choice.defaults(device, dtype))}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if __name__ == "__main__":
    print(*report(), sep="\n")
