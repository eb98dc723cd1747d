"""The routing steps: our kernels, and their torch equivalents."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grouped_gemm import autograd
from grouped_gemm.autograd import _routing, gather, sort_slots
from support import FP32, FP64, assert_matches, assert_same, each_device, each_routing, opcheck


def combine(x, rows, weights, count, *rest):
    """With gather's arguments."""
    return autograd.combine(x, rows, weights, *rest)


@each_routing
@settings(max_examples=12)
@given(st.integers(0, 3000), st.integers(0, 9), st.integers(0, 600), st.booleans())
@example(70_000, 3, 65_536, False)
@example(2, 1500, 255, True)
def test_the_sort_is_stable_and_puts_dropped_slots_last(target, tokens, top_k, experts, narrow):
    ids = torch.randint(
        -1, experts + 1, (tokens, top_k), dtype=torch.int32 if narrow else torch.int64
    )
    slots, rows, sizes = sort_slots(ids.to(target.device), experts, target.backend)
    keys = [experts if key < 0 else key for key in ids.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    assert slots.tolist() == order
    expected = [row if keys[slot] < experts else -2 - row for row, slot in enumerate(order)]
    assert rows.flatten()[slots].tolist() == expected
    assert sizes.tolist() == torch.tensor(keys).long().bincount(minlength=experts + 1)[:-1].tolist()


def slot_matrix(rows, weights):
    """[rows, tokens]: gathering multiplies by it, and combining by its transpose."""
    targets = torch.arange(rows.numel(), device=rows.device)[:, None, None]
    return ((rows == targets) * weights).sum(-1)


@each_routing
@pytest.mark.parametrize("move", [gather, combine])
@pytest.mark.parametrize(
    ("top_k", "width", "offset"), [(1, 8, 0), (6, 520, 8), (3, 77, 0), (9, 64, 1)]
)
def test_edge_gather_and_combine(target, move, top_k, width, offset):
    ids = torch.randint(-1, 5, (37, top_k), device=target.device)
    _, rows, _ = sort_slots(ids, 4, target.backend)
    x = target.randn(37 if move is gather else ids.numel(), width + offset)[:, offset:]
    w = torch.randn(ids.shape, device=target.device, dtype=FP64 if x.dtype == FP64 else FP32)

    def reference(x, w):
        matrix = slot_matrix(rows, w)
        return ((matrix if move is gather else matrix.T) @ x.to(w.dtype)).to(x.dtype)

    def ours(x, w):
        return move(x, rows, w, ids.numel(), True, target.backend)

    assert_matches(ours, reference, [x, w])
    assert_same(ours(x, None), ours(x, torch.ones_like(w)))
    assert_same(ours(x, w.masked_fill(rows < 0, math.nan)), ours(x, w))


@each_routing
def test_more_tokens_than_a_grid_dimension_holds(target):
    ids = torch.randint(7, (300_000, 2), device=target.device)
    slots, rows, _ = sort_slots(ids, 7, target.backend)
    x = target.randn(len(ids), 8)
    ordered = gather(x, rows, None, ids.numel(), True, target.backend)
    assert_same(ordered, x[slots // 2])
    assert_same(combine(ordered, rows, None, ids.numel(), True, target.backend), 2 * x)


@each_device
def test_opcheck(device):
    ids = torch.randint(-1, 5, (9, 2), device=device)
    opcheck(_routing._sort, [ids], experts=4)
    _, rows, _ = sort_slots(ids, 4, None)
    for absent, move in enumerate(["combine", "gather", "dots"]):
        three = [
            torch.randn(s, device=device, requires_grad=True) for s in ((9, 8), (18, 8), (9, 2))
        ]
        three[absent] = None
        opcheck(_routing._move, [rows, *three], 18 if move == "gather" else None, move=move)


@pytest.mark.parametrize("move", [gather, combine])
def test_gradgradcheck(move):
    _, rows, _ = sort_slots(torch.randint(-1, 5, (5, 2)), 4, None)
    shapes = (5 if move is gather else 10, 3), (5, 2)
    inputs = [torch.randn(shape, dtype=FP64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(lambda x, w: move(x, rows, w, 10, True, None), inputs)
