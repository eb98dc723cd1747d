"""The short paths of gmm and the dense mlp do what the full ones do, or leave the call to them."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grouped_gemm import dispatch, gmm, mlp
from grouped_gemm.dispatch import dense_mlp
from grouped_gemm.functional import _dense_shortcut, _mlp, _shortcut
from layer_support import weights
from support import MODES, assert_same, each_mode, flags, on_hopper, operands

SIZES = [9, 0, 7]
CHANGES = {
    "none": lambda x: x,
    "fewer rows": lambda x: x[1:],
    "empty": lambda x: x[:0],
    "narrower": lambda x: x[..., :-8].contiguous(),
    "odd width": lambda x: x[..., :-1].contiguous(),
    "one more dimension": lambda x: x[None],
    "one less": lambda x: x[0],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed in memory": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "last two transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "fp16": torch.Tensor.half,
    "fp32": torch.Tensor.float,
    "fp64": torch.Tensor.double,
    "int32": torch.Tensor.int,
    "on the CPU": torch.Tensor.cpu,
    "a scalar": lambda x: x.flatten()[0],
    "a list": torch.Tensor.tolist,
    "missing": lambda x: None,
}


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError) as error:
        return repr(error)


@on_hopper
@each_mode
def test_a_plain_call_takes_it(target, mode):
    inputs = *operands(target, mode, SIZES, 16, 24), target.sizes(SIZES)
    with mock.patch.object(dispatch, "run", side_effect=AssertionError):
        result = gmm(*inputs, **flags(mode))
    assert_same([result], [gmm(*inputs, **flags(mode), backend="hopper")])


@on_hopper
@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=60)
@given(st.data())
def test_it_changes_no_result_and_no_error(target, change, data):
    mode, n = data.draw(st.sampled_from(MODES)), data.draw(st.sampled_from([16, 20]))
    inputs = [*operands(target, mode, SIZES, 16, n, 1), target.sizes(SIZES)]
    changed = data.draw(st.integers(0, 2))
    inputs[changed] = CHANGES[change](inputs[changed])
    if change == "empty" and changed == 0:  # sizes past the rows would stop the kernel
        inputs[2].zero_()
    options = flags(mode) | data.draw(st.sampled_from([{}, {}, {"trans_b": True}]))

    result = outcome(gmm, *inputs, **options)
    with mock.patch.object(_shortcut, "product", return_value=None):
        expected = outcome(gmm, *inputs, **options)
    if isinstance(expected, str):
        assert result == expected
    else:
        assert_same([result], [expected])
        assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())


@on_hopper
def test_autocast_and_the_environment_still_choose(target, monkeypatch):
    inputs = *operands(target, "plain", SIZES, 16, 24), target.sizes(SIZES)
    with torch.autocast("cuda", torch.float16):
        assert gmm(*inputs).dtype == torch.float16
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "cutlass")
    with mock.patch.object(dispatch.BACKENDS["hopper"], "launch", side_effect=AssertionError):
        gmm(*inputs)


each_autocast = pytest.mark.parametrize("autocast", [None, torch.float16])


def dense_inputs(target, activation, leading=(5,)):
    ratio = 2 if activation == "swiglu" else 1
    return [target.randn(*leading, 24), *weights(target, ratio, (), 24, 16)]


def dense_step(inputs, activation, autocast=None):
    """The result, and the gradients of those inputs that can have one."""
    leaves = [x.requires_grad_() for x in inputs if torch.is_tensor(x) and x.is_floating_point()]
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        y = mlp(*inputs[:3], up_bias=inputs[3], down_bias=inputs[4], activation=activation)
    return [y, *torch.autograd.grad(y, leaves, y.detach())]


@on_hopper
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
@each_autocast
def test_a_plain_dense_step_takes_it(target, activation, leading, autocast, large):
    inputs = [x.float() if autocast else x for x in dense_inputs(target, activation, leading)]
    with mock.patch.object(_mlp, "check_mlp", side_effect=AssertionError):
        results = dense_step(inputs, activation, autocast)
    with mock.patch.object(_dense_shortcut, "mlp", return_value=None):
        assert_same(results, dense_step(inputs, activation, autocast))
    assert [x.dtype for x in results] == [autocast or target.dtype] + [inputs[0].dtype] * 5


@on_hopper
@pytest.mark.parametrize("change", CHANGES)
@each_autocast
def test_it_changes_no_dense_step_and_no_error(target, change, autocast, large):
    for activation, changed, biased in itertools.product(["gelu", "swiglu"], range(5), [1, 0]):
        inputs = dense_inputs(target, activation)
        inputs[changed] = CHANGES[change](inputs[changed])
        inputs[4] = inputs[4] if biased else None
        results = outcome(dense_step, inputs, activation, autocast)
        with mock.patch.object(_dense_shortcut, "mlp", return_value=None):
            expected = outcome(dense_step, inputs, activation, autocast)
        if isinstance(expected, str):
            assert results == expected
        else:
            assert_same(results, expected)


@on_hopper
def test_the_environment_still_chooses_for_a_dense_step(target, large, monkeypatch):
    inputs = dense_inputs(target, "gelu")
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", "cutlass")
    with mock.patch.object(dense_mlp, "forward", side_effect=AssertionError):
        dense_step(inputs, "gelu")
