"""Finds the compiler and the headers, and names the wheels that stand in for missing ones."""

import functools
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CUTLASS_CHECKOUT = ROOT / "third_party" / "cutlass" / "include"
OLDEST_TOOLKIT = (12, 4)
# The CUDA releases that pip may fetch, each with the newest g++ and glibc that it takes. The first
# that suits the host is used, since the kernels are tuned with 13.0.
_RELEASES = {"13.0": (15, 41), "13.2": (15, math.inf), "13.4": (16, math.inf)}
_PROBE = "#include <cmath>\n#include <string>\n__global__ void kernel() {}\n"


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
    if not system_nvcc():
        needed.append(f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={release_for(*host_versions())}.*")
    return needed


def host_compiler() -> str:
    name = os.environ.get("NVCC_CCBIN") or shutil.which("g++") or os.environ.get("CXX") or "g++"
    found = shutil.which(f"{name}/g++" if os.path.isdir(name) else name)
    if not found:
        raise SystemExit(f"The build needs a C++ compiler, and {name} is missing. {_cure()}")
    return found


def host_versions() -> tuple[int, int]:
    """The host compiler's major version as a g++, and the minor version of its glibc 2 headers."""
    command = [host_compiler(), "-dM", "-E", "-x", "c++", "-include", "features.h", os.devnull]
    text = subprocess.run(command, capture_output=True, text=True).stdout
    macros = dict(re.findall(r"#define (\w+) (\d+)$", text, re.MULTILINE))
    return int(macros.get("__GNUC__", 0)), int(macros.get("__GLIBC_MINOR__", 0))


def release_for(gcc: int, glibc: int) -> str:
    for release, (newest_gcc, newest_glibc) in _RELEASES.items():
        if gcc <= newest_gcc and glibc <= newest_glibc:
            return release
    raise SystemExit(f"The CUDA compilers that the build fetches do not take g++ {gcc}. {_cure()}")


def compile_fault(nvcc: Path) -> str | None:
    """The first error of that nvcc on the host compiler's own headers, if it has one."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(_PROBE)
        command = [str(nvcc.absolute()), "-ccbin", host_compiler(), "-std=c++17", "-c", "probe.cu"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    lines = run.stderr.splitlines() or ["no message"]
    return next((line for line in lines if "error" in line), lines[0]) if run.returncode else None


def require_working(nvcc: Path) -> None:
    if fault := compile_fault(nvcc):
        raise SystemExit(f"nvcc cannot work with {host_compiler()}: {fault}\n{_cure()}")


def _cure() -> str:
    newest = max(gcc for gcc, _ in _RELEASES.values())
    return f"Install a g++ from 10 to {newest}, and name it, as in NVCC_CCBIN=g++-14 pip install ."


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
        command = [str(nvcc), "-ccbin", host_compiler(), "-E", "-x", "c++", os.devnull]
        command += ["-include", "cublasLt.h"]
        if subprocess.run(command, capture_output=True).returncode == 0:
            return None
        major, minor, _ = nvcc_version(nvcc)
        if major == 12:
            return Wheel("nvidia-cublas-cu12", f"==12.{minor}.*", "nvidia/cublas/include")
    return Wheel("nvidia-cublas", "==13.0.*", "nvidia/cu13/include")


@functools.cache
def system_nvcc() -> Path | None:
    """The system's compiler, if it has one that is recent enough and suits the host's headers."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    for candidate in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        found = candidate and shutil.which(candidate)
        if not found:
            continue
        old = nvcc_version(Path(found)) < OLDEST_TOOLKIT
        fault = f"it is older than CUDA {OLDEST_TOOLKIT}" if old else compile_fault(Path(found))
        if not fault:
            return Path(found)
        print(f"Not using {found}: {fault}", file=sys.stderr)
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
