"""Compiles the extension module with ninja, in parallel and incrementally."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from build_support import architectures, toolchain
from build_support.toolchain import ROOT

# Commands run here and name the checkout by this relative path, so spaces in it do no harm.
BUILD = ROOT / "build" / "cuda"
TO_ROOT = "../.."
HOPPER_SOURCES = ["hopper_bf16.cu", "hopper_fp16.cu", "persistent.cpp", "tensor_map.cpp"]

_RULES = """\
rule compile
  command = ./deps/python -I $root/build_support/strict_nvcc.py $
      $nvcc $common $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $in
rule link
  command = $nvcc -shared -cudart static $link_flags -Xlinker --exclude-libs,ALL,-s $in -o $out
  description = linking $out
"""


def build() -> Path:
    """Brings the module up to date, and returns its path."""
    (BUILD / "deps").mkdir(parents=True, exist_ok=True)
    # The kernels do not depend on Python, so builds for several versions share their objects.
    abi = sysconfig.get_config_var("SOABI")
    module = f"module.{abi}.so"
    (BUILD / "build.ninja").write_text(_ninja_file(abi, module))
    ninja = shutil.which("ninja") or toolchain.in_wheel("ninja", "../../../bin/ninja")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    subprocess.run([ninja, "-C", BUILD, "-j", jobs, module], check=True)
    return BUILD / module


def _ninja_file(abi: str, module: str) -> str:
    _link("python", Path(sys.executable).resolve())
    nvcc, link_flags = _compiler()
    version = "".join(map(str, toolchain.nvcc_version(BUILD / nvcc)))
    common = (
        f"-std=c++17 -O3 -DNDEBUG -DNVCC_VERSION_{version} -I$root/csrc "
        "-Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wno-psabi"
    )
    device = f"--expt-relaxed-constexpr -Xptxas -v -Xfatbin -compress-all {_cutlass()}"
    python = _link("python-include", Path(sysconfig.get_paths()["include"]))
    bindings = f"-isystem {python} {_wheel_headers('pybind11', 'pybind11/include')}"

    sources: dict[str, str] = {}
    targets = architectures.parse(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    if any(target.sm == 90 for target in targets):
        bindings += " -DGROUPED_GEMM_HOPPER"
        hopper = "-gencode=arch=compute_90a,code=sm_90a -DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"
        sources |= {
            name: f"{device} {hopper}" if name.endswith(".cu") else "" for name in HOPPER_SOURCES
        }

    objects = {f"{name}.o": (name, flags) for name, flags in sources.items()}
    objects[f"bindings.{abi}.o"] = ("bindings.cpp", bindings)
    lines = [
        f"root = {TO_ROOT}",
        f"nvcc = {shlex.quote(str(nvcc))}",
        f"common = {common}",
        f"link_flags = {link_flags}",
        _RULES,
    ]
    for output, (name, flags) in objects.items():
        lines += [f"build {output}: compile $root/csrc/grouped_gemm/{name}", f"  flags = {flags}"]
    lines.append(f"build {module}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def _compiler() -> tuple[Path, str]:
    """nvcc, and the flags with which it finds the CUDA runtime."""
    if nvcc := toolchain.system_nvcc():
        return nvcc, ""
    home = _link("cuda", toolchain.in_wheel("nvidia-cuda-nvcc", "nvidia/cu13"))
    return home / "bin" / "nvcc", f"-L{home}/lib"


def _cutlass() -> str:
    if toolchain.CUTLASS_CHECKOUT.is_dir():
        return f"-I{_link('cutlass', toolchain.CUTLASS_CHECKOUT)}"
    return _wheel_headers("nvidia-cutlass", "cutlass_library/source/include")


def _wheel_headers(distribution: str, path: str) -> str:
    """Flags that rebuild when the wheel's version changes, and not when pip unpacks it afresh."""
    headers = toolchain.in_wheel(distribution, path)
    return f"-isystem {_link(f'{distribution}-{metadata.version(distribution)}', headers)}"


def _link(name: str, path: Path) -> Path:
    """A fixed name for `path`, which under build isolation differs from one build to the next."""
    link = BUILD / "deps" / name
    link.unlink(missing_ok=True)
    link.symlink_to(path)
    return link.relative_to(BUILD)
