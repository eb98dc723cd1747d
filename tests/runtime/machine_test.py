"""The advice for a faulty install, at the first call and in the report."""

import sys
import types

import pytest
import torch

from grouped_gemm import gmm, info, runtime
from machines import gpu, names, plans
from support import BF16, python


def report(monkeypatch, machine):
    properties = types.SimpleNamespace(name="Simulated", total_memory=2**33)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(info, "machine", lambda device: machine._replace(device=device))
    return list(info.report())


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({"sm": 90, "build": "no module"}, "kernels are missing"),
        ({"sm": 75, "build": "no module"}, "kernels are missing"),
        ({"sm": 90, "driver": 12}, "update it to 580 or newer"),
        ({"sm": 80, "built": "8.6+PTX 9.0"}, "TORCH_CUDA_ARCH_LIST=8.0"),
        ({"sm": 120, "built": "8.0 9.0"}, "TORCH_CUDA_ARCH_LIST=12.0"),
        ({"sm": 120, "toolkit": (13, 2)}, "PTX of CUDA 13.2, which a driver for CUDA 13.0"),
        ({"sm": 80, "built": "7.5+PTX"}, "TORCH_CUDA_ARCH_LIST=8.0"),
        ({"sm": 80, "platform": "rocm"}, "GROUPED_GEMM_TARGET=cuda"),
    ],
)
def test_a_faulty_install_gets_advice_at_the_first_call_and_in_info(monkeypatch, fault, advice):
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((4, 8), (1, 8, 8)))
    with pytest.raises(RuntimeError, match=advice):
        plans(gpu(**fault), lambda: gmm(a, b, torch.tensor([4])))
    assert any("WARNING" in line and advice in line for line in report(monkeypatch, gpu(**fault)))
    (found,) = plans(gpu(**fault), lambda: gmm(a, b, torch.tensor([4]), backend="torch"))
    assert names(found)[-1] == "torch.loop"


@pytest.mark.parametrize("carried", [{}, {"constants": "INTERFACE=1 STRIP=16"}])
def test_a_module_of_another_version_is_named(monkeypatch, carried):
    module = types.SimpleNamespace(__file__="old.so", **carried)
    monkeypatch.setitem(sys.modules, "_grouped_gemm_kernels", module)
    monkeypatch.setattr("grouped_gemm.runtime._machine.kernels", runtime.kernels.__wrapped__)
    fault = runtime.machine.__wrapped__(torch.device("cpu")).build_fault()
    assert "old.so was built from another version of grouped_gemm): run `pip install .`" in fault


def test_info_names_each_backend_and_an_older_package(tmp_path, monkeypatch):
    assert not any("WARNING" in line for line in report(monkeypatch, gpu(86)))
    record = tmp_path / "nv_grouped_gemm-1.1.4.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: nv-grouped-gemm\nVersion: 1.1.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    text = "\n".join(report(monkeypatch, gpu(86)))
    assert "hopper     does not run: it runs on sm_90 only, and this GPU is sm_86" in text
    assert "cutlass    runs" in text
    assert "WARNING: nv-grouped-gemm 1.1.4 is installed too" in text


def test_info_runs_here():
    assert "torch      runs" in python("-m", "grouped_gemm.info").stdout
