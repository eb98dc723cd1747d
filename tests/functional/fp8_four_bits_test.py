"""precision="fp8" over four-bit weights."""

from functools import partial

import pytest
import torch

from grouped_gemm import QuantizedWeight, gmm, moe, quantize
from layer_support import E, reference_moe, routing, weights
from support import BF16, FP16, FP32, assert_same, reference_gmm, targets, with_gradients

each_backend = targets(("hopper", "cuda", BF16), ("hopper", "cuda", FP16), ("torch", "cpu", BF16))
SCHEMES = {
    "int4": ("int4", 128, True),
    "int4 by channel": ("int4", None, False),
    "int4 by 32": ("int4", 32, False),
    "int4 by 64": ("int4", 64, True),
    "mxfp4": ("mxfp4", None, True),
    "nvfp4": ("nvfp4", None, True),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def packed(weight, scheme):
    format, group_size, symmetric = SCHEMES[scheme]
    return quantize(weight, format, group_size, symmetric=symmetric)


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.double().norm()).item()


@each_backend
@each_scheme
@pytest.mark.parametrize("sizes", [[3, 0, 20], [64, 1, 33], [96, 128, 160], [192, 224, 700]])
@pytest.mark.parametrize(("n", "k"), [(40, 200), (272, 704)])
def test_a_product_keeps_the_weights_that_fp8_holds(target, scheme, sizes, n, k):
    """FP8 holds these rows. Scales of other ratios than powers of two round a weight by 1/16."""
    a = target.randn(sum(sizes), k).to(torch.float8_e4m3fn).to(target.dtype)
    spread = 2 ** (3 * torch.rand(3, n, k // 8, 1, device=target.device))
    b = packed((target.randn(3, n, k // 8, 8, scale=0.1) * spread).flatten(2), scheme)
    run = partial(gmm, a, b, target.sizes(sizes), trans_b=True, precision="fp8", out_dtype=FP32)
    y = run(backend=target.backend)
    exact = reference_gmm(a.double(), b.dequantize(FP32).double(), sizes, "trans_b")
    is_exact = scheme in ("int4", "int4 by channel", "mxfp4")
    assert error(y, exact) < (0.001 if is_exact else 0.03)
    assert error(y, run(backend="torch")) < (0.001 if is_exact else 0.008)


@each_backend
@each_scheme
@pytest.mark.parametrize("tokens", [1, 40, 500])
def test_the_layer_is_within_eight_percent(target, scheme, tokens):
    stacks = [packed(x, scheme) for x in weights(target, hidden=264, intermediate=192)[:2]]
    x, (ids, w) = target.randn(tokens, 264), routing(target, tokens, 2)
    ids %= E
    plain = [each.dequantize(FP32).double() for each in stacks]
    exact, grad = with_gradients(lambda x: reference_moe(x, ids, w.double(), *plain), [x.double()])
    ours = partial(moe, expert_ids=ids, expert_weights=w, up=stacks[0], down=stacks[1])
    assert 0.02 < error(ours(x, precision="fp8"), exact[0]) < 0.08
    found = with_gradients(partial(ours, precision="fp8"), [x], grad)[0]
    assert max(map(error, found, exact)) < 0.08


@each_backend
@each_scheme
def test_groups_of_zeros_and_far_smaller_ones_give_no_nan(target, scheme):
    b = torch.zeros(1, 32, 384, device=target.device)
    b[:, 1, 5], b[:, 1, 100], b[:, 2, 200] = 3, 3 * 2.0**-30, 3
    a, b = torch.ones(50, 384, device=target.device, dtype=target.dtype), packed(b, scheme)
    y = gmm(a, b, target.sizes([50]), trans_b=True, precision="fp8", backend=target.backend)
    torch.testing.assert_close(y, b.dequantize(FP32).sum(-1).expand(50, -1).to(y.dtype))


@each_backend
@pytest.mark.parametrize("spans", [1, 2])
def test_rows_that_arrive_in_fp8_are_not_rounded_again(target, spans):
    a, scales = target.randn(70, 256).to(torch.float8_e4m3fn), 1 + target.randn(70, spans).abs()
    b = packed(target.randn(1, 32, 256), "int4")
    y = gmm(a, b, target.sizes([70]), trans_b=True, a_scales=scales, precision="fp8")
    rows = a.double() * scales.double().repeat_interleave(256 // spans, 1)
    assert error(y, rows @ b.dequantize(FP32)[0].double().T) < 0.005


def test_columns_out_of_order_are_refused():
    index = torch.arange(64) % 2
    b = QuantizedWeight(
        torch.ones(1, 16, 64, dtype=torch.int8),
        torch.ones(1, 16, 2),
        format="int4",
        group_size=32,
        group_index=index[None],
    )
    run = partial(gmm, torch.ones(1, 64), b, torch.tensor([1]), trans_b=True)
    assert_same(run(), torch.full((1, 16), 64.0))
    with pytest.raises(ValueError, match="b's columns are out of order"):
        run(precision="fp8")
