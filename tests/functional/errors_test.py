"""Bad input, and the choice of back end."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from grouped_gemm import Activation, gmm, mlp, moe, nn
from support import BF16, FP64, KERNELS_HERE, each_backend, operands, python

zeros = torch.zeros


def refused(function, good, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**good | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is a list; expected a tensor"),
        ({"b": None}, TypeError, "b is a NoneType; expected a tensor"),
        ({"a": zeros(6, 4).int()}, TypeError, "a is torch.int32; expected torch.bfloat16 or"),
        ({"a": zeros(6, 4).to_sparse()}, TypeError, "a has layout torch.sparse_coo"),
        ({"b": zeros(2, 4, 5).half()}, TypeError, "b is torch.float16; expected torch.float32"),
        ({"b": zeros(2, 4, 5, device="meta")}, ValueError, "b is on meta; expected cpu"),
        ({"a": zeros(1, 1, 6, 4)}, ValueError, "a has shape [1, 1, 6, 4]; expected [M, K]"),
        (
            {"a": zeros(1, 6, 4)},
            ValueError,
            "a has shape [1, 6, 4]; expected [E=2, capacity, width]",
        ),
        ({"a": zeros(1, 4).expand(2**30 + 1, 4)}, ValueError, "expected at most 1073741824"),
        ({"b": zeros(2, 5, 4)}, ValueError, "b has shape [2, 5, 4]; expected [E, K=4, N]"),
        ({"trans_b": True}, ValueError, "expected [E, N, K=4]"),
        ({"trans_a": True}, ValueError, "expected [M=6, N]"),
        ({"trans_a": True, "trans_b": True}, ValueError, "trans_a and trans_b are both True"),
        ({"b": zeros(65_537, 4, 0)}, ValueError, "b has E = 65537; expected at most 65536"),
        ({"batch_sizes": [2, 4]}, TypeError, "batch_sizes is a list"),
        ({"batch_sizes": zeros(2)}, TypeError, "expected torch.int32 or torch.int64"),
        ({"batch_sizes": zeros(3).int()}, ValueError, "batch_sizes has shape [3]; expected [E=2]"),
        ({"batch_sizes": zeros(2, device="meta").int()}, ValueError, "batch_sizes is on meta"),
        ({"bias": zeros(5)}, ValueError, "bias has shape [5]; expected [E=2, N=5]"),
        ({"bias": zeros(2, 5), "b": zeros(6, 5), "trans_a": True}, ValueError, "bias is given"),
        ({"out_dtype": BF16}, TypeError, "out_dtype is torch.bfloat16; expected torch.float32"),
        ({"out": zeros(6, 5, dtype=FP64)}, TypeError, "out is torch.float64"),
        ({"out": zeros(5, 5)}, ValueError, "out has shape [5, 5]; expected [M=6, N=5]"),
        ({"out": zeros(1, 5).expand(6, 5)}, ValueError, "out has strides (0, 1)"),
        ({"out": zeros(6, 5), "a": zeros(6, 4).requires_grad_()}, ValueError, "a requires grad"),
        ({"accumulate": True}, ValueError, "accumulate is True, but out is None"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'; expected one of hopper"),
        ({"backend": "hopper"}, ValueError, "it needs an NVIDIA GPU, and the device is cpu"),
    ],
)
def test_gmm_refuses(change, error, message):
    good = {"a": zeros(6, 4), "b": zeros(2, 4, 5), "batch_sizes": torch.tensor([2, 4])}
    refused(gmm, good, change, error, message)


WEIGHTS = {"x": zeros(6, 4), "up": zeros(2, 10, 4), "down": zeros(2, 4, 5)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"up": zeros(2, 5, 4)}, ValueError, "up has shape [2, 5, 4]; expected [E=2, 2I=10, H=4]"),
        ({"activation": "relu"}, ValueError, "expected [E=2, I=5, H=4]"),
        ({"down": zeros(2, 5, 4)}, ValueError, "down has shape [2, 5, 4]; expected [E, H=4, I]"),
        ({"batch_sizes": None}, ValueError, "expected [out, I]"),
        ({"x": zeros(1, 2, 3, 4)}, ValueError, "x has shape [1, 2, 3, 4]; expected [M, H]"),
        ({"up_bias": zeros(2, 5)}, ValueError, "up_bias has shape [2, 5]"),
        ({"down_bias": zeros(2, 4).half()}, TypeError, "down_bias is torch.float16"),
        ({"row_weights": zeros(6, 1)}, ValueError, "row_weights has shape [6, 1]"),
        ({"row_weights": zeros(6).half()}, TypeError, "row_weights is torch.float16"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'; expected one of relu"),
        ({"activation": None}, TypeError, "activation is a NoneType"),
        ({"activation": torch.tanh}, ValueError, "activation returned width 10"),
    ],
)
def test_mlp_refuses(change, error, message):
    refused(mlp, WEIGHTS | {"batch_sizes": torch.tensor([2, 4])}, change, error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": zeros(6, 2)}, TypeError, "expert_ids is torch.float32"),
        ({"expert_ids": zeros(5, 2).int()}, ValueError, "expected [tokens=6, top_k]"),
        ({"expert_weights": zeros(6, 3)}, ValueError, "expected [tokens=6, top_k=2]"),
        ({"expert_ids": zeros(6, 2).int() + 3}, ValueError, "expert_ids has 3; expected 0 to 1"),
        ({"expert_ids": zeros(6, 2).int() - 2}, ValueError, "expert_ids has -2"),
        ({"expert_ids": zeros(6, 2).long() + 2**32}, ValueError, "expert_ids has 4294967296"),
    ],
)
def test_moe_refuses(change, error, message):
    good = WEIGHTS | {"expert_ids": zeros(6, 2).int(), "expert_weights": zeros(6, 2)}
    refused(moe, good, change, error, message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Activation("swiglu", order="last"), "order is 'last'"),
        (lambda: Activation("swiglu", limit=-1), "limit is -1"),
        (lambda: Activation("geglu", alpha=2), "geglu has none"),
        (lambda: Activation("relu", limit=7), "relu has no gate"),
        (lambda: nn.MoE(4, 4, 2, 3), "top_k is 3; expected 1 to num_experts = 2"),
        (lambda: nn.MoE(4, -4, 2, 1), "intermediate is -4"),
        (lambda: nn.MoE(4, 4, 2, 1, score="tanh"), "score is 'tanh'"),
        (lambda: nn.MoE(4, 4, 2, 1, gated=False), "gated is False"),
        (lambda: nn.MoE(4, 4, 2, 1)(zeros(3, 5)), "x has shape [3, 5]; expected [..., H=4]"),
    ],
)
def test_options_are_checked(make, message):
    refused(make, {}, {}, ValueError, message)


BAD_SIZES = [
    ([7, -1], "batch_sizes[1] is -1; expected 0 or more"),
    ([4, 3], "batch_sizes sum to 7; expected at most the 6 rows"),
    ([2**32 + 1, 0], "batch_sizes sum to 4294967297"),
]


@each_backend
@pytest.mark.parametrize(("sizes", "message"), BAD_SIZES)
@pytest.mark.parametrize("blocking", [False, True])
def test_bad_sizes_are_named_and_leave_out_alone(target, sizes, message, blocking, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", str(int(blocking)))
    a, b = operands(target, "plain", [2, 4], 8, 8)
    sizes = target.sizes(sizes) if blocking else torch.tensor(sizes)
    out = torch.ones_like(a)
    with pytest.raises(ValueError, match=re.escape(message)):
        gmm(a, b, sizes, out=out, backend=target.backend)
    assert (out == 1).all()


@pytest.mark.gpu
def test_bad_values_on_the_gpu_stop_the_kernel():
    """Each in a process of its own, since a stopped kernel ends the CUDA context."""
    script = """
import torch, grouped_gemm
torch.set_default_device("cuda")
a, b = torch.ones(6, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
try:
    {call}
    torch.cuda.synchronize()
except RuntimeError as error:
    print("stopped" if "CUDA" in str(error) or "launch" in str(error) else error)
else:
    print("ran")
"""
    expected = {"grouped_gemm.gmm(a, b, torch.tensor([2, 4]))": "ran"}
    for backend in KERNELS_HERE:
        for values, _ in BAD_SIZES:
            expected[f"grouped_gemm.gmm(a, b, torch.tensor({values}), backend={backend!r})"] = (
                "stopped"
            )
    for starts in ([0, 1], [0, 3]):  # groups that overlap, and one past the end
        expected[f"grouped_gemm.gmm(a, b, torch.tensor([2, 4]), starts=torch.tensor({starts}))"] = (
            "stopped"
        )
    expected["grouped_gemm.gmm(a.view(2, 3, 8), b, torch.tensor([2, 4]))"] = "stopped"
    for slots in (1, 400, 90_000):  # each of the three sorts
        ids = f"torch.full((6, {slots}), 3)"
        expected[f"grouped_gemm.moe(a, {ids}, {ids}.float(), b, b, activation='relu')"] = "stopped"
    ids = "torch.full((1, 2), 3)"  # and the kernels for few slots
    expected[f"grouped_gemm.moe(a[:1], {ids}, {ids}.float(), b, b, activation='relu')"] = "stopped"
    env = os.environ | {"CUDA_LAUNCH_BLOCKING": "0"}
    with ThreadPoolExecutor() as pool:
        runs = pool.map(
            lambda c: python("-c", script.format(call=c), env=env, timeout=90), expected
        )
    outputs = dict(zip(expected, (run.stdout for run in runs), strict=True))
    for call, output in outputs.items():
        assert "moe" not in call or "expert_ids has 3; expected 0 to 1, or -1 or 2" in output
        assert "cutlass" not in call or "batch_sizes has a negative size, or sums to" in output
    ends = {call: re.findall("^(?:ran|stopped)$", out, re.M) for call, out in outputs.items()}
    assert {call: "".join(found) for call, found in ends.items()} == expected


def test_the_environment_forces_a_backend_unless_the_argument_does(monkeypatch):
    good = {"a": zeros(6, 4), "b": zeros(2, 4, 5), "batch_sizes": torch.tensor([2, 4])}
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "hopper")
    refused(gmm, good, {}, ValueError, "backend 'hopper' cannot run this")
    assert gmm(**good, backend="torch").shape == (6, 5)
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "fast")
    refused(gmm, good, {}, ValueError, "GROUPED_GEMM_BACKEND is 'fast'")
