"""The choice of back end and tile, and the advice for a faulty install, on simulated machines."""

import ctypes
import functools
import sys
import types
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import info
from grouped_gemm.dispatch import Problem, _extension, choice, grouped_mm, machine, routing, vendor
from support import BF16, FP16, FP32, FP64, python

GPU = torch.device("cuda", 0)
CACHES = [_extension.kernels, machine.sm, machine.build_fault]
CACHES += [choice.defaults, choice.unfitness, choice._warn_once, routing._built_for, vendor.library]


@pytest.fixture
def simulate(monkeypatch):
    """Pretends to have a GPU, and a compiled module with these properties."""

    def set_up(
        sm,
        built="8.0+PTX 9.0",
        driver=13,
        platform="cuda",
        hip=None,
        missing=False,
        toolkit=(13, 0),
        torch_cuda="13.0",
    ):
        module = types.SimpleNamespace(
            platform=platform,
            toolkit=toolkit,
            sort=None,
            architectures=built.split(),
            driver=lambda: (driver, 0),
            set_torch_library=lambda path: None,
            **{"hopper_bf16": None} if "9.0" in built else {},
        )
        properties = types.SimpleNamespace(
            name="Simulated", total_memory=2**33, gcnArchName="gfx942:xnack-"
        )
        monkeypatch.setitem(sys.modules, "_grouped_gemm_kernels", None if missing else module)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(grouped_mm, "_TORCH_HAS_KERNELS", True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(sm, 10))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        for cache in CACHES:
            cache.cache_clear()

    yield set_up
    for cache in CACHES:
        cache.cache_clear()


class Operand:
    """As much of a GPU tensor as the choice looks at."""

    def __init__(self, dtype, length=8, is_cuda=True):
        self.device, self.dtype, self.length, self.is_cuda = GPU, dtype, length, is_cuda

    def __len__(self):
        return self.length


def chosen(dtype, backend=None, bias=None, out=None, experts=8, gpu_sizes=False):
    x, sizes = Operand(dtype), Operand(torch.int32, experts, gpu_sizes)
    return choice.choose(Problem(x, x, sizes, bias, Operand(out or dtype), False, False), backend)


@pytest.mark.parametrize(
    ("sm", "bf16", "fp16"),
    [
        (75, "torch", "blaslt"),
        (80, "cutlass", "cutlass"),
        (86, "cutlass", "cutlass"),
        (89, "cutlass", "cutlass"),
        (90, "hopper", "hopper"),
        (100, "grouped_mm", "cutlass"),
        (103, "grouped_mm", "cutlass"),
        (120, "cutlass", "cutlass"),
    ],
)
def test_the_default_on_each_gpu(simulate, sm, bf16, fp16):
    simulate(sm)
    assert [chosen(dtype) for dtype in (BF16, FP16, FP32, FP64)] == [bf16, fp16, "blaslt", "blaslt"]


@pytest.mark.parametrize("option", [{"bias": Operand(BF16)}, {"out": FP32}, {"experts": 1024}])
def test_what_torchs_op_lacks_goes_to_cutlass(simulate, option):
    simulate(100)
    assert chosen(BF16, **option) == "cutlass"
    with pytest.raises(ValueError, match="'grouped_mm' cannot run this: torch's op"):
        chosen(BF16, "grouped_mm", **option)


@pytest.mark.parametrize(("sm", "name"), [(86, "cutlass"), (90, "hopper"), (121, "cutlass")])
def test_machine_code_runs_on_an_older_driver_of_its_major_version(simulate, sm, name):
    simulate(sm, "8.0+PTX 9.0 10.0 12.0", toolkit=(13, 4))
    assert chosen(BF16) == name


@pytest.mark.parametrize(("sm", "name"), [(100, "grouped_mm"), (103, "cutlass")])
def test_a_torch_for_cuda_12_8_has_no_grouped_op_for_sm_103(simulate, sm, name):
    simulate(sm, torch_cuda="12.8")
    assert chosen(BF16) == name


@pytest.mark.parametrize("built", ["gfx90a", "gfx90a gfx942"])
def test_amd_routing_kernels_run_only_where_they_were_built_for(simulate, built):
    simulate(94, built, platform="rocm", hip="6.0")
    assert routing._built_for(GPU) == ("gfx942" in built)


def test_hipblaslt_makes_no_handle_during_capture(simulate, monkeypatch):
    simulate(94, platform="rocm", hip="6.0")
    state, x = {"stream": "warm", "capturing": False}, torch.ones(8, 8)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state["stream"])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    monkeypatch.setattr(_extension, "call", lambda *_: "called")
    monkeypatch.setattr(vendor, "epilogues", lambda: {"DEFAULT": 1})
    matmul = vendor.Matmul(x, x, None, x, None, None, vendor.Finish())
    for state["capturing"] in (False, True):
        assert vendor._call(None, matmul, None) == "called"
    state["stream"] = "new"
    with pytest.raises(RuntimeError, match="one call on the stream before the capture"):
        vendor._call(None, matmul, None)


def test_cublaslt_keeps_to_one_stream_where_it_has_the_fault(host_code):
    cases = [(9, 130100), (10, 120800), (10, 130201), (11, 130100), (10, 130300), (12, 130100)]
    assert [host_code.overlaps(*case) for case in cases] == [1, 0, 0, 0, 1, 1]


def test_what_hipblaslt_needs_that_cublaslt_does_not(host_code):
    for hip in (0, 1):
        assert host_code.internal_error_is_a_refusal(hip) == hip
        assert [host_code.splits_for_aux(hip, stride) for stride in (0, 64)] == [hip, 0]
        assert host_code.addend_bytes_beside_fp8(hip) == (1 if hip else 2)


def test_an_amd_gpu_defaults_to_torch_and_may_opt_in(simulate):
    simulate(94, built="", platform="rocm", hip="6.0")
    assert (chosen(BF16), chosen(BF16, "blaslt")) == ("torch", "blaslt")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        chosen(BF16, "cutlass")
    simulate(94, hip="6.0")
    assert chosen(BF16) == "torch"
    with pytest.raises(ValueError, match="GROUPED_GEMM_TARGET=rocm"):
        chosen(BF16, "blaslt")


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({"sm": 90, "missing": True}, "kernels are missing"),
        ({"sm": 75, "missing": True}, "kernels are missing"),
        ({"sm": 90, "driver": 12}, "update it to 580 or newer"),
        ({"sm": 80, "built": "8.6+PTX 9.0"}, "TORCH_CUDA_ARCH_LIST=8.0"),
        ({"sm": 120, "built": "8.0 9.0"}, "TORCH_CUDA_ARCH_LIST=12.0"),
        ({"sm": 120, "toolkit": (13, 2)}, "PTX of CUDA 13.2, which a driver for CUDA 13.0"),
        ({"sm": 80, "built": "7.5+PTX"}, "TORCH_CUDA_ARCH_LIST=8.0"),
        ({"sm": 80, "platform": "rocm"}, "GROUPED_GEMM_TARGET=cuda"),
    ],
)
def test_a_faulty_install_gets_advice_at_the_first_call_and_in_info(simulate, fault, advice):
    simulate(**fault)
    with pytest.raises(RuntimeError, match=advice):
        chosen(BF16)
    assert any("WARNING" in line and advice in line for line in info.report())
    assert chosen(BF16, "torch") == "torch"


@pytest.mark.parametrize(
    ("built", "dtype", "cause"),
    [("8.0+PTX", BF16, "TORCH_CUDA_ARCH_LIST=9.0"), ("9.0", FP32, "inputs are torch.float32")],
)
def test_a_slower_path_warns_once_with_the_cause(simulate, built, dtype, cause):
    simulate(90, built)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for gpu_sizes in (False, True, True):
            chosen(dtype, gpu_sizes=gpu_sizes)
    assert [cause in str(warning.message) for warning in caught] == [True]


def test_info_names_each_backend_and_an_older_package(simulate, tmp_path, monkeypatch):
    simulate(86)
    assert not any("WARNING" in line for line in info.report())
    record = tmp_path / "nv_grouped_gemm-1.1.4.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: nv-grouped-gemm\nVersion: 1.1.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    text = "\n".join(info.report())
    assert "hopper     does not run: it runs on sm_90 only, and this GPU is sm_86" in text
    assert "cutlass    runs" in text
    assert "WARNING: nv-grouped-gemm 1.1.4 is installed too" in text


def test_info_runs_here():
    assert "torch      runs" in python("-m", "grouped_gemm.info").stdout


# KB of shared memory per SM, from the CUDA Programming Guide. A block may have 1 KB less.
SHARED_KB = {80: 164, 86: 100, 87: 164, 89: 100, 90: 228, 100: 228, 110: 228, 120: 100, 121: 100}


@pytest.mark.parametrize("sm", SHARED_KB)
def test_the_cutlass_tile_fits(host_code, sm):
    # The kernel asserts that it needs at most 128 bytes beyond its stages.
    assert 0 < host_code.tile_shared_bytes() + 128 <= (SHARED_KB[sm] - 1) * 1024


@given(st.integers(1, 65_536), st.integers(1, 2**27), st.booleans())
def test_cutlass_bands_cover_the_columns(host_code, experts, vectors, trans_a):
    result = (ctypes.c_int * 3)()
    host_code.problem_list(experts, 8 * vectors, trans_a, result)
    width, bands, count = result
    assert (bands - 1) * width < 8 * vectors <= bands * width
    assert width % 256 == 0
    assert count == bands * (experts + (not trans_a)) <= 65_537


@given(st.integers(1, 4), st.lists(st.integers(0, 6), max_size=40))
def test_the_plan_cache_forgets_the_least_recently_used(host_code, capacity, keys):
    array = ctypes.c_int * len(keys)
    made_at, now = array(), [0]
    host_code.cache_history(capacity, array(*keys), len(keys), made_at)
    model = functools.lru_cache(capacity)(lambda key: now[0])
    for now[0], key in enumerate(keys):
        assert made_at[now[0]] == model(key)
