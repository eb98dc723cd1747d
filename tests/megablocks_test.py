"""megablocks_ops."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import megablocks_ops as ops
from support import assert_same, each_device, no_synchronisation

INTEGERS = [torch.int16, torch.int32, torch.int64]
pytestmark = each_device


@settings(max_examples=20)
@given(st.sampled_from(INTEGERS), st.lists(st.integers(-32768, 32767), max_size=60), st.data())
def test_sort(device, dtype, values, data):
    bits = torch.iinfo(dtype).bits
    end_bit = data.draw(st.sampled_from([0, 1, 3, 15, 16, bits - 1, bits]))
    x = torch.tensor(values, dtype=dtype, device=device)
    out, iota = torch.empty_like(x), torch.empty_like(x)
    ops.sort(x, end_bit, out, iota)
    keys = values if end_bit == bits else [value % 2**end_bit for value in values]
    order = sorted(range(len(values)), key=keys.__getitem__)
    assert (iota.tolist(), out.tolist()) == (order, [values[i] for i in order])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_histogram_and_cumsums(device, dtype):
    x = torch.tensor([[2, 0, 2, -1, 3], [1, 1, 1, 0, 9]], dtype=dtype, device=device)
    expected = torch.tensor([[1, 0, 2], [1, 3, 0]], dtype=torch.int32, device=device)
    assert_same([ops.histogram(x, 3), ops.histogram(x[1], 3)], [expected, expected[1]])
    out = torch.empty_like(x)
    ops.inclusive_cumsum(x, 1, out)
    assert out.tolist() == [[2, 2, 4, 3, 6], [1, 2, 3, 3, 12]]
    ops.exclusive_cumsum(x, 1, x)
    assert x.tolist() == [[0, 2, 2, 4, 3], [0, 1, 2, 3, 3]]


def test_indices(device):
    out = torch.empty(6, dtype=torch.int16, device=device)
    ops.indices(torch.tensor([256, 256, 384], dtype=torch.int32, device=device), 128, 3, 2, out)
    assert out.tolist() == [0, 1, 0, 1, 4, 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_replicate(device, dtype):
    bins = torch.tensor([2, 2, 5], dtype=torch.int32, device=device)
    x = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=dtype, device=device)
    wide, back = x.new_ones(2, 6), torch.empty_like(x)
    with no_synchronisation(device):
        ops.replicate_forward(x, bins, wide)
        ops.replicate_backward(wide, bins, back)
    assert wide.tolist() == [[1, 1, 3, 3, 3, 0], [4, 4, 6, 6, 6, 0]]
    assert back.tolist() == [[2, 0, 9], [8, 0, 18]]
    if dtype.is_floating_point:
        wide[0, 0] = math.nan
        ops.replicate_backward(wide, bins, back)
        assert list(itertools.chain(*back.tolist()))[1:] == [0, 9, 8, 0, 18]


def test_bad_arguments_are_named(device):
    x = torch.zeros(4, dtype=torch.int16, device=device)
    many = x.new_zeros(40_000)
    for call, message in [
        (lambda: ops.sort(x, 17, x, x), "end_bit is 17"),
        (lambda: ops.sort(x, 4, x[1:], x), r"x_out has shape \[3\]"),
        (lambda: ops.sort(many, 4, many, many), "x has 40000 values"),
        (lambda: ops.inclusive_cumsum(x[None], 0, x[None]), "dim is 0"),
        (lambda: ops.indices(x, 1, 1, 40_000, many), "160000 block columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
