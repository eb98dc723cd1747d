"""Moves rows between token order and expert order, deterministically and with no synchronisation.

A slot is one of a token's top k choices, numbered token * k + choice.
"""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm.dispatch.sizes import host_may_check
from grouped_gemm.functional._library import LIBRARY

# Returns the slot of each sorted row, the sorted row of each slot, and the rows per expert.
# Dropped slots come last, and belong to no expert.
LIBRARY.define("sort_slots(Tensor expert_ids, SymInt experts) -> (Tensor, Tensor, Tensor)")
sort_slots = torch.ops.grouped_gemm.sort_slots.default


def _sort_slots(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = expert_ids.flatten()
    valid = (ids >= -1) & (ids <= experts)
    if not host_may_check(ids):
        torch._assert_async(valid.all(), "expert_ids has an id out of range")
    elif not valid.all():
        raise ValueError(
            f"expert_ids has {ids[~valid][0].item()}; expected 0 to {experts - 1}, "
            f"or -1 or {experts} for a dropped slot"
        )
    keys, slots = torch.where(ids < 0, experts, ids).int().sort(stable=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(ids), device=ids.device))
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
    return slots, rows, torch.searchsorted(keys, bounds).diff()


def _allocate(expert_ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    lengths = (expert_ids.numel(), expert_ids.numel(), experts)
    return tuple(expert_ids.new_empty(length, dtype=torch.int64) for length in lengths)


LIBRARY.impl("sort_slots", _sort_slots, "CompositeExplicitAutograd")
torch.library.register_fake(sort_slots, _allocate, lib=LIBRARY)


class Spread(torch.autograd.Function):
    """x[sources], where row i of x goes to the rows targets[i, :].

    index_select's own backward would add with atomics. Knowing the targets makes it a gather too.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(targets)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (targets,) = ctx.saved_tensors
        copies = grad.index_select(0, targets.flatten()).view(*targets.shape, grad.shape[1])
        return copies.squeeze(1) if targets.shape[1] == 1 else copies.sum(1), None, None
