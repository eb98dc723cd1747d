"""moe over experts that are sharded: the tokens go to their ranks, and the results come back."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from grouped_gemm import backends, runtime
from grouped_gemm.autograd import cast_rows
from grouped_gemm.distributed._all_to_all import AllToAll
from grouped_gemm.distributed._exchange import Came, Late, Return, ScaledGradient, Side
from grouped_gemm.distributed._inboxes import Inboxes
from grouped_gemm.distributed._wire import Arrival, Slots, Wire
from grouped_gemm.functional import (
    Activation,
    ActivationLike,
    adapted_moe,
    resolve,
    with_ready_factors,
)
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private
from grouped_gemm.steps import Layer, Weights

_tags = itertools.count()


class Sharding:
    """What a sharded experts module holds as `sharding`, and calls in place of adapted_moe."""

    def __init__(self, mesh: DeviceMesh, max_tokens: int | None, memory: int | None) -> None:
        """`memory` is find_memory's."""
        self.mesh, self.max_tokens, self.memory = mesh, max_tokens, memory
        self.ranks, self.rank = mesh.size(), mesh.get_local_rank()
        # As a tensor, it lets layers share their compiled code.
        self.tag = torch.tensor(next(_tags), device=mesh.device_type)
        self.fp8_backend = _fp8_backend(self.tag.device)
        self._meanwhile: list[Callable[[], None]] = []

    def local(self, parameter: Any) -> Any:
        return None if parameter is None else parameter.to_local()

    def beside(self, experts: Callable[[], Tensor], other: Callable[[], Tensor]) -> list[Tensor]:
        """The results of both. The second runs while the first's tokens travel."""
        results: list[Tensor] = []
        self._meanwhile = [lambda: results.append(other())]
        try:
            y = experts()
        finally:
            self._meanwhile = []
        return [y, *(results or [other()])]

    def moe(
        self,
        layer: Layer,
        activation: ActivationLike,
        precision: str | None,
        backend: str | None = None,
        rows_per_token: int = 1,
        adapter_scales: tuple[float, ...] | None = None,
    ) -> Tensor:
        """`layer` has this rank's weights and biases, and all experts' adapters."""
        x, up, down, up_bias, down_bias, weights, *factors, ids, _, _, _ = layer
        (x,) = check.autocast(x)
        dtype, each = check.operands(x, {"x": x}), up.shape[0]
        check.shape("x", x, [*(("tokens", n) for n in x.shape[:-1]), ("H", up.shape[-1])])
        check.routing(x, ids, weights, (torch.float32, torch.float64, layer.x.dtype, dtype))
        tokens, ids = (t.unsqueeze(0).flatten(0, -2) for t in (x, ids))
        weights = weights.reshape(ids.shape).to(check.weight_dtype(dtype))
        factors = [None if t is None else t.narrow(0, self.rank * each, each) for t in factors]
        own = Layer(*(tokens, up, down, up_bias, down_bias, weights, *factors, ids))
        own = own if adapter_scales is None else with_ready_factors(own, adapter_scales)
        if self.max_tokens is None:
            return self._counted(own, resolve(activation), precision, backend).view(x.shape)
        if tokens.shape[0] > (room := self.max_tokens * rows_per_token):
            raise ValueError(
                f"x has {tokens.shape[0] // rows_per_token} tokens; expected at most "
                f"max_tokens, {self.max_tokens}"
            )
        return self._run(own, resolve(activation), precision, backend, room).view(x.shape)

    @private.untraced
    def _counted(self, *arguments: Any) -> Tensor:
        return self._run(*arguments)

    def _run(
        self,
        layer: Layer,
        activation: Callable[[Tensor], Tensor],
        precision: str | None,
        backend: str | None,
        room: int | None = None,
    ) -> Tensor:
        tokens, up, down, up_bias, down_bias, weights, *factors, ids, _, _, _ = layer
        stacks, dtype = [up, down, up_bias, down_bias], tokens.dtype
        wire: Wire
        if self.memory is None:
            wire = AllToAll(self.mesh.get_group(), self.ranks, self.rank, backend)
        else:
            wire = Inboxes(self.memory)
        trains = [_trains(x) for x in (tokens, weights, *stacks, *factors)]
        is_named, rows = type(activation) is Activation, [tokens.detach()]
        # Gradients and adapters need the tokens themselves.
        is_plain = is_named and not any(trains) and all(x is None for x in factors)
        if is_plain and self._multiplies_in_fp8(tokens, precision, backend):
            rows = [*cast_rows(rows[0], backend)]
        came = self._send(wire, rows, Slots(ids, weights.detach(), up.shape[0], self.tag, room))

        # The experts' gradients are the ranks' mean. Where that rounds nothing, the result's
        # gradient is divided on its way here, and the others are multiplied on their way back.
        is_exact = self.ranks & (self.ranks - 1) == 0 and dtype != torch.float16
        share = 1 / self.ranks if is_named and is_exact else 1.0
        stacks = [_scaled_gradient(x, 1 / self.ranks / share) for x in stacks]
        factors = [_scaled_gradient(x, 1 / share) for x in factors]
        x, x_scales = came.rows if len(came.rows) > 1 else (came.rows[0], None)
        late, row_weights = None, came.weights
        if any(trains[:2]):
            waiting: list[Any] = [None, None]
            if is_named and all(trains[2:4]) and not torch.compiler.is_compiling():
                late, waiting = Late((up, down), dtype, self.ranks, self.rank), stacks[:2]
            rest = wire, came.route, 1 / share, late
            x, row_weights = Came.apply(tokens, weights, *waiting, x, row_weights, *rest)
        y = adapted_moe(
            Layer(*(x, *stacks, row_weights, *factors, came.ids, None, None, x_scales)),
            activation,
            precision,
            backend,
            # A kept pre-activation would need room for every rank's slots.
            recompute=came.slots is None and self.ranks > 1,
            grad_buffers=None if late is None else late.buffers,
            rows=came.slots,
            wide=None if x_scales is None else dtype,
        )
        return Return.apply(y, wire, came.route, share)

    def _send(self, wire: Wire, rows: list[Tensor], slots: Slots) -> Arrival:
        if torch.compiler.is_compiling() or not self._meanwhile:
            return wire.send(rows, slots)()
        side = Side(rows[0].device, self.rank)
        with side.current():
            finish = wire.send(rows, slots)
        self._meanwhile.pop()()
        with side.current():
            came = finish()
        side.join()
        return came

    def _multiplies_in_fp8(self, x: Tensor, precision: str | None, backend: str | None) -> bool:
        if precision != "fp8" or self.fp8_backend is None or x.shape[1] % 16:
            return False
        return backend in (None, self.fp8_backend) and (x.element_size() == 2 or not x.is_cuda)


def _fp8_backend(device: torch.device) -> str | None:
    kernels = backends.default_kernels(runtime.machine(device), torch.bfloat16, Weights.FP8)
    forced = backends.forced_backend(None, os.environ.get("GROUPED_GEMM_BACKEND"))
    return next((x.backend for x in kernels if forced in (None, x.backend)), None)


def _trains(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _scaled_gradient(x: Any, scale: float) -> Any:
    return ScaledGradient.apply(x, scale) if scale != 1 and _trains(x) else x
