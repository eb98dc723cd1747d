"""Finds the compiler and the headers, and names the wheels that stand in for missing ones."""

import functools
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CUTLASS_CHECKOUT = ROOT / "third_party" / "cutlass" / "include"
OLDEST_TOOLKIT = (12, 4)


def target() -> str:
    """The platform to build for. Kernels are left out only on request, or on macOS."""
    name = os.environ.get("GROUPED_GEMM_TARGET")
    if not name and sys.platform == "darwin":
        name = "cpu"
    elif not name:
        name = "rocm" if rocm_home() and not system_nvcc() else "cuda"
    if name not in ("cuda", "rocm", "cpu"):
        raise SystemExit(f"GROUPED_GEMM_TARGET is {name!r}; expected cuda, rocm or cpu")
    if name != "cpu" and sys.platform != "linux":
        raise SystemExit(
            f"The kernels build on Linux (WSL too), not on {sys.platform}. "
            "Set GROUPED_GEMM_TARGET=cpu to install without them."
        )
    return name


def requirements() -> list[str]:
    """The wheels that this machine's build needs."""
    needed = ["ninja", *_pins("headers.txt")]
    if target() == "rocm" or CUTLASS_CHECKOUT.is_dir():
        needed = [pin for pin in needed if not pin.startswith("nvidia-cutlass")]
    if target() == "rocm":
        return needed
    if wheel := cublas_wheel():
        needed.append(wheel.name + wheel.pin)
    return needed if system_nvcc() else needed + _pins("toolkit.txt")


def rocm_home() -> Path | None:
    hipconfig = shutil.which("hipconfig")
    found = hipconfig and Path(hipconfig).resolve().parent.parent
    for home in (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), found, "/opt/rocm"):
        if home and Path(home, "include/hip/hip_runtime_api.h").is_file():
            return Path(home)
    return None


class Wheel(NamedTuple):
    name: str
    pin: str
    include: str


def cublas_wheel() -> Wheel | None:
    """Where cublasLt.h comes from, unless the system's toolkit has it."""
    if nvcc := system_nvcc():
        command: list[str | Path] = [nvcc, "-E", "-x", "c++", "-include", "cublasLt.h", os.devnull]
        if subprocess.run(command, capture_output=True).returncode == 0:
            return None
        major, minor, _ = nvcc_version(nvcc)
        if major == 12:
            return Wheel("nvidia-cublas-cu12", f"==12.{minor}.*", "nvidia/cublas/include")
    return Wheel("nvidia-cublas", "==13.0.*", "nvidia/cu13/include")


@functools.cache
def system_nvcc() -> Path | None:
    """The system's compiler, if it has one that is recent enough."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    for candidate in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        found = candidate and shutil.which(candidate)
        if not found:
            continue
        if nvcc_version(Path(found)) >= OLDEST_TOOLKIT:
            return Path(found)
        print(f"Not using {found}: it is older than CUDA {OLDEST_TOOLKIT}", file=sys.stderr)
    return None


def nvcc_version(nvcc: Path) -> tuple[int, ...]:
    text = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def in_wheel(distribution: str, path: str) -> Path:
    try:
        return Path(str(metadata.distribution(distribution).locate_file(path)))
    except metadata.PackageNotFoundError:
        raise SystemExit(
            f"The build needs {distribution}. Leave pip's build isolation on, or first install: "
            + " ".join(requirements())
        ) from None


def _pins(name: str) -> list[str]:
    lines = (ROOT / "third_party" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]
