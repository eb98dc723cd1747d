"""The names of the older grouped_gemm packages, reached as their users reach them."""

import pytest
import torch

import grouped_gemm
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
