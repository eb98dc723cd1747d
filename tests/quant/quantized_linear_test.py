"""linear over a QuantizedWeight: its fused ending, and its split of the depth."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import Activation, linear, quantize
from support import BF16, FP16, assert_accurate, assert_same, set_rule, targets

FORMATS = [
    ("int4", 32),
    ("int4", 128),
    ("int8", None),
    ("mxfp4", None),
    ("nvfp4", None),
    ("fp8", 128),
]
ACTIVATIONS = [
    None,
    Activation("gelu"),
    *(Activation("swiglu", order=x) for x in ("up_first", "interleaved")),
]


def by_torch(x, weight, bias, residual, activation=None, multiply_residual=False, final_relu=False):
    y = F.linear(x, weight) + (0 if bias is None else bias)
    y = activation(y) if activation else y
    if residual is not None:
        y = y * residual if multiply_residual else y + residual
    return y.relu() if final_relu else y


def assert_right(target, x, weight, bias, residual, **options):
    found = linear(x, weight, bias, residual=residual, backend=target.backend, **options)
    exact, torchs = (
        by_torch(
            x.to(dtype),
            weight.dequantize(dtype),
            *(t if t is None else t.to(dtype) for t in (bias, residual)),
            **options,
        )
        for dtype in (torch.float64, x.dtype)
    )
    assert_accurate(found, exact, torchs)


@targets(
    ("hopper", "cuda", BF16),
    ("hopper", "cuda", FP16),
    ("cutlass", "cuda", BF16),
    ("torch", "cpu", BF16),
)
@given(
    st.sampled_from([(1,), (2, 8), (150,), (0,)]),
    st.sampled_from([26, 96, 288]),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from([None, "row", "whole"]),
    st.sampled_from([None, "add", "multiply"]),
    st.booleans(),
)
def test_every_ending(target, steps, leading, n, activation, bias, residual, relu):
    weight, width = quantize(target.randn(n, 200, scale=0.07), "int8"), n
    width //= 1 + bool(activation and activation.gated)
    bias = bias and target.randn(*leading * (bias == "whole"), n)
    options = {
        "activation": activation,
        "multiply_residual": residual == "multiply",
        "final_relu": relu,
    }
    steps.clear()
    assert_right(
        target,
        target.randn(*leading, 200),
        weight,
        bias,
        residual and target.randn(*leading, width),
        **options,
    )
    if target.device == "cuda" and n != 26 and 0 not in leading:
        assert steps == [f"{target.backend}.quantized"]


@targets(("hopper", "cuda", BF16), ("hopper", "cuda", FP16))
@pytest.mark.parametrize(("format", "group_size"), FORMATS)
@pytest.mark.parametrize(("rows", "n", "k"), [(128, 520, 4096), (70, 24, 2912), (300, 256, 1056)])
def test_few_tiles_split_the_depth(target, format, group_size, rows, n, k, steps, monkeypatch):
    set_rule(monkeypatch, "depth_splits", lambda _, product: product.depth // 512)
    scales = 2 ** torch.linspace(-2, 0, k, device="cuda") * torch.rand(n, 1, device="cuda")
    weight = quantize(
        (target.randn(n, k, scale=k**-0.5) * scales).to(target.dtype), format, group_size
    )
    x, bias = target.randn(rows, k), target.randn(n)
    assert_right(target, x, weight, bias, None)
    assert steps == ["hopper.quantized", "hopper.add_splits"]
    assert_right(target, x, weight, bias, target.randn(rows, n // 2), activation=ACTIVATIONS[2])


def test_an_ending_has_gradients_where_a_transform_hides_the_need_and_compiles():
    weight, (x, bias, residual) = quantize(torch.randn(32, 32), "int8"), torch.randn(3, 2, 5, 32)
    options = {"activation": ACTIVATIONS[1], "multiply_residual": True, "final_relu": True}

    def ours(x, bias, residual):
        return linear(x, weight, bias, residual=residual, **options)

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(x, bias, residual), ours(x, bias, residual))
    leaves = [t.requires_grad_() for t in (x.clone(), bias.clone(), residual.clone())]
    gradients = partial(torch.autograd.grad, inputs=leaves)
    expected = gradients(by_torch(leaves[0], weight.dequantize(), *leaves[1:], **options).sum())
    torch.testing.assert_close(gradients(torch.vmap(ours)(*leaves).sum()), expected)
