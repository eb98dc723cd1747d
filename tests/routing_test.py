"""The routing steps: our kernels, and their torch equivalents."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grouped_gemm.functional._routing import combine, gather, sort_slots
from support import FP32, FP64, assert_matches, assert_same, each_device, each_routing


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
    torch.library.opcheck(sort_slots.op, (ids, 4, None))
    _, rows, _ = sort_slots(ids, 4, None)
    for move, count in ((gather, 9), (combine, 18)):
        x, w = (torch.randn(s, device=device, requires_grad=True) for s in ((count, 8), (9, 2)))
        torch.library.opcheck(move.op, (x, rows, w, 18, True, None))
