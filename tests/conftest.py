import ctypes
import subprocess

import hypothesis
import pytest
import torch

import support
from build_support.recipes import shared_constants
from grouped_gemm import plan
from grouped_gemm.plan._runner import Runner
from support import ROOT, poison_free_memory, set_rule

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def clean_slate(request, monkeypatch, tmp_path):
    """Seeds the inputs, and makes memory that nothing wrote read as NaN."""
    monkeypatch.delenv("GROUPED_GEMM_BACKEND", raising=False)
    monkeypatch.setenv("GROUPED_GEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    torch.manual_seed(0)
    plan.clear()  # of plans that were made under another test's rules
    on_gpu = bool(request.node.get_closest_marker("gpu"))
    if on_gpu:
        poison_free_memory()
    # This mode fills torch.empty with NaN. On the GPU it would also hide races and atomics.
    torch.use_deterministic_algorithms(not on_gpu)
    yield
    torch.use_deterministic_algorithms(False)
    if on_gpu and torch.cuda.memory_reserved() > 2**31:  # other workers share the GPU
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def torchs_own_bias(request, monkeypatch):
    """torch's grouped op has no bias, so on `grouped_mm` a sum follows the product, as in torch."""
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    monkeypatch.setattr(support, "BIAS_APART", getattr(target, "backend", None) == "grouped_mm")


@pytest.fixture(scope="session")
def host_code(tmp_path_factory):
    """The kernels' host-side logic, compiled from tests/host with no CUDA."""
    library = tmp_path_factory.mktemp("host") / "host.so"
    flags = ["-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread"]
    flags += shared_constants()[0]
    sources = sorted((ROOT / "tests" / "host").glob("*.cpp"))
    subprocess.run(["c++", *flags, "-I", ROOT / "csrc", *sources, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def large(monkeypatch):
    """Makes every dense product count as one for our kernel."""
    set_rule(monkeypatch, "against_small_dense", lambda *_: None)


@pytest.fixture
def steps(monkeypatch):
    """The names of the launches, and of the calls of torch's ops, that plans run."""
    names, run = [], Runner.__call__

    def recording(self, *arguments):
        names.extend(step.name for step in self.plan.instructions())
        return run(self, *arguments)

    monkeypatch.setattr(Runner, "__call__", recording)
    return names
