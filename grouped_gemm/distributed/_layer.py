"""Experts whose parameters are sharded over the ranks of a mesh."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from grouped_gemm import nn
from grouped_gemm.autograd import combine, gather, sort_slots
from grouped_gemm.distributed._exchange import Exchange, Route
from grouped_gemm.functional import mlp
from grouped_gemm.quant import QuantizedWeight
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private


def shard_experts(layer: nn.MoE, mesh: DeviceMesh) -> nn.MoE:
    """Gives each rank of a 1-D mesh an equal run of the experts, in place, from rank 0's values.

    Each rank then calls the layer on tokens of its own. An expert's gradient is that of the mean of
    the ranks' losses, as DDP and FSDP give for the other parameters.
    """
    if not isinstance(layer, nn.MoE):
        raise TypeError(f"layer is a {type(layer).__name__}; expected a grouped_gemm.nn.MoE")
    experts = layer.experts
    if type(experts) is not nn.Experts:
        raise TypeError(
            f"layer.experts is a {type(experts).__name__}; expected a plain nn.Experts: shard the "
            "experts once, and before fully_shard"
        )
    if any(isinstance(weight, QuantizedWeight) for weight in experts.parameters()):
        raise TypeError("layer.experts is quantised; expected plain weights to shard")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; expected one, such as mesh['ep']")
    if experts.num_experts % mesh.size():
        raise ValueError(
            f"layer has {experts.num_experts} experts; expected a multiple of the mesh's "
            f"{mesh.size()} ranks"
        )
    for name, whole in list(experts.named_parameters(recurse=False)):
        shard = distribute_tensor(whole.detach(), mesh, [Shard(0)])
        experts.register_parameter(name, torch.nn.Parameter(shard, whole.requires_grad))
    experts.__class__ = ShardedExperts
    vars(experts)["mesh"] = mesh
    return layer


class ShardedExperts(nn.Experts):
    mesh: DeviceMesh

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:  # type: ignore[override]
        ranks, backend = self.mesh.size(), self.backend
        each = self.num_experts // ranks
        (x,) = check.autocast(x)
        dtype = check.operands(x, {"x": x})
        tokens = x.unsqueeze(0).flatten(0, -2)
        ids = expert_ids.unsqueeze(0).flatten(0, -2).long()
        weights = expert_weights.reshape(ids.shape).to(check.weight_dtype(dtype))
        in_range = ((ids >= -1) & (ids <= self.num_experts)).all()
        private.assert_on_device(in_range, "expert_ids has an id out of range")

        # A token goes to a rank once, with all of its slots. Ranks take the experts' place here.
        every_rank = torch.arange(ranks, device=x.device)
        hits = ((ids // each).unsqueeze(-1) == every_rank).sum(1)
        slots, rows, counts = sort_slots(torch.where(hits > 0, every_rank, -1), ranks, backend)
        route, local_slots = Route.agree(self.mesh.get_group(), counts, hits.sum(0))
        count = sum(route.sent)
        rows = rows.clamp(min=-1)
        tokens, weights, ids = Exchange.apply(
            route,
            gather(tokens, rows, None, count, True, backend),
            gather(weights, rows, None, count, True, backend),
            ids[slots[:count] // ranks],
        )

        ids = ids - self.mesh.get_local_rank() * each
        ids = torch.where((ids >= 0) & (ids < each), ids, -1)
        y = self._run_local(tokens, ids, weights, local_slots)
        (y,) = Exchange.apply(route.back(), y)
        return combine(y, rows, None, True, backend).view(x.shape)

    def _run_local(self, x: Tensor, ids: Tensor, weights: Tensor, count: int) -> Tensor:
        """Like moe, but with rows only for the `count` slots that are ours, which are few."""
        up, up_bias = self._projection(self._up_name)
        down, down_bias = self._projection("down_proj")
        _, rows, sizes = sort_slots(ids, len(up), self.backend)
        rows = rows.clamp(min=-1)
        move = count, True, self.backend
        y = mlp(
            gather(x, rows, None, *move),
            up,
            down,
            sizes,
            up_bias=up_bias,
            down_bias=down_bias,
            activation=self.activation,
            row_weights=gather(weights.reshape(-1, 1), rows.reshape(-1, 1), None, *move)[:, 0],
            precision=self.precision,
            backend=self.backend,
        )
        return combine(y, rows, None, True, self.backend)

    def reset_parameters(self) -> None:
        for name in (self._up_name, "down_proj"):
            nn.reset_linear(*super()._projection(name))

    def _projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        def local(shard: Any) -> Tensor:
            assert isinstance(shard, DTensor)
            return _MeanGradient.apply(shard.to_local(), self.mesh.size())

        weight, bias = super()._projection(name)
        return local(weight), None if bias is None else local(bias)


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None
