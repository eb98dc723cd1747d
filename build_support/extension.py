"""Compiles the extension module with ninja, in parallel and incrementally."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from build_support import recipes, toolchain

# ccache, if the machine has it, keeps objects by content. It learns of the headers from the
# compiler's own list, since a preprocessor's run sees only one architecture's. pip unpacks nvcc
# anew for each build, so its date says nothing. ccache takes -gencode for -g, and would then tie
# each object to its folder.
_CCACHE = {"CCACHE_DEPEND": "1", "CCACHE_COMPILERCHECK": "content", "CCACHE_NOHASHDIR": "1"}
_RULES = """\
rule compile
  command = $wrapper $cache $
      $compiler -std=c++17 -O3 -DNDEBUG -I$root/csrc $common $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $in
rule link
  command = $compiler -shared $in $link_flags -Xlinker --exclude-libs -Xlinker ALL -o $out
  description = linking $out
"""


def build() -> Path:
    """Brings the module up to date, and returns its path."""
    target = toolchain.target()
    folder = recipes.Folder(toolchain.ROOT / "build" / target)
    recipe = recipes.rocm(folder) if target == "rocm" else recipes.cuda(folder)
    # The kernels do not depend on Python, so builds for several versions share their objects.
    abi = sysconfig.get_config_var("SOABI")
    module = f"module.{abi}.so"
    (folder.path / "build.ninja").write_text(_ninja_file(folder, recipe, abi, module))
    ninja = shutil.which("ninja") or toolchain.in_wheel("ninja", "../../../bin/ninja")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    env = _CCACHE | dict(os.environ)
    subprocess.run([ninja, "-C", folder.path, "-j", jobs, module], check=True, env=env)
    return folder.path / module


def _ninja_file(folder: recipes.Folder, recipe: recipes.Recipe, abi: str, module: str) -> str:
    folder.link("python", Path(sys.executable).resolve())
    # ccache does not look into system headers, so their path must tell the versions apart.
    python = folder.link(f"include-{abi}", Path(sysconfig.get_paths()["include"]))
    pybind11 = folder.wheel_headers("pybind11", "pybind11/include")
    constants, summary = recipes.shared_constants()
    objects = {f"{name}.o": (name, flags) for name, flags in recipe.sources.items()}
    objects[f"bindings.{abi}.o"] = (
        "grouped_gemm/bindings.cpp",
        f"-isystem {python} {pybind11} {recipe.defines} '-DGG_CONSTANTS=\"{summary}\"'",
    )
    lines = [
        "root = ../..",  # relative, so that spaces in the checkout's path do no harm
        f"cache = {'ccache' if shutil.which('ccache') else ''}",
        f"compiler = {shlex.quote(recipe.compiler)}",
        f"common = {recipe.common} {' '.join(constants)}",
        f"link_flags = {recipe.link_flags}",
        _RULES,
    ]
    for output, (name, flags) in objects.items():
        lines += [f"build {output}: compile $root/csrc/{name}", f"  flags = {flags}"]
        if name in recipe.strict:
            lines.append("  wrapper = ./deps/python -I $root/build_support/strict_nvcc.py")
    lines.append(f"build {module}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"
