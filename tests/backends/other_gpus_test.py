"""What other GPUs run, forced on the one that is here."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import gmm, mlp, moe, runtime
from layer_support import reference_mlp, reference_moe, routing, weights
from support import (
    BF16,
    FP16,
    FP32,
    MODES,
    Target,
    assert_matches,
    assert_same,
    capture,
    flags,
    no_synchronisation,
    operands,
    reference_gmm,
    with_gradients,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def pretend(monkeypatch):
    """Makes the plans of that architecture. The build has the PTX of the kernel for sm_75."""
    machine = runtime.machine
    return lambda sm: monkeypatch.setattr(
        runtime, "machine", lambda device: machine(device)._replace(sm=min(sm, machine(device).sm))
    )


@pytest.mark.parametrize("dtype", [FP16, FP32])
@given(
    st.lists(st.sampled_from([0, 1, 129]) | st.integers(0, 300), min_size=1, max_size=4),
    st.sampled_from([0, 5, 72, 200]),
    st.sampled_from([3, 40, 264]),
    st.sampled_from(MODES),
)
def test_a_t4s_products(pretend, steps, dtype, sizes, k, n, mode):
    pretend(75)
    target = Target(None, "cuda", dtype)
    inputs = [*operands(target, mode, sizes, k, n, unused=3)]
    # In fp32 a bias's gradient is a sum in order, which the contract excepts.
    inputs += [target.randn(len(sizes), n)] * (mode != "trans_a" and dtype == FP16)
    assert_matches(
        lambda a, b, bias=None: gmm(a, b, target.sizes(sizes), bias=bias, **flags(mode)),
        lambda a, b, bias=None: reference_gmm(a, b, sizes, mode, bias),
        inputs,
    )
    assert "cutlass.product" in steps


@pytest.mark.parametrize(("sm", "dtype"), [(75, FP16), (75, FP32), (90, FP32)])
def test_the_layer_keeps_its_sizes_on_the_gpu(pretend, sm, dtype):
    pretend(sm)
    target = Target(None, "cuda", dtype)
    ids, w = routing(target, 300, 2)
    inputs = [target.randn(300, 72), w, *weights(target)[:2]]

    def ours(x, *rest):
        return moe(x, ids, *rest)

    assert_matches(ours, lambda x, *rest: reference_moe(x, ids, *rest), inputs)
    step = partial(with_gradients, ours, inputs, target.randn(300, 72))
    graph, (replayed, _) = capture(step)
    ids.fill_(1)
    graph.replay()
    with no_synchronisation():
        expected, _ = step()
    assert_same(replayed, expected)


@pytest.mark.parametrize("mode", MODES)
def test_fp32_obeys_the_tf32_setting(mode, monkeypatch):
    target, sizes, errors = Target("cutlass", "cuda", FP32), [300, 0, 1, 211], []
    a, b = operands(target, mode, sizes, 520, 264, unused=2)
    exact = reference_gmm(a.double(), b.double(), sizes, mode)
    a[-2:] = math.nan
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        errors.append((gmm(a, b, target.sizes(sizes), **flags(mode)) - exact).norm() / exact.norm())
    assert errors[0] < 1e-6
    assert 1e-4 < errors[1] < 6e-4


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("rows", [16, 203, 4099])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dense_mlp_trains_by_the_librarys_epilogues(
    pretend, steps, dtype, rows, biased, transposed
):
    pretend(80)
    target = Target(None, "cuda", dtype)
    up, down, *biases = weights(target, 1, (), hidden=136, intermediate=200)
    up, down = (x.T.contiguous().T if transposed else x for x in (up, down))

    def ours(x, up, down, up_bias=None, down_bias=None):
        return mlp(x, up, down, up_bias=up_bias, down_bias=down_bias, activation="gelu_tanh")

    reference = partial(reference_mlp, activation=partial(F.gelu, approximate="tanh"))
    assert_matches(ours, reference, [target.randn(rows, 136), up, down, *biases * biased])
    assert set(steps) == {"blaslt.matmul", "torch.multiply", "torch.outer"}
