"""Expert parallelism on torch.distributed."""

from grouped_gemm.distributed._experts import shard_experts

__all__ = ["shard_experts"]
