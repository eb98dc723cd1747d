"""Runs the layer's schedule as one op for each step, with autograd between them.

That is for a callable activation, and for a second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd._product import product
from grouped_gemm.autograd._routing import combine, gather, sort_slots
from grouped_gemm.backends.sizes import zero_unused
from grouped_gemm.plan import Options
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import Quantized, Routing


class Composed:
    """It has those of plan.Steps's methods that the forward pass calls."""

    weighs_early = False  # which would take passes of its own

    def __init__(self, options: Options, sorted: Sequence[Tensor] | None = None) -> None:
        """`sorted` is the result of the sort, if that is known."""
        self.backend, self.precision, self.sorted = options.backend, options.precision, sorted

    def sort(
        self, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> tuple[Routing, Tensor, Tensor]:
        slots, rows, sizes = self.sorted or sort_slots(ids, experts, self.backend)
        by_slot = weights.to(weight_dtype(dtype)).reshape(-1, 1), rows.reshape(-1, 1)
        by_row = gather(*by_slot, None, slots.shape[0], True, self.backend)
        return Routing(slots, rows), sizes, by_row.squeeze(1)

    def convert(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def product(
        self,
        a: Tensor,
        b: Any,
        sizes: Tensor | None,
        bias: Tensor | None,
        dtype: Any = None,
        routing: Routing | None = None,
        adapter: tuple[Tensor, Tensor] | None = None,
        out: None = None,
    ) -> Tensor:
        a = self._gathered(a, routing)
        options = Options(backend=self.backend, dtype=dtype, precision=self.precision)
        parts: tuple[Any, ...] = (b, None, None, None)
        if isinstance(b, Quantized):
            options = Options(
                None,
                self.backend,
                tuple(b.packing),
                trans_b=True,
                dtype=dtype,
                precision=self.precision,
            )
            parts = b.parts
        y = product((a, parts[0], bias, sizes, *parts[1:], None), options)[0]
        return y if adapter is None else y + self.low_rank(*adapter, sizes, None, dtype)

    def low_rank(
        self,
        a: Tensor,
        b: Tensor,
        sizes: Tensor | None,
        routing: Routing | None = None,
        dtype: Any = None,
    ) -> Tensor:
        tensors = self._gathered(a, routing), b, None, sizes, None, None, None, None
        return product(tensors, Options(backend=self.backend, dtype=dtype))[0]

    def activated(
        self,
        a: Tensor,
        b: Any,
        sizes: Tensor | None,
        bias: Tensor | None,
        activation: Callable[[Tensor], Tensor],
        row_weights: Tensor | None,
        routing: Routing | None,
        adapter: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, None]:
        """What the activation makes of the unused rows, the next product ignores."""
        assert row_weights is None
        return activation(self.product(a, b, sizes, bias, None, routing, adapter)).to(a.dtype), None

    def weigh(self, x: Tensor, weights: Tensor, sizes: Tensor | None, dtype: torch.dtype) -> Tensor:
        column = weights.unsqueeze(-1)
        return (x * (column if sizes is None else zero_unused(column, sizes))).to(dtype)

    def combine(self, x: Tensor, routing: Routing, row_weights: Tensor | None) -> Tensor:
        weights = None
        if row_weights is not None:
            by_slot = routing.rows.reshape(-1, 1), None, True, self.backend
            weights = combine(row_weights.unsqueeze(1), *by_slot).view(routing.rows.shape)
        return combine(x, routing.rows, weights, True, self.backend)

    def _gathered(self, x: Tensor, routing: Routing | None) -> Tensor:
        if routing is None:
            return x
        return gather(x, routing.rows, None, routing.slots.shape[0], True, self.backend)
