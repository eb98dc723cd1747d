"""The back ends under test, and the references that they are held to."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from grouped_gemm import plan
from grouped_gemm.backends import rules

ROOT = Path(__file__).resolve().parent.parent
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
MODES = ["plain", "trans_b", "trans_a"]
CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
# What the docs say that a back end lacks. Any other refusal fails its test.
LACKS = {"grouped_mm": ("fp32 output", "1,024 experts")}
BIAS_APART = False  # conftest.py sets it for each test


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def randn(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def has(self, feature):
        return feature not in LACKS.get(self.backend, ())

    def require(self, feature):
        if not self.has(feature):
            pytest.skip(f"{self.backend} has no {feature}")

    def sizes(self, values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=self.device)


def _runs_here(backend, dtype=BF16):
    """By the hardware alone, so that a kernel that is missing from the build fails its tests."""
    if torch.version.hip:
        return backend == "torch" or (backend == "blaslt" and dtype != FP64)
    if backend == "blaslt" and dtype == BF16:
        return CAPABILITY >= (8, 0)
    if backend == "cutlass" and CAPABILITY == (7, 5):
        return dtype != BF16
    majors = {"hopper": [9], "grouped_mm": [9, 10], "cutlass": range(8, 99)}
    if backend == "grouped_mm" and torch.__version__ < "2.9":
        return False
    return backend not in majors or CAPABILITY[0] in majors[backend]


def _param(backend, device, dtype):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if marks and CAPABILITY and not _runs_here(backend, dtype):
        marks.append(pytest.mark.skip(reason=f"{backend} does not run on this GPU"))
    name = f"{backend}-{device}-{str(dtype).removeprefix('torch.')}"
    return pytest.param(Target(backend, device, dtype), marks=marks, id=name)


def targets(*triples):
    return pytest.mark.parametrize("target", [_param(*triple) for triple in triples])


_KERNELS = [(name, "cuda", BF16) for name in ("hopper", "cutlass", "grouped_mm")]
_GPU = [*_KERNELS, ("blaslt", "cuda", BF16), ("torch", "cuda", BF16)]
_HALF = [*_GPU, ("torch", "cpu", BF16)]
_OTHER_TYPES = [
    *((name, "cuda", FP16) for name in ("hopper", "cutlass", "blaslt")),
    *(("blaslt", "cuda", dtype) for dtype in (FP32, FP64)),
    ("cutlass", "cuda", FP32),
    ("torch", "cuda", FP32),
    *(("torch", "cpu", dtype) for dtype in (FP16, FP32, FP64)),
]
on_hopper_in_both_types = targets(("hopper", "cuda", BF16), ("hopper", "cuda", FP16))
each_routing = targets(
    *(("cutlass", "cuda", dtype) for dtype in (BF16, FP16, FP32, FP64)),
    ("torch", "cuda", BF16),
    ("torch", "cpu", BF16),
    ("torch", "cpu", FP64),
)
KERNELS_HERE = [name for name, *_ in _KERNELS if CAPABILITY and _runs_here(name)]
on_hopper = targets(("hopper", "cuda", BF16))
each_kernel = targets(*_KERNELS)  # the back ends that read sizes on the GPU
each_gpu_backend = targets(*_GPU)
each_backend = targets(*_HALF)
each_backend_and_type = targets(*_HALF, *_OTHER_TYPES)
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
each_mode = pytest.mark.parametrize("mode", MODES)


def flags(mode):
    return {"trans_a": mode == "trans_a", "trans_b": mode == "trans_b"}


def operands(target, mode, sizes, k, n, unused=0):
    rows, experts = sum(sizes) + unused, len(sizes)
    shape = {"plain": (experts, k, n), "trans_b": (experts, n, k), "trans_a": (rows, n)}[mode]
    return target.randn(rows, k), target.randn(*shape)


def reference_gmm(a, b, sizes, mode="plain", bias=None):
    """In torch's own differentiable ops."""
    used = sum(sizes)
    groups = a[:used].split(sizes)
    if mode == "trans_a":
        return torch.stack([x.T @ y for x, y in zip(groups, b[:used].split(sizes), strict=True)])
    weights = (b.mT if mode == "trans_b" else b).unbind()
    if bias is None:
        parts = [x @ w for x, w in zip(groups, weights, strict=True)]
    else:
        parts = [torch.addmm(c, x, w) for x, w, c in zip(groups, weights, bias, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - used, weights[0].shape[1])])


def assert_accurate(actual, exact, torchs, what="result"):
    """`actual` is within twice torch's error of `exact`, give or take a last rounding."""
    assert (actual.shape, actual.dtype) == (torchs.shape, torchs.dtype), what
    if actual.numel() == 0:
        return
    roundings = 0.5 if actual.element_size() == 2 else 8
    floor = roundings * torch.finfo(actual.dtype).eps * exact.abs().max().item()
    error, allowed = ((x.double() - exact).abs().max().item() for x in (actual, torchs))
    # The largest error hangs on one element's last rounding, so a better whole may have that too.
    better = (actual.double() - exact).norm() < (torchs.double() - exact).norm()
    limit = 2 * allowed + floor if better else max(2 * allowed, floor)
    assert error <= limit, f"{what} is off by {error}; torch by {allowed}"


def with_gradients(function, inputs, grad=None):
    """The output, each input's gradient, and the output's gradient that was used."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    grad = torch.randn_like(out) if grad is None else grad.to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad, materialize_grads=True)], grad


def assert_matches(ours, reference, inputs):
    """Holds the value and every gradient to the reference, run in fp64."""
    actual, grad = with_gradients(ours, inputs)
    exact, _ = with_gradients(reference, [x.double() for x in inputs], grad)
    torchs, _ = with_gradients(reference, inputs, grad)
    if BIAS_APART:  # either of torch's two ways may have the larger error
        with _bias_apart():
            apart, _ = with_gradients(reference, inputs, grad)
        torchs = list(map(_further, exact, torchs, apart))
    for index, triple in enumerate(zip(actual, exact, torchs, strict=True)):
        assert_accurate(*triple, what=f"the gradient of input {index - 1}" if index else "result")


def _further(exact, *results):
    return max(results, key=lambda x: (x - exact).abs().max() if x.numel() else 0)


@contextlib.contextmanager
def _bias_apart():
    def linear(x, weight, bias=None):
        return x @ weight.mT if bias is None else x @ weight.mT + bias

    with (
        mock.patch.object(torch, "addmm", lambda bias, a, b: a @ b + bias),
        mock.patch.object(torch.nn.functional, "linear", linear),
    ):
        yield


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def poison_free_memory():
    """Leaves NaN in free blocks of both of the CUDA allocator's pools."""
    sizes = [2**28] + [2**20] * 16 + [2**14] * 16 + [2**9] * 16
    blocks = [torch.full((size // 2,), math.nan, dtype=BF16, device="cuda") for size in sizes]
    del blocks


@contextlib.contextmanager
def no_synchronisation(device="cuda"):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def saving_in_another_layout():
    """Autograd then gives each saved tensor back strided, and off its alignment."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: torch.stack([x, x], -1)[..., 1], lambda x: x
    )


def capture(function):
    """A CUDA graph of `function`, and the result that its replays write."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def set_rule(monkeypatch, name, value):
    """Overrides a threshold, or a rule within the very function that the kernels' records hold."""
    if callable(value):
        rule = getattr(rules, name)
        monkeypatch.setattr(rule, "__code__", (lambda *given, new: new(*given)).__code__)
        monkeypatch.setattr(rule, "__kwdefaults__", {"new": value})
    else:
        monkeypatch.setattr(rules, name, value)
    plan.clear()


def gather_everywhere(monkeypatch, in_load):
    set_rule(monkeypatch, "against_gathering", lambda *_: None if in_load else "the test says so")


def opcheck(op, tensors, rows=None, **options):
    encoded = op.encode(op.schedule.options(**options))
    torch.library.opcheck(op.op, (*tensors, *encoded, True, rows, 0))


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def torchrun(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    launch += ["--nproc-per-node", ranks, "tests/run_rank.py"]
    run = python(*launch, *arguments, env=env, timeout=240)
    assert run.returncode == 0, run.stderr
    return run.stdout
