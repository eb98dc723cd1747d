"""moe over experts that are sharded: the tokens go to their ranks, and the results come back."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from grouped_gemm.autograd import combine, gather, sort_slots
from grouped_gemm.distributed._exchange import OUT_OF_STEP, Return, Route, Send, agree, carry
from grouped_gemm.functional import ActivationLike, adapted_mlp, adapted_moe
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private
from grouped_gemm.steps import Layer

_tags = itertools.count()


class Sharding:
    """What a sharded experts module holds as `sharding`, and calls in place of adapted_moe."""

    def __init__(self, mesh: DeviceMesh, max_tokens: int | None) -> None:
        self.mesh, self.max_tokens = mesh, max_tokens
        self.ranks, self.rank = mesh.size(), mesh.get_local_rank()
        # It tells this layer's rows from another's. As a tensor, it lets layers share their code.
        self.tag = torch.tensor(next(_tags), device=mesh.device_type)

    def local(self, parameter: Any) -> Any:
        """This rank's part. Its gradient sums over all ranks' tokens, and becomes their mean."""
        if parameter is None:
            return None
        part = parameter.to_local()
        return _Mean.apply(part, self.ranks) if part.requires_grad and self.ranks > 1 else part

    def moe(
        self,
        layer: Layer,
        activation: ActivationLike,
        precision: str | None,
        backend: str | None = None,
        rows_per_token: int = 1,
    ) -> Tensor:
        """`layer` has this rank's weights and biases, and all experts' adapters."""
        x, up, down, up_bias, down_bias, weights, *factors, ids, _, _, _ = layer
        (x,) = check.autocast(x)
        dtype, each = check.operands(x, {"x": x}), up.shape[0]
        check.shape("x", x, [*(("tokens", n) for n in x.shape[:-1]), ("H", up.shape[-1])])
        check.routing(x, ids, weights, (torch.float32, torch.float64, layer.x.dtype, dtype))
        tokens, ids = (t.unsqueeze(0).flatten(0, -2) for t in (x, ids.long()))
        weights = weights.reshape(ids.shape).to(check.weight_dtype(dtype))
        in_range = ((ids >= -1) & (ids <= each * self.ranks)).all()
        private.assert_on_device(in_range, "expert_ids has an id out of range")
        factors = [None if t is None else t.narrow(0, self.rank * each, each) for t in factors]

        def run(
            function: Callable[..., Tensor], x: Tensor, weights: Tensor, ids: Any, sizes: Any
        ) -> Tensor:
            own = Layer(*(x, up, down, up_bias, down_bias, weights, *factors, ids, sizes))
            return function(own, activation, precision, backend)

        if self.max_tokens is None:
            return self._counted(tokens, weights, ids, each, run, backend).view(x.shape)
        if tokens.shape[0] > (room := self.max_tokens * rows_per_token):
            raise ValueError(
                f"x has {tokens.shape[0] // rows_per_token} tokens; expected at most "
                f"max_tokens, {self.max_tokens}"
            )
        return self._padded(tokens, weights, ids, each, run, room).view(x.shape)

    def _counted(
        self,
        tokens: Tensor,
        weights: Tensor,
        ids: Tensor,
        each: int,
        run: Callable[..., Tensor],
        backend: str | None,
    ) -> Tensor:
        """A token goes once to each rank that has any of its experts. The host reads the counts."""
        # Ranks take the experts' place in this sort.
        every_rank = torch.arange(self.ranks, device=ids.device)
        hits = ((ids // each).unsqueeze(-1) == every_rank).sum(1)
        slots, rows, counts = sort_slots(torch.where(hits > 0, every_rank, -1), self.ranks, backend)
        route, own_slots = agree(self.mesh.get_group(), counts, hits.sum(0), self.tag)
        count, rows = sum(route.sent or ()), rows.clamp(min=-1)
        sent = (gather(x, rows, None, count, True, backend) for x in (tokens, weights))
        tokens, weights = Send.apply(*sent, route)
        ids = self._own(carry(ids[slots[:count] // self.ranks], *route), each)

        # Like moe, but with rows only for the slots that are ours, which are few.
        _, own_rows, sizes = sort_slots(ids, each, backend)
        own_rows, move = own_rows.clamp(min=-1), (None, own_slots, True, backend)
        row_weights = gather(weights.reshape(-1, 1), own_rows.reshape(-1, 1), *move)[:, 0]
        y = run(adapted_mlp, gather(tokens, own_rows, *move), row_weights, None, sizes)
        y = Return.apply(combine(y, own_rows, None, True, backend), route)
        return combine(y, rows, None, True, backend)

    def _padded(
        self,
        tokens: Tensor,
        weights: Tensor,
        ids: Tensor,
        each: int,
        run: Callable[..., Tensor],
        room: int,
    ) -> Tensor:
        """Every rank gets all tokens, in shapes that never change, and drops the others' slots."""
        count, route = tokens.shape[0], Route(self.mesh.get_group())

        def for_all(x: Tensor, padding: int = 0) -> Tensor:
            return F.pad(x, (0, 0, 0, room - count), value=padding).repeat(self.ranks, 1)

        ids = carry(torch.cat([for_all(ids, -1), self.tag.expand(self.ranks * room, 1)], 1), *route)
        private.assert_on_device((ids[:, -1] == self.tag).all(), OUT_OF_STEP)
        tokens, weights = Send.apply(for_all(tokens), for_all(weights), route)
        # A kept pre-activation would need room for every rank's slots.
        moe = partial(adapted_moe, recompute=self.ranks > 1)
        y = Return.apply(run(moe, tokens, weights, self._own(ids[:, :-1], each), None), route)
        return y.unflatten(0, (self.ranks, room))[:, :count].sum(0, dtype=y.dtype)

    def _own(self, ids: Tensor, each: int) -> Tensor:
        ids = ids - self.rank * each
        return torch.where((ids >= 0) & (ids < each), ids, -1)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None
