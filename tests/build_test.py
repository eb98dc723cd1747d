"""The build's own logic, and what it produced."""

import importlib.util
import re
import subprocess
import sys

import pytest

from build_support import architectures, extension, recipes, strict_nvcc, toolchain
from support import ROOT, python


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, [(75, False), (80, True), (90, False)]),
        (" ", [(75, False), (80, True), (90, False)]),
        ("9.0a", [(90, False)]),
        ("12.0+PTX 8.6;8.6+PTX", [(86, True), (120, True)]),
        ("Ampere;Hopper+PTX", [(80, False), (86, True), (90, True)]),
    ],
)
def test_architecture_lists(text, expected):
    assert architectures.parse(text) == expected


def test_ccache_can_tell_one_pythons_bindings_from_anothers(tmp_path, monkeypatch):
    """It goes by the flags, and ignores both the object's name and what lies in system headers."""
    folder, recipe = recipes.Folder(tmp_path), recipes.Recipe("c++", "", "", "", {})
    monkeypatch.setattr(folder, "wheel_headers", lambda *_: "")
    texts = (extension._ninja_file(folder, recipe, abi, "m") for abi in ("cp311", "cp312"))
    first, second = (re.findall(r"^  flags = .*", text, re.MULTILINE) for text in texts)
    assert first != second


def test_a_bad_architecture_is_named():
    with pytest.raises(SystemExit, match="TORCH_CUDA_ARCH_LIST has 'sm_90'"):
        architectures.parse("8.0;sm_90")


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", 0),
        ("8 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads", 1),
        ("ptxas info    : (C7510) Potential Performance Loss", 1),
    ],
)
def test_a_slow_kernel_fails_the_build(log, status):
    assert strict_nvcc.main([sys.executable, "-c", f"print({log!r})"]) == status


def test_kernels_are_left_out_only_when_asked(monkeypatch):
    monkeypatch.setenv("GROUPED_GEMM_TARGET", "cpu")
    assert toolchain.target() == "cpu"
    monkeypatch.setenv("GROUPED_GEMM_TARGET", "gpu")
    with pytest.raises(SystemExit, match="GROUPED_GEMM_TARGET is 'gpu'"):
        toolchain.target()


@pytest.mark.parametrize(("nvcc", "expected"), [(None, "rocm"), ("nvcc", "cuda")])
def test_rocm_is_picked_where_there_is_no_cuda_toolkit(monkeypatch, tmp_path, nvcc, expected):
    (tmp_path / "include/hip").mkdir(parents=True)
    (tmp_path / "include/hip/hip_runtime_api.h").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.delenv("GROUPED_GEMM_TARGET", raising=False)
    monkeypatch.setattr(toolchain, "system_nvcc", lambda: nvcc)
    assert toolchain.target() == expected


def test_the_compiler_comes_from_wheels_only_without_a_toolkit(monkeypatch):
    monkeypatch.setenv("GROUPED_GEMM_TARGET", "cuda")
    monkeypatch.setattr(toolchain, "cublas_wheel", lambda: None)
    for found, wheels in ((None, True), ("nvcc", False)):
        monkeypatch.setattr(toolchain, "system_nvcc", lambda found=found: found)
        assert any("nvcc" in pin for pin in toolchain.requirements()) == wheels


def test_the_module_needs_no_torch_and_no_cuda_library():
    spec = importlib.util.find_spec("_grouped_gemm_kernels")
    if spec is None:
        pytest.skip("built without kernels")
    run = python("-c", "import sys, _grouped_gemm_kernels; print('torch' in sys.modules)")
    assert run.stdout == "False\n", run.stderr
    linked = subprocess.run(["ldd", spec.origin], capture_output=True, text=True, check=True).stdout
    libraries = [line.split()[0] for line in linked.splitlines()]
    assert not [name for name in libraries if name.startswith(("libcu", "libtorch", "libc10"))]


def test_the_module_has_every_name_that_the_bindings_give_it():
    kernels = pytest.importorskip("_grouped_gemm_kernels")
    # The part before the first condition is in every build.
    source = (ROOT / "csrc/grouped_gemm/bindings.cpp").read_text().split("PYBIND11_MODULE")[1]
    names = re.findall(r'module\.\w+\("(\w+)"', source.partition("#if")[0])
    assert len(names) > 5
    assert [name for name in names if not hasattr(kernels, name)] == []


def test_a_compiler_newer_than_driver_580_builds_machine_code_for_blackwell():
    assert [target.sm for target in architectures.parse(None, (13, 2, 86))] == [
        75,
        80,
        90,
        100,
        120,
    ]
    assert architectures.parse("9.0", (13, 2, 86)) == [(90, False)]


@pytest.mark.parametrize(
    ("gcc", "glibc", "release"), [(12, 36, "13.0"), (15, 43, "13.2"), (16, 39, "13.4")]
)
def test_the_oldest_compiler_that_suits_the_host_is_fetched(monkeypatch, gcc, glibc, release):
    monkeypatch.setenv("GROUPED_GEMM_TARGET", "cuda")
    monkeypatch.setattr(toolchain, "system_nvcc", lambda: None)
    monkeypatch.setattr(toolchain, "host_versions", lambda: (gcc, glibc))
    assert toolchain.requirements()[-1].endswith(f"=={release}.*")


def test_a_host_compiler_that_cannot_work_gets_the_cure(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"g\+\+ 17.* NVCC_CCBIN="):
        toolchain.release_for(17, 43)
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho V13.0.88; echo 'mathcalls.h: error: rsqrt' >&2; exit 1\n")
    nvcc.chmod(0o755)
    with pytest.raises(SystemExit, match=r"error: rsqrt\n.* NVCC_CCBIN="):
        toolchain.require_working(nvcc)
    monkeypatch.setattr(toolchain.shutil, "which", lambda _: str(nvcc))
    assert toolchain.system_nvcc.__wrapped__() is None
