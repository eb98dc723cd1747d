"""Our stacks as parts of the tensors that Megatron's distributed checkpoints hold."""

from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

from grouped_gemm.integrations.megatron._config import (
    FLAT_FORMATS,
    flat_format_error,
    launch_option,
)


def sharded_state_dict(experts: Any, prefix: str, offsets: Any, metadata: Any) -> dict[str, Any]:
    if metadata.get("singleton_local_shards"):
        raise ValueError("singleton_local_shards is True; expected False for stacked experts")
    if experts.fsdp:
        raise ValueError("fsdp is True; expected a checkpoint in the format fsdp_dtensor")
    format = metadata.get("distrib_optim_sharding_type")
    # Megatron passes the stored format along even when it loads only the weights.
    is_read = not (launch_option("finetune") or launch_option("no_load_optim"))
    trains = hasattr(experts.linear_fc1.weight, "main_grad")
    if format in FLAT_FORMATS and experts.portable and trains and is_read:
        raise flat_format_error(format)
    ep, tp, dp = experts.groups
    count, state = experts.num_local_experts, {}
    for name, stack in experts.named_children():
        key, replicas = f"{prefix}experts.{name}", (0, tp.rank(), dp.rank())
        for part, tensor in stack.named_parameters():
            is_cut = tensor.tensor_model_parallel
            cut = (stack.dim + 1, stack.stride, tp) if is_cut else None
            shards = partial(_shards, offsets, (len(offsets), ep.rank(), ep.size()), cut)
            replica = (0, 0, dp.rank()) if is_cut else replicas
            join = partial(torch.cat, dim=1)
            state[f"{prefix}{name}.{part}"] = ShardedTensorFactory(
                f"{key}.{part}", tensor, shards, join, replica
            )
        # Each of Megatron's own linears wants one back.
        for expert in range(count):
            place = len(offsets), ep.rank() * count + expert, ep.size() * count
            state[f"{prefix}{name}._extra_state{expert}"] = make_sharded_object_for_checkpoint(
                None, f"{key}._extra_state", (*offsets, place), replicas
            )
    return state


@torch.no_grad()
def _shards(
    offsets: Any, by_expert: Any, cut: Any, key: str, tensor: Tensor, replica: Any, _: object
) -> list[Any]:
    """Tensor parallelism cuts a gate and its up apart, so each is a shard of its own."""
    make = partial(
        ShardedTensor.from_rank_offsets, replica_id=replica, prepend_axis_num=len(offsets)
    )
    if cut is None:
        return [make(key, tensor, *offsets, by_expert)]
    dim, parts, group = cut
    places = [
        (len(offsets) + dim, part * group.size() + group.rank(), parts * group.size())
        for part in range(parts)
    ]
    pieces = zip(tensor.chunk(parts, 1), places, strict=True)
    return [make(key, piece, *offsets, by_expert, place) for piece, place in pieces]
