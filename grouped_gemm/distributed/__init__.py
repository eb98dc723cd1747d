"""Expert parallelism on torch.distributed."""

from grouped_gemm.distributed._clip import clip_grad_norm_
from grouped_gemm.distributed._experts import shard_experts

__all__ = ["clip_grad_norm_", "shard_experts"]
