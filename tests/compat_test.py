"""The names of the older grouped_gemm packages, reached as their users reach them."""

import pytest
import torch
from torch.nn import functional as F

import grouped_gemm
import grouped_gemm_backend
from support import (
    assert_matches,
    assert_same,
    each_backend,
    each_mode,
    flags,
    operands,
    reference_gmm,
)

SIZES = [5, 0, 12]


@pytest.fixture(autouse=True)
def forced(clean_slate, target, monkeypatch):
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", target.backend)


@each_backend
@pytest.mark.parametrize("function", [grouped_gemm.ops.gmm, grouped_gemm.ops.GroupedGemm.apply])
@pytest.mark.parametrize("mode", ["plain", "trans_b"])
def test_the_fourth_argument_of_ops_is_trans_b(target, function, mode):
    assert_matches(
        lambda a, b: function(a, b, torch.tensor(SIZES), mode == "trans_b"),
        lambda a, b: reference_gmm(a, b, SIZES, mode),
        operands(target, mode, SIZES, 16, 16),
    )


@each_backend
@each_mode
def test_backend_gmm_has_no_autograd_and_writes_c_or_refuses(target, mode):
    a, b = (x.requires_grad_() for x in operands(target, mode, SIZES, 16, 24))
    arguments = (a, b, torch.tensor(SIZES), *flags(mode).values())
    result = grouped_gemm.backend.gmm(*arguments)
    assert not result.requires_grad
    assert_same(result, grouped_gemm.gmm(*arguments))

    c = torch.empty_like(result)
    assert grouped_gemm.ops.backend.gmm(*arguments, c=c) is c
    assert_same(c, result)
    with pytest.raises(ValueError, match="has shape"):
        grouped_gemm.backend.gmm(*arguments, c[1:])


@each_backend
@each_mode
def test_the_compiled_modules_gmm_takes_c_third(target, mode):
    a, b = operands(target, mode, SIZES, 16, 24)
    rest = torch.tensor(SIZES), *flags(mode).values()
    expected = grouped_gemm.gmm(a, b, *rest)
    grouped_gemm_backend.gmm(a, b, c := torch.empty_like(expected), *rest)
    assert_same(c, expected)
    with pytest.raises(TypeError, match="c is None"):
        grouped_gemm_backend.gmm(a, b, None, *rest)


@each_backend
def test_the_compiled_modules_permutation_and_back(target):
    x, ids = target.randn(9, 16), torch.randint(4, (9, 2), device=target.device).int()
    rows, row_map, _ = grouped_gemm_backend.permute(x, ids, -1, [], 18)
    halves = torch.full((9, 2), 0.5, device=target.device)
    assert_same(grouped_gemm_backend.unpermute(rows, row_map, halves, 9, 2), x)


@each_backend
def test_apexs_functions(target):
    x, bias1, bias2 = target.randn(3, 5, 16), target.randn(24), target.randn(8)
    weight1, weight2 = target.randn(24, 16, scale=0.25), target.randn(8, 24, scale=0.2)

    def both(x, weight1, bias1, weight2, bias2):
        return F.linear(F.gelu(F.linear(x, weight1, bias1), approximate="tanh"), weight2, bias2)

    assert_matches(grouped_gemm.nn.fused_dense_function, F.linear, [x, weight1, bias1])
    assert_matches(grouped_gemm.nn.dense_no_bias_function, F.linear, [x, weight1])
    inputs = [x, weight1, bias1, weight2, bias2]
    assert_matches(grouped_gemm.nn.fused_dense_gelu_dense_function, both, inputs)
