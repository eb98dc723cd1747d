"""The sort of slots, in each of its three kinds of kernel."""

import pytest
import torch

from grouped_gemm.autograd import sort_slots
from support import assert_same, each_device


@each_device
@pytest.mark.parametrize("experts", [1, 255, 256, 700, 2047, 2048])
@pytest.mark.parametrize("slots", [2048, 2049, 16_385, 70_001, 2**19 + 1])
@pytest.mark.parametrize("is_tight", [False, True])
def test_it_is_stable_with_dropped_slots_last(device, experts, slots, is_tight):
    ids = torch.randint(-1, experts + 1, (slots, 1), device=device)
    ids[slots // 2 :][:600] = experts - 1
    keys, order = torch.where(ids < 0, experts, ids)[:, 0].sort(stable=True)
    kept = int((keys < experts).sum())
    count = kept if is_tight else slots
    found, rows, sizes = sort_slots(ids, experts, None, count)
    assert_same(found.long(), order[:count])
    assert_same(sizes.long(), keys.bincount(minlength=experts)[:experts])
    place = torch.arange(slots, device=device)
    assert_same(rows[order, 0].long(), place.where(place < kept, -1 if is_tight else -2 - place))
