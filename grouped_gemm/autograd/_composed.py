"""Runs the layer's schedule as one op for each step, with autograd between them.

That is for a callable activation, and for a second derivative.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grouped_gemm.autograd._product import product
from grouped_gemm.autograd._routing import combine, gather, sort_slots
from grouped_gemm.backends.spans import zero_unused
from grouped_gemm.plan import BackwardOptions, LayerOptions, ProductInputs, ProductOptions
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import Groups, Quantized, Sorted


class Composed:
    """It has those of plan.Steps's methods that the forward pass calls."""

    weighs_early = False  # which would take passes of its own

    def __init__(
        self,
        options: LayerOptions | BackwardOptions,
        sorted: Sequence[Tensor] | None = None,
        rows: int | None = None,
    ) -> None:
        """`sorted` is the result of the sort, if that is known. `rows` is as for the sort."""
        self.backend, self.precision, self.sorted = options.backend, options.precision, sorted
        self.rows = rows
        # Rows that came in FP8 are wide by now, and a second cast would round them again.
        self.up_precision = None if options.rows_dtype else options.precision

    def groups(self, sizes: Tensor | None, starts: Tensor | None) -> Groups[Tensor]:
        """Unused rows are always zeroed, since an activation's parameters may sum over them."""
        return Groups(sizes, starts)

    def routed(self, sizes: Tensor) -> Groups[Tensor]:
        return Groups(sizes)

    def sort(
        self, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> tuple[Sorted, Tensor, Tensor]:
        slots, rows, sizes = self.sorted or sort_slots(ids, experts, self.backend, self.rows)
        by_slot = weights.to(weight_dtype(dtype)).reshape(-1, 1), rows.reshape(-1, 1)
        by_row = gather(*by_slot, None, slots.shape[0], True, self.backend)
        return Sorted(slots, rows), sizes, by_row.squeeze(1)

    def convert(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def product(
        self,
        a: Tensor,
        b: Tensor | Quantized,
        groups: Groups[Tensor],
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
        routing: Sorted | None = None,
        adapter: tuple[Tensor, Tensor] | None = None,
        out: None = None,
        is_up: bool = False,
    ) -> Tensor:
        a = self._gathered(a, routing)
        (values, *parts), packing = (b, None, None, None), None
        if isinstance(b, Quantized):
            (values, *parts), packing = b.parts, tuple(b.packing)
        options = ProductOptions(
            None,
            self.backend,
            packing,
            trans_b=bool(packing),
            dtype=dtype,
            precision=self.up_precision if is_up else self.precision,
        )
        y = product(ProductInputs(a, values, bias, groups.sizes, groups.starts, *parts), options)[0]
        return y if adapter is None else y + self.low_rank(*adapter, groups, None, dtype)

    def low_rank(
        self,
        a: Tensor,
        b: Tensor,
        groups: Groups[Tensor],
        routing: Sorted | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        tensors = ProductInputs(self._gathered(a, routing), b, None, groups.sizes, groups.starts)
        return product(tensors, ProductOptions(backend=self.backend, dtype=dtype))[0]

    def adapter(
        self,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        groups: Groups[Tensor],
        routing: Sorted | None,
        gathers: bool,
    ) -> tuple[Tensor, Tensor]:
        return self.low_rank(x, a.mT, groups, routing if gathers else None), b.mT

    def activated(
        self,
        a: Tensor,
        b: Tensor | Quantized,
        groups: Groups[Tensor],
        bias: Tensor | None,
        activation: Callable[[Tensor], Tensor],
        row_weights: Tensor | None,
        routing: Sorted | None,
        adapter: tuple[Tensor, Tensor] | None,
        *_: object,
    ) -> tuple[Tensor, None]:
        """What the activation makes of the unused rows, the next product ignores."""
        assert row_weights is None
        pre = self.product(a, b, groups, bias, None, routing, adapter, is_up=True)
        return activation(pre).to(a.dtype), None

    def weigh(
        self, x: Tensor, weights: Tensor, groups: Groups[Tensor], dtype: torch.dtype
    ) -> Tensor:
        column, sizes = weights.unsqueeze(-1), groups.sizes
        return (x * (column if sizes is None else zero_unused(column, sizes, groups.starts))).to(
            dtype
        )

    def combine(self, x: Tensor, routing: Sorted, row_weights: Tensor | None) -> Tensor:
        weights = None
        if row_weights is not None:
            by_slot = routing.rows.reshape(-1, 1), None, True, self.backend
            weights = combine(row_weights.unsqueeze(1), *by_slot).view(routing.rows.shape)
        return combine(x, routing.rows, weights, True, self.backend)

    def _gathered(self, x: Tensor, routing: Sorted | None) -> Tensor:
        if routing is None:
            return x
        return gather(x, routing.rows, None, routing.slots.shape[0], True, self.backend)
