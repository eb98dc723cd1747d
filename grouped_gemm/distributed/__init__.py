"""Expert parallelism on torch.distributed."""

from grouped_gemm.distributed._clip import clip_grad_norm_
from grouped_gemm.distributed._in_turn import InTurn
from grouped_gemm.distributed._shard import (
    check_sharding,
    count_share,
    shard,
    shard_experts,
    sharded_parameters,
)

__all__ = [
    "InTurn",
    "check_sharding",
    "clip_grad_norm_",
    "count_share",
    "shard",
    "shard_experts",
    "sharded_parameters",
]
