"""nv-grouped-gemm's permute, unpermute and sinkhorn."""

import math

import pytest
import torch

from grouped_gemm import backend, ops, permute, sinkhorn_kernel, unpermute
from support import assert_same, each_device, no_synchronisation, with_gradients

pytestmark = each_device
INDICES = [[1, 2], [0, 1], [0, 2], [1, 2]]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (None, [2, 0, 1, 4, 5, 3, 6, 7]),
        (0, [2, 0, 1, 4, 5, 3, 6, 7]),
        (5, [2, 0, 1, 4, -1, 3, -1, -1]),
    ],
)
def test_permute(device, limit, expected):
    x, indices = torch.randn(4, 5, device=device), torch.tensor(INDICES, device=device)
    with no_synchronisation(device):
        rows, row_map = permute(x, indices, limit)
    assert (row_map.tolist(), row_map.dtype) == (expected, torch.int32)
    assert_same(rows, x[[1, 2, 0, 1, 3, 0, 2, 3][: limit or 8]])
    assert_same(backend.permute(x, indices.int(), limit or 0, [], 8), (rows, row_map, []))


def test_slots_over_capacity_go_last(device):
    indices = torch.tensor([2**63 - 1, 1, -1, 0], device=device)
    assert ops.permute(torch.ones(4, 8, device=device), indices, 2)[1].tolist() == [-1, 1, -1, 0]


@pytest.mark.parametrize(("top_k", "limit"), [(1, None), (3, None), (3, 20)])
def test_a_round_trip_and_its_gradients(device, top_k, limit):
    indices = torch.randint(5, (11, top_k), device=device)
    x, probs = torch.randn(11, 8, device=device), torch.rand(11, top_k, device=device)
    rows, row_map = permute(x, indices, limit)
    kept = (row_map >= 0).view(top_k, 11).T

    def ours(x, probs):
        rows, row_map = permute(x, indices, limit)
        return unpermute(rows.square_(), row_map, probs)

    actual, grad = with_gradients(ours, [x, probs])
    expected, _ = with_gradients(lambda x, p: x * x * (p * kept).sum(1, True), [x, probs], grad)
    torch.testing.assert_close(actual, expected)

    (out, *grads), _ = with_gradients(lambda y, p: unpermute(y, row_map, p), [rows, probs], grad)
    assert_same(backend.unpermute(rows, row_map, probs, 11, top_k), out)
    assert_same(list(backend.unpermute_bwd(grad, rows, row_map, probs)), grads)
    plain = backend.unpermute(rows, row_map, torch.tensor([]), 11, top_k)
    torch.testing.assert_close(plain, x * kept.sum(1, True))


def test_autocast_leaves_another_type_alone(device):
    x = torch.randn(4, 8, device=device).half()
    with torch.autocast(device, torch.bfloat16):
        assert_same(unpermute(*permute(x, torch.tensor([[1], [0], [1], [0]], device=device))), x)


def test_no_tokens(device):
    rows, row_map = permute(torch.ones(0, 8, device=device), torch.ones(0, 2, device=device).int())
    assert unpermute(rows, row_map, torch.ones(0, 2, device=device)).shape == (0, 8)


def test_a_row_out_of_range_is_named(device, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.raises(ValueError, match="row_id_map has 2; expected -1 to 1"):
        unpermute(torch.ones(2, 8, device=device), torch.tensor([0, 2], device=device))


def test_sinkhorn(device):
    cost = torch.randn(50, 7, device=device) + 100
    before = cost.clone()
    plan = sinkhorn_kernel(cost)
    torch.testing.assert_close(plan.sum(1) * 50, cost.new_ones(50), rtol=1e-3, atol=0)
    torch.testing.assert_close(plan.sum(0) * 7, cost.new_ones(7), rtol=1e-3, atol=0)
    scaling = plan.log() - cost  # a term for the row plus one for the column
    assert scaling.diff(dim=0).diff(dim=1).abs().max() < 1e-3
    assert_same([cost, backend.sinkhorn(cost, 1e-4)], [before, plan])
    with pytest.raises(ValueError, match="cost has NaN"):
        sinkhorn_kernel(cost * math.nan)


@pytest.mark.parametrize("width", [32, 5])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_is_moved_exactly_and_summed_in_fp32(device, dtype, width):
    largest, indices = torch.finfo(dtype).max, torch.randint(5, (11, 2), device=device)
    x, grad = torch.randn(2, 11, width, device=device).to(dtype).float()
    x[0, 0], probs = largest, torch.tensor([[0.5, 2.0]] * 11, device=device)

    def run(kind):
        leaf, weights = x.to(kind).detach().requires_grad_(), probs.clone().requires_grad_()
        rows, row_map = permute(leaf, indices)
        y = unpermute(rows, row_map, weights)
        grad_rows, grad_probs = torch.autograd.grad(y, [rows, weights], grad.to(kind))
        raw = backend.unpermute_bwd(grad.to(kind), rows, row_map, probs)
        assert_same([z.float() for z in raw], [grad_rows.float(), grad_probs])
        return [rows, y, grad_rows, *torch.autograd.grad(rows, leaf, rows.detach())], grad_probs

    (narrow, dots), (wide, wide_dots) = run(dtype), run(torch.float32)
    assert {z.dtype for z in narrow} == {dtype}
    rounded = [z.clamp(-largest, largest).to(dtype).float() for z in wide]
    assert_same([z.float() for z in narrow], rounded)
    torch.testing.assert_close(dots, wide_dots)
