"""The gradients of rows that have travelled, and the work that runs while they travel."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd import reserve_sms, reserved
from grouped_gemm.distributed._wire import Route, Wire

# Left to the exchange by the first weight gradient, which would otherwise hold every SM.
_EXCHANGE_SMS = 16


class Side:
    """A second stream, from this point of the current one on. Without a GPU all runs in turn."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self.stream = _stream(device, rank) if device.type == "cuda" else None
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(device))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            yield

    def join(self) -> None:
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)


@functools.cache
def _stream(device: torch.device, rank: int) -> torch.cuda.Stream:
    """Ranks that take turns cannot share one: it would hand one's memory to the next too soon."""
    return torch.cuda.Stream(device, priority=-1)


class Late:
    """The layer's `grad_buffers`, which hold up's and down's gradients back."""

    def __init__(
        self, weights: tuple[Tensor, Tensor], dtype: torch.dtype, ranks: int, rank: int
    ) -> None:
        self.rank = rank
        self.products: dict[int, Callable[..., None]] = {}
        self.layouts = [torch.empty_like(x, dtype=dtype, device="meta") for x in weights]
        self.buffers = [functools.partial(self.products.__setitem__, i) for i in range(2)]
        self.sms = max(reserved.sms, _EXCHANGE_SMS * (ranks > 1))

    def gradients(self, device: torch.device) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None, None]
        for turn, index in enumerate(sorted(self.products, reverse=True)):
            grads[index] = torch.empty_like(self.layouts[index], device=device)
            with reserve_sms(reserved.sms if turn else self.sms):
                self.products.pop(index)(grads[index], accumulate=False)
        return grads


class Came(torch.autograd.Function):
    """The rows and weights that have come, as functions of those that were sent.

    It is one node, so all ranks carry their gradients in one order. With `late`, it runs up's and
    down's gradients meanwhile.
    """

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor,
        up: Tensor | None,
        down: Tensor | None,
        rows: Tensor,
        row_weights: Tensor,
        wire: Wire,
        route: Route,
        scale: float,
        late: Late | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.wire, ctx.route, ctx.scale, ctx.late = wire, route, scale, late
        ctx.needs = tokens.requires_grad, weights.requires_grad
        rows, row_weights = rows.view_as(rows), row_weights.view_as(row_weights)
        if not ctx.needs[0]:
            ctx.mark_non_differentiable(rows)
        elif not ctx.needs[1]:
            ctx.mark_non_differentiable(row_weights)
        return rows, row_weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()

        def carry() -> list[Tensor | None]:
            return [
                ctx.wire.to_tokens(grad, ctx.route, ctx.scale) if needed else None
                for grad, needed in zip(grads, ctx.needs, strict=True)
            ]

        if ctx.late is None:
            return *carry(), *[None] * 8
        side = Side(device := grads[0].device, ctx.late.rank)
        with side.current():
            carried = carry()
        own = ctx.late.gradients(device)
        side.join()
        return *carried, *own, *[None] * 6


class Return(torch.autograd.Function):
    """Carries results back to their tokens. `scale` multiplies only their gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, wire: Wire, route: Route, scale: float) -> Tensor:
        ctx.wire, ctx.route, ctx.scale = wire, route, scale
        return wire.to_tokens(y, route)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        return ctx.wire.to_experts(grad, ctx.route, ctx.scale), None, None, None


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


def _refuse_second_derivative() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise ValueError(
            "create_graph is True, but sharded experts have no second derivative; expected a "
            "layer that is not sharded"
        )
