"""gmm's activation, linear and the dense layers."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from grouped_gemm import Activation, autograd, gmm, linear, nn
from grouped_gemm.functional import resolve
from grouped_gemm.steps import _activation
from layer_support import ACTIVATIONS, SIZES, TRACED_GATE, swiglu
from support import (
    BF16,
    FP32,
    FP64,
    Target,
    assert_matches,
    assert_same,
    capture,
    each_backend,
    each_backend_and_type,
    each_device,
    on_hopper,
    opcheck,
    operands,
    reference_gmm,
    with_gradients,
)

each_activation = pytest.mark.parametrize(("activation", "meaning", "_"), ACTIVATIONS)
gelu_tanh = partial(F.gelu, approximate="tanh")


def assert_matches_with_and_without_gradients(ours, reference, inputs):
    """The two may take different paths."""
    assert_matches(ours, reference, inputs)

    def bare(function):
        return lambda *x: function(*(t.detach() for t in x)) + 0 * x[0].sum()

    assert_matches(bare(ours), bare(reference), inputs)


@each_backend_and_type
@each_activation
def test_gmm_with_an_activation(target, activation, meaning, _):
    def ours(a, b, bias=None):
        options = {"bias": bias, "activation": activation, "backend": target.backend}
        return gmm(a, b, target.sizes(SIZES), trans_b=True, **options)

    def reference(a, b, bias=None):
        y = meaning(reference_gmm(a, b, SIZES, "trans_b", bias))
        return F.pad(y[: sum(SIZES)], (0, 0, 0, 3))

    a, b = operands(target, "trans_b", SIZES, 72, 80, unused=3)
    # The cosine of a large product is small, and its error is not.
    inputs = [a, b / (32 if activation is torch.cos else 8), target.randn(len(SIZES), 80)]
    assert_matches_with_and_without_gradients(ours, reference, inputs)


def test_a_new_activation_that_moves_zero_leaves_unused_rows_zero(monkeypatch):
    monkeypatch.setitem(_activation._FUNCTIONS, "sigmoid", torch.sigmoid)
    a, b, activation = torch.randn(5, 8), torch.randn(1, 8, 8), Activation("sigmoid")
    expected = F.pad(torch.sigmoid(a[:3] @ b[0]), (0, 0, 0, 2))
    torch.testing.assert_close(gmm(a, b, torch.tensor([3]), activation=activation), expected)
    with pytest.raises(NotImplementedError, match="sigmoid"):
        gmm(a.requires_grad_(), b, torch.tensor([3]), activation=activation).sum().backward()


@each_backend
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "swiglu", torch.cos])
@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([0, 0], 8, 16), ([5, 9], 0, 16), ([5, 9], 8, 0), ([50, 9], 13, 22)]
)
def test_edge_activations_with_odd_shapes_and_unused_nans(target, activation, sizes, k, n):
    a, b = operands(target, "plain", sizes, k, n, unused=2)
    a[-2:] = math.nan
    ours = partial(
        gmm, batch_sizes=target.sizes(sizes), activation=activation, backend=target.backend
    )
    (out, grad_a, grad_b), _ = with_gradients(ours, [a, b])
    expected = resolve(activation)(reference_gmm(a, b, sizes))
    for actual in (out, ours(a, b)):
        torch.testing.assert_close(actual[:-2], expected[:-2], rtol=0.03, atol=0.03)
        assert not actual[-2:].any()
    assert grad_b.isfinite().all()
    assert not grad_a[-2:].any()


@each_backend
def test_an_activation_with_out_and_out_dtype(target):
    a, b = operands(target, "plain", SIZES, 16, 32)
    ours = partial(gmm, a, b, target.sizes(SIZES), activation="swiglu", backend=target.backend)
    out = torch.ones_like(ours())
    assert_same(ours(out=out, accumulate=True), 1 + ours())
    target.require("fp32 output")
    exact = swiglu(reference_gmm(a.float(), b.float(), SIZES))
    torch.testing.assert_close(ours(out_dtype=FP32), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu", "silu", "swiglu", Activation("silu", alpha=2)])
def test_gradgradcheck(activation):
    target = Target("torch", "cpu", FP64)
    a, b = (x.requires_grad_() for x in operands(target, "trans_b", [2, 0, 3], 3, 4, unused=1))
    sizes, bias = target.sizes([2, 0, 3]), target.randn(3, 4).requires_grad_()
    for function in (
        lambda a, b, bias: gmm(a, b, sizes, trans_b=True, bias=bias, activation=activation),
        lambda a, b, bias: linear(a, b[0], bias[0], activation=activation),
    ):
        assert torch.autograd.gradcheck(function, [a, b, bias])
        assert torch.autograd.gradgradcheck(function, [a, b, bias])


@each_device
@pytest.mark.parametrize("name", ["gelu", TRACED_GATE])
def test_opcheck(device, name, large):
    target, activation = Target(None, device, BF16), Activation(name)
    a, b, bias = (target.randn(*s).requires_grad_() for s in [(131, 16), (4, 16, 32), (4, 32)])
    opcheck(autograd.product, (a, b, bias, target.sizes(SIZES), *[None] * 6), activation=activation)
    weight, bias = (x.detach().requires_grad_() for x in (b[0].T, bias[0]))
    opcheck(autograd.product, (a, weight, bias, *[None] * 7), activation=activation, trans_b=True)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32, FP64])
@each_device
@each_activation
def test_linear_unforced(device, dtype, activation, meaning, _, large):
    target = Target(None, device, dtype)
    assert_matches_with_and_without_gradients(
        partial(linear, activation=activation),
        lambda *x: meaning(F.linear(*x)),
        [target.randn(3, 50, 72), target.randn(80, 72, scale=0.12), target.randn(80)],
    )


@each_backend
@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("leading", [(), (0,), (3, 17)])
@pytest.mark.parametrize("whole_bias", [False, True])
def test_linear_applies_its_steps_in_order(target, forced, leading, whole_bias):
    x, weight = target.randn(*leading, 24), target.randn(208, 24, scale=0.2)
    inputs = [x, weight, target.randn(*leading * whole_bias, 208), target.randn(*leading, 104)]

    def ours(x, weight, bias, residual, **options):
        options["backend"] = target.backend if forced else None
        return linear(x, weight, bias, activation="swiglu", residual=residual, **options)

    def gated(x, weight, bias):
        return swiglu(F.linear(x, weight) + bias if whole_bias else F.linear(x, weight, bias))

    if leading:  # one row has too few values to compare errors on
        assert_matches(ours, lambda *x: gated(*x[:3]) + x[3], inputs)
    bare = ours(*inputs[:3], None)
    torch.testing.assert_close(bare, gated(*inputs[:3]), rtol=0.05, atol=0.05)
    assert_same(ours(*inputs, multiply_residual=True), bare * inputs[3])
    assert_same(ours(*inputs, final_relu=True), F.relu(ours(*inputs)))


@on_hopper
@pytest.mark.parametrize(
    ("rows", "activation", "trains", "expected"),
    [
        (8192, "gelu", False, ["hopper.activate"]),
        (8192, "gelu_tanh", True, ["hopper.activate"]),
        (16, "gelu_tanh", False, ["torch.tuned_matmul"]),
        (16, "gelu", False, ["torch.multiply", "activate"]),
        (8192, None, False, []),
    ],
)
def test_which_kernel_linear_takes(target, rows, activation, trains, expected, steps):
    weight = target.randn(4096, 1024).requires_grad_(trains)
    linear(target.randn(rows, 1024), weight, target.randn(4096), activation=activation)
    assert steps == expected


def torch_twin(layer):
    twin = torch.nn.Sequential(
        torch.nn.Linear(24, 64), torch.nn.GELU("tanh"), torch.nn.Linear(64, 40)
    )
    state = {
        f"{name}{n}": getattr(twin[2 * n - 2], name) for name in ("weight", "bias") for n in (1, 2)
    }
    layer.load_state_dict(state)  # apex's names
    return twin.to(layer.weight1.device)


@each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_dense_layers_under_autocast_and_compile(device, compiled, large):
    first, second = (
        nn.FusedDenseGeluDense(24, 64, 40, device=device),
        nn.FusedDense(40, 8, device=device),
    )
    twin = torch.nn.Sequential(torch_twin(first), torch.nn.Linear(40, 8, device=device))
    second.load_state_dict(twin[1].state_dict())
    ours = torch.nn.Sequential(first, second)
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")

    def step(model, x):
        with torch.autocast(device, BF16):
            y = model(x)
        return [y, *torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()])]

    for rows in (50, 71):
        x = torch.randn(3, rows, 24, device=device, requires_grad=True)
        for actual, expected in zip(step(ours, x), step(twin, x), strict=True):
            assert actual.dtype == expected.dtype
            assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_dense_layers_without_biases():
    assert list(nn.FusedDense(3, 4, bias=False).state_dict()) == ["weight"]
    layer, x = nn.FusedDenseGeluDense(3, 4, 5, False), torch.randn(2, 3)
    assert_same(layer(x), gelu_tanh(x @ layer.weight1.T) @ layer.weight2.T)


@on_hopper
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_linear_replays_from_a_graph_and_keeps_nans(target, activation, large):
    x, weight, bias = target.randn(40, 64), target.randn(64, 64), target.randn(64)
    graph, replayed = capture(lambda: linear(x, weight, bias, activation=activation))
    x.normal_()[3, 0] = math.nan
    graph.replay()
    assert_same(replayed[4:], linear(x, weight, bias, activation=activation)[4:])
    assert replayed[3].isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(())}, r"x has shape \[\]"),
        ({"weight": torch.zeros(6, 5)}, r"weight has shape \[6, 5\]; expected \[N, K=4\]"),
        (
            {"weight": torch.zeros(5, 4), "activation": "swiglu"},
            "weight has N = 5; expected an even",
        ),
        ({"bias": torch.zeros(3, 6)}, r"bias has shape \[3, 6\]; expected \[rows=2, rows=3, N=6\]"),
        ({"residual": torch.zeros(2, 3, 6), "activation": "swiglu"}, "width=3"),
        ({"residual": torch.zeros(2, 3, 6).double()}, "residual is torch.float64"),
        ({"multiply_residual": True}, "residual is None"),
        ({"activation": "gelu_new"}, "activation is 'gelu_new'"),
        ({"backend": "hopper"}, "needs an NVIDIA GPU"),
    ],
)
def test_linear_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear(**{"x": torch.zeros(2, 3, 4), "weight": torch.zeros(6, 4)} | change)


def test_trans_a_takes_no_activation():
    with pytest.raises(ValueError, match="activation is given with trans_a"):
        gmm(torch.zeros(2, 3), torch.zeros(2, 3), torch.tensor([2]), True, activation="relu")
