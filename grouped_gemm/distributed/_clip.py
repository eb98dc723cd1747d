"""Gradient clipping over parameters that lie on different meshes, or on none."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from grouped_gemm.runtime import private


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch's `clip_grad_norm_`, for any mix of plain and sharded parameters.

    Every rank must call it. A plain parameter's gradient must be the same on all ranks.

    Args:
        parameters: whose gradients are scaled in place.
        max_norm: the most that their norm may be.
        norm_type: the norm's order, which may be infinite.
        error_if_nonfinite: raises if the norm is NaN or infinite.
        foreach: whether to use torch's ops on lists of tensors.

    Returns:
        The whole model's norm before the clipping, as a plain tensor.

    Raises:
        RuntimeError: for `error_if_nonfinite`.

    Examples:
        >>> from grouped_gemm import distributed
        >>> layer = distributed.shard_experts(grouped_gemm.nn.MoE(16, 32, 4, 2), mesh)
        >>> layer(torch.randn(10, 16)).sum().backward()
        >>> norm = distributed.clip_grad_norm_(layer.parameters(), 1.0)
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = [p.grad for p in parameters if p.grad is not None]
    if not any(isinstance(grad, DTensor) for grad in grads):
        options = max_norm, norm_type, error_if_nonfinite, foreach
        return torch.nn.utils.clip_grad_norm_(parameters, *options)

    order, fused = float(norm_type), foreach is not False
    groups: dict[tuple[DeviceMesh | None, tuple[int, ...]], list[Tensor]] = {}
    for grad in grads:
        mesh, dims, part = _local_part(grad)
        groups.setdefault((mesh, dims), []).append(part)
    norms = [_norms(parts, order, fused, *place) for place, parts in groups.items()]
    total = torch.linalg.vector_norm(torch.cat([x.to(norms[0].device) for x in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order} is non-finite, so they cannot be clipped"
        )

    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1)
    shards = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]
    for device in {shard.device for shard in shards}:
        private.foreach_mul_([x for x in shards if x.device == device], factor.to(device))
    return total


def _local_part(grad: Tensor) -> tuple[DeviceMesh | None, tuple[int, ...], Tensor]:
    """The mesh, its dimensions over which the gradient is cut, and this rank's part."""
    if not isinstance(grad, DTensor):
        return None, (), grad
    summed = [Replicate() if place.is_partial() else place for place in grad.placements]
    dims = tuple(dim for dim, place in enumerate(summed) if not place.is_replicate())
    if tuple(summed) != grad.placements:
        grad = grad.redistribute(placements=summed)
    return grad.device_mesh, dims, grad.to_local()


def _norms(
    parts: list[Tensor], order: float, fused: bool, mesh: DeviceMesh | None, dims: tuple[int, ...]
) -> Tensor:
    """Each whole gradient's norm, which is the norm of its parts' norms."""
    parts = [x if x.numel() else x.new_full((1,), math.inf if order < 0 else 0) for x in parts]
    wide = torch.float64 if any(x.dtype == torch.float64 for x in parts) else torch.float32
    if fused:
        each = list(private.foreach_norm(parts, order, wide))
    else:
        each = [torch.linalg.vector_norm(x, order, dtype=wide) for x in parts]
    norms = torch.stack([norm.to(mesh.device_type if mesh else each[0].device) for norm in each])
    for dim in dims:
        assert mesh is not None
        ranks = [torch.empty_like(norms) for _ in range(mesh.size(dim))]
        torch.distributed.all_gather(ranks, norms, mesh.get_group(dim))
        norms = torch.linalg.vector_norm(torch.stack(ranks), order, dim=0)
    return norms
