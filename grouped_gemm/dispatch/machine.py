"""Whether this build suits this machine, and what to do if not."""

import functools
from collections.abc import Iterable

import torch

from grouped_gemm.dispatch import _extension

_REBUILD = "`pip install .` in grouped_gemm's source tree"
_OLDEST_DRIVERS = {12: 525, 13: 580}


@functools.cache
def sm(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def covers(architectures: Iterable[str], gpu: int, ptx: bool) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    for name in architectures:
        built = int(name.removesuffix("+PTX").replace(".", ""))
        if 80 <= built <= gpu and (built // 10 == gpu // 10 or (ptx and name.endswith("+PTX"))):
            return True
    return False


@functools.cache
def build_fault() -> str | None:
    """Why the compiled module is of no use on any GPU here."""
    try:
        kernels = _extension.kernels()
    except ImportError as error:
        return (
            f"the GPU kernels are missing ({error}): run {_REBUILD}, with GROUPED_GEMM_TARGET unset"
        )
    platform = "rocm" if torch.version.hip else "cuda"
    if kernels.platform != platform:
        return (
            f"the kernels are built for {kernels.platform}, and torch is not: run {_REBUILD}, "
            f"with GROUPED_GEMM_TARGET={platform}"
        )
    major = kernels.toolkit[0]
    if platform == "cuda" and 0 < kernels.driver()[0] < major:
        return (
            f"the kernels are built with CUDA {major}, and the driver supports only CUDA "
            f"{kernels.driver()[0]}: update it to {_OLDEST_DRIVERS.get(major, 'the latest')} or "
            f"newer, or run {_REBUILD}, with CUDA_HOME at a CUDA {kernels.driver()[0]} toolkit"
        )
    return None


def not_built_for(gpu: int) -> str:
    built = ";".join(_extension.kernels().architectures)
    return (
        f"the kernels are built for {built}, and this GPU is sm_{gpu}: run {_REBUILD}, with "
        f"TORCH_CUDA_ARCH_LIST={gpu // 10}.{gpu % 10}"
    )


def nvidia_fault(device: torch.device, oldest: int, newest: int | None = None) -> str | None:
    """Why our kernels for that range of architectures cannot run on `device`."""
    if device.type != "cuda" or torch.version.hip:
        kind = "AMD's" if device.type == "cuda" else device
        return f"it needs an NVIDIA GPU, and the device is {kind}"
    gpu = sm(device)
    if not oldest <= gpu <= (newest or gpu):
        span = "or newer" if newest is None else "only" if newest == oldest else f"to sm_{newest}"
        return f"it runs on sm_{oldest} {span}, and this GPU is sm_{gpu}"
    if fault := build_fault():
        return fault
    kernels = _extension.kernels()
    if not covers(kernels.architectures, gpu, ptx=True):
        return not_built_for(gpu)
    # Machine code runs on any driver of its major version. PTX needs one as new as the compiler.
    toolkit, driver = tuple(kernels.toolkit), tuple(kernels.driver())
    if driver < toolkit and not covers(kernels.architectures, gpu, ptx=False):
        return (
            f"this GPU needs the PTX of CUDA {toolkit[0]}.{toolkit[1]}, which a driver for CUDA "
            f"{driver[0]}.{driver[1]} cannot compile: update it, or else {not_built_for(gpu)}"
        )
    return None


def amd_fault(device: torch.device) -> str | None:
    """Why our kernels cannot run on this AMD GPU. Its name has features, as in gfx90a:xnack-."""
    if fault := build_fault():
        return fault
    gpu = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    built = [name.partition(":")[0] for name in _extension.kernels().architectures]
    if gpu in built:
        return None
    return f"the kernels are not built for {gpu}: run {_REBUILD}, with PYTORCH_ROCM_ARCH={gpu}"


def install_fault(device: torch.device) -> str | None:
    """What would leave `device` on a slow path that a better install avoids."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return nvidia_fault(device, 80) if sm(device) >= 80 else build_fault()
