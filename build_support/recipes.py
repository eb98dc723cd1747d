"""What each platform compiles, and with which flags."""

import os
import re
import runpy
import shlex
import shutil
import zlib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from build_support import architectures, toolchain

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"]
_ROUTING = [
    f"routing/{name}.cu"
    for name in ("sort", "move", "activate", "router", "spans", "fp8_rows", "exchange", "adapt")
]


class Recipe(NamedTuple):
    compiler: str
    common: str
    link_flags: str
    defines: str  # tell the bindings what is built
    sources: dict[str, str]  # under csrc, each with its own flags
    strict: tuple[str, ...] = ()  # the sources in which a slow kernel fails the build


class Folder:
    """The build folder, in which all commands run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        (path / "deps").mkdir(parents=True, exist_ok=True)

    def link(self, name: str, path: Path) -> Path:
        """A fixed name for `path`, which under build isolation differs from build to build."""
        link = self.path / "deps" / name
        link.unlink(missing_ok=True)
        link.symlink_to(path.absolute())
        return link.relative_to(self.path)

    def wheel_headers(self, distribution: str, path: str) -> str:
        """Flags that rebuild when the wheel's version changes, but not when pip unpacks it anew."""
        headers = toolchain.in_wheel(distribution, path)
        return f"-isystem {self.link(f'{distribution}-{metadata.version(distribution)}', headers)}"


def cuda(folder: Folder) -> Recipe:
    host = f"-ccbin {shlex.quote(toolchain.host_compiler())}"
    nvcc, link_flags = toolchain.system_nvcc(), f"{host} -cudart static -ldl -lpthread"
    common = f"{host} -Xcompiler {','.join(_HOST_FLAGS)}"
    if nvcc is None:
        home = folder.link("cuda", toolchain.in_wheel("nvidia-cuda-nvcc", "nvidia/cu13"))
        nvcc, link_flags = home / "bin" / "nvcc", f"{link_flags} -L{home}/lib"
        # nvcc's own -I would have ninja track these headers, which pip unpacks anew each time.
        common += f" -isystem {home}/include -isystem {home}/include/cccl"
        toolchain.require_working(folder.path / nvcc)
    version = toolchain.nvcc_version(folder.path / nvcc)
    common += " -DNVCC_" + "_".join(map(str, version))  # so that a new compiler rebuilds

    if toolchain.CUTLASS_CHECKOUT.is_dir():
        cutlass = f"-I{folder.link('cutlass', toolchain.CUTLASS_CHECKOUT)}"
    else:
        cutlass = folder.wheel_headers("nvidia-cutlass", "cutlass_library/source/include")
    device = f"--expt-relaxed-constexpr -Xfatbin -compress-all {cutlass}"

    targets = architectures.parse(os.environ.get("TORCH_CUDA_ARCH_LIST"), version)
    defines = _built_for(" ".join(map(str, targets)))
    sources: dict[str, str] = {}
    served = [target for target in targets if target.sm >= 75]
    if modern := [target for target in served if target.sm >= 80]:
        defines += " -DGROUPED_GEMM_SM80"
        each = " ".join([device, *(target.flag() for target in modern)])
        shared = f"{device} {architectures.from_one_ptx(modern)}"
        sources |= _sources("quantized", "bf16.cu fp16.cu", each)
        sources |= _sources("few_slots", "launchers.cu", each)
        sources |= _sources("cutlass", "bf16.cu fp16.cu tf32.cu", shared)
        sources |= _sources("grouped_mm", "grouped_mm.cu", shared)
        sources |= _sources("quantized", "launchers.cpp") | _sources("grouped_mm", "launchers.cpp")
    if served != modern:
        defines += " -DGROUPED_GEMM_SM75"
        # With its PTX, by which newer GPUs test it.
        flag = architectures.Architecture(75, ptx=True).flag()
        sources |= _sources("cutlass", "turing.cu", f"{device} {flag}")
    if served:
        kinds = " ".join(re.findall(r"-DGROUPED_GEMM_SM\d+", defines))
        defines += " -DGROUPED_GEMM_ROUTING"
        sources |= _sources(
            "cutlass", "fp32.cu product.cu", f"{device} {architectures.from_one_ptx(served)}"
        )
        sources |= dict.fromkeys(
            _ROUTING, " ".join([device, *(target.flag() for target in served)])
        )
        sources |= _sources("runtime", "persistent.cpp") | {"routing/launchers.cpp": ""}
        sources |= _sources("cutlass", "launchers.cpp", kinds)
    if any(target.sm == 90 for target in targets):
        defines += " -DGROUPED_GEMM_HOPPER"
        hopper = "-gencode=arch=compute_90a,code=sm_90a -DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"
        # The slowest to compile, so they go first.
        names = "bf16.cu fp16.cu quantized_bf16.cu quantized_fp16.cu fp8_bf16.cu fp8_fp16.cu"
        names += " fp8_four_bits_bf16.cu fp8_four_bits_fp16.cu column_sums.cu add_splits.cu"
        sources = _sources("hopper", names, f"{device} {hopper} -Xptxas -v") | sources
        sources |= _sources("hopper", "tensor_map.cpp launchers.cpp")
    wheel = toolchain.cublas_wheel()
    sources |= _blaslt(folder.wheel_headers(wheel.name, wheel.include) if wheel else "")
    # Only for the compiler that the kernel is tuned with: another's small spill must not cost its
    # user the install. CUTLASS's own kernel needs all 255 registers, and is exempt too.
    strict = tuple(name for name in sources if re.search(r"hopper/.*16\.cu", name))
    strict = strict if version[:2] == (13, 0) else ()
    return Recipe(str(nvcc), common, link_flags, defines, sources, strict)


def rocm(folder: Folder) -> Recipe:
    home = toolchain.rocm_home()
    if home is None or not (home / "include/hipblaslt/hipblaslt.h").is_file():
        raise SystemExit(
            f"A ROCm build needs the HIP and hipBLASLt headers, and {home or '/opt/rocm'} lacks "
            "them. Install hipblaslt-dev, or set ROCM_PATH."
        )
    # As for a wheel's headers, the link's name changes with them.
    texts = (home / "include" / x for x in ("hip/hip_runtime_api.h", "hipblaslt/hipblaslt.h"))
    headers = folder.link(
        f"rocm-{zlib.crc32(b''.join(map(Path.read_bytes, texts)))}", home / "include"
    )
    common = f"{' '.join(_HOST_FLAGS)} -D__HIP_PLATFORM_AMD__ -DHIPBLAS_V2 -isystem {headers}"
    compiler, defines, sources = os.environ.get("CXX", "c++"), _built_for(""), _blaslt("")
    # With a HIP compiler the routing kernels are built too. The HIP runtime stays unlinked, so that
    # they use torch's copy.
    if clang := shutil.which(os.environ.get("HIPCXX") or str(home / "llvm/bin/clang++")):
        names = re.findall(r"[^;,\s]+", os.environ.get("PYTORCH_ROCM_ARCH") or "gfx90a;gfx942")
        flags = [
            "-x hip",
            f"--rocm-path={folder.link('rocm-home', home)}",
            os.environ.get("HIPFLAGS", ""),
        ]
        sources |= dict.fromkeys(_ROUTING, " ".join(flags + [f"--offload-arch={n}" for n in names]))
        sources["routing/launchers.cpp"] = ""
        compiler, defines = clang, _built_for(" ".join(names)) + " -DGROUPED_GEMM_ROUTING"
    return Recipe(compiler, common, "-ldl -lpthread", defines, sources)


def shared_constants() -> tuple[list[str], str]:
    """The flags that define what Python and C++ share, and their summary."""
    constants = runpy.run_path(str(toolchain.ROOT / "grouped_gemm/runtime/constants.py"))
    summary = constants["summary"]()
    return [f"-DGG_{pair}" for pair in summary.split() if "INTERFACE" not in pair], summary


def _blaslt(flags: str) -> dict[str, str]:
    names = "library.cpp plan.cpp matmul.cpp loop.cpp launchers.cpp"
    return _sources("blaslt", names, flags) | _sources("runtime", "platform.cpp program.cpp")


def _sources(folder: str, names: str, flags: str = "") -> dict[str, str]:
    return {f"grouped_gemm/{folder}/{name}": flags for name in names.split()}


def _built_for(names: str) -> str:
    return f"'-DGROUPED_GEMM_ARCHITECTURES=\"{names}\"'"
