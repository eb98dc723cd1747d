"""The back ends' own logic, which is plain C++ or Python, without a GPU."""

import ctypes
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import runtime
from grouped_gemm.backends import blaslt, vendor
from machines import amd, gpu


def test_hipblaslt_makes_no_handle_during_capture(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.0")
    state, x = {"stream": "warm", "capturing": False}, torch.ones(8, 8)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state["stream"])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    monkeypatch.setattr(runtime, "call", lambda *_: "called")
    monkeypatch.setattr(vendor, "epilogues", lambda: {"DEFAULT": 1})
    matmul = vendor.Matmul(x, x, None, x, None, None, vendor.Finish())
    for state["capturing"] in (False, True):
        assert vendor._call(None, matmul, None) == "called"
    state["stream"] = "new"
    with pytest.raises(RuntimeError, match="one call on the stream before the capture"):
        vendor._call(None, matmul, None)


@pytest.mark.parametrize(
    ("name", "expected"), [("gfx90a", []), ("gfx942", [1]), ("gfx950", [0]), ("gfx1201", [0])]
)
def test_an_amd_gpu_takes_only_its_own_fp8(name, expected):
    kinds, machine = (torch.float8_e4m3fn, torch.float8_e4m3fnuz), amd()._replace(amd_name=name)
    assert [
        i for i in range(2) if not blaslt.against_fp8(machine, torch.half, kinds[i])
    ] == expected
    assert not blaslt.against_fp8(gpu(90), kinds[0])


def test_cublaslt_keeps_to_one_stream_where_it_has_the_fault(host_code):
    cases = [(9, 130100), (10, 120800), (10, 130201), (11, 130100), (10, 130300), (12, 130100)]
    assert [host_code.overlaps(*case) for case in cases] == [1, 0, 0, 0, 1, 1]


def test_the_splits_that_lost_terms_on_an_h100(host_code):
    lost = [(33_796, 16), (33_796, 24), (6146, 4), (131_088, 32), (33_857, 23), (67_592, 16)]
    whole = [(8192, 16), (8193, 1), (8193, -2), (8193, 5), (8200, 8), (131_144, 12)]
    assert [host_code.loses(*case) for case in lost + whole] == [1] * 6 + [0] * 6


def test_what_hipblaslt_needs_that_cublaslt_does_not(host_code):
    for hip in (0, 1):
        assert host_code.internal_error_is_a_refusal(hip) == hip
        assert [host_code.splits_for_aux(hip, stride) for stride in (0, 64)] == [hip, 0]
        assert host_code.addend_bytes_beside_fp8(hip) == (1 if hip else 2)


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
