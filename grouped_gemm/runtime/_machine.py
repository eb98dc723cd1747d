"""A device and the build beside it, as plain facts; and what to do if they do not suit."""

import functools
from typing import NamedTuple

import torch

from grouped_gemm.runtime._extension import kernels

_REBUILD = "`pip install .` in grouped_gemm's source tree"
_OLDEST_DRIVERS = {12: 525, 13: 580}


class Build(NamedTuple):
    platform: str  # "cuda" or "rocm"
    toolkit: tuple[int, int]
    driver: tuple[int, int]  # the newest CUDA that it supports; zeros without one
    architectures: tuple[str, ...]
    launchers: frozenset[str]

    def covers(self, gpu: int, ptx: bool) -> bool:
        """Machine code runs on later GPUs of its major version, and PTX on all later ones.

        What is built for sm_75 lacks the kernels that later GPUs use.
        """
        oldest = min(gpu, 80)
        for name in self.architectures:
            built = int(name.removesuffix("+PTX").replace(".", ""))
            if oldest <= built <= gpu and (
                built // 10 == gpu // 10 or (ptx and name.endswith("+PTX"))
            ):
                return True
        return False


class Machine(NamedTuple):
    device: torch.device
    platform: str  # torch's: "cuda" or "rocm"
    build: Build | str  # or why it cannot be loaded
    sm: int = 0
    amd_name: str = ""  # as in gfx90a
    torch_version: tuple[int, ...] = ()
    torch_cuda: tuple[int, ...] = ()
    sms: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_nvidia(self) -> bool:
        return self.is_gpu and self.platform == "cuda"

    def has(self, launcher: str) -> bool:
        return isinstance(self.build, Build) and launcher in self.build.launchers

    def build_fault(self) -> str | None:
        """Why the compiled module is of no use on any GPU here."""
        if not isinstance(build := self.build, Build):
            return (
                f"the GPU kernels are missing ({build}): run {_REBUILD}, with "
                "GROUPED_GEMM_TARGET unset"
            )
        if build.platform != self.platform:
            return (
                f"the kernels are built for {build.platform}, and torch is not: run {_REBUILD}, "
                f"with GROUPED_GEMM_TARGET={self.platform}"
            )
        major, supported = build.toolkit[0], build.driver[0]
        if 0 < supported < major:
            return (
                f"the kernels are built with CUDA {major}, and the driver supports only CUDA "
                f"{supported}: update it to {_OLDEST_DRIVERS.get(major, 'the latest')} or "
                f"newer, or run {_REBUILD}, with CUDA_HOME at a CUDA {supported} toolkit"
            )
        return None

    def not_built_for_it(self) -> str:
        assert isinstance(self.build, Build)
        return (
            f"the kernels are built for {';'.join(self.build.architectures)}, and this GPU is "
            f"sm_{self.sm}: run {_REBUILD}, with TORCH_CUDA_ARCH_LIST={self.sm / 10:.1f}"
        )

    def nvidia_fault(self, oldest: int, newest: int | None = None) -> str | None:
        """Why our kernels for that range of architectures cannot run."""
        if not self.is_nvidia:
            kind = "AMD's" if self.is_gpu else self.device
            return f"it needs an NVIDIA GPU, and the device is {kind}"
        if not oldest <= self.sm <= (newest or self.sm):
            span = "only" if newest == oldest else f"to sm_{newest}" if newest else "or newer"
            return f"it runs on sm_{oldest} {span}, and this GPU is sm_{self.sm}"
        if fault := self.build_fault():
            return fault
        build = self.build
        assert isinstance(build, Build)
        if not build.covers(self.sm, ptx=True):
            return self.not_built_for_it()
        # Machine code runs on any driver of its major version. PTX needs the compiler's or newer.
        if build.driver < build.toolkit and not build.covers(self.sm, ptx=False):
            toolkit, driver = (".".join(map(str, x)) for x in (build.toolkit, build.driver))
            return (
                f"this GPU needs the PTX of CUDA {toolkit}, which a driver for CUDA {driver} "
                f"cannot compile: update it, or else {self.not_built_for_it()}"
            )
        return None

    def amd_fault(self) -> str | None:
        if fault := self.build_fault():
            return fault
        assert isinstance(self.build, Build)
        if self.amd_name in [name.partition(":")[0] for name in self.build.architectures]:
            return None
        name = self.amd_name
        return (
            f"the kernels are not built for {name}: run {_REBUILD}, with PYTORCH_ROCM_ARCH={name}"
        )

    def install_fault(self) -> str | None:
        """What would leave the device on a slow path that a better install avoids."""
        if not self.is_nvidia:
            return None
        return self.nvidia_fault(80) if self.sm >= 80 else self.build_fault()


@functools.cache
def machine(device: torch.device) -> Machine:
    found = Machine(device, "rocm" if torch.version.hip else "cuda", _build())
    found = found._replace(torch_version=tuple(map(int, torch.__version__.split(".")[:2])))
    if not found.is_gpu:
        return found
    gpu = torch.cuda.get_device_properties(device)
    return found._replace(
        sm=10 * gpu.major + gpu.minor,
        sms=gpu.multi_processor_count,
        amd_name=gpu.gcnArchName.partition(":")[0] if torch.version.hip else "",
        torch_cuda=tuple(map(int, (torch.version.cuda or "0").split("."))),
    )


def _build() -> Build | str:
    try:
        module = kernels()
    except ImportError as error:
        return str(error)
    driver = module.driver() if module.platform == "cuda" else (0, 0)
    names = tuple(module.architectures), frozenset(module.launchers)
    return Build(module.platform, module.toolkit, driver, *names)
