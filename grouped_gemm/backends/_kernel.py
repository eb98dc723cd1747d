"""A product kernel as data: what it takes, when it is worth it, and how it is lowered."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from grouped_gemm.runtime import Machine
from grouped_gemm.steps import Builder, Fusion, Product, Quantized, Rows, Weights

Reason = str | None  # against something, or None if there is none


class Request(NamedTuple):
    """What a call asks of all of its products."""

    builder: Builder
    forced: str | None  # a back end, by the argument or by GROUPED_GEMM_BACKEND
    by_argument: bool
    steady: bool  # a dense product's row must have the same bits in any batch
    within_limit: bool  # of rows

    @property
    def machine(self) -> Machine:
        return self.builder.machine

    def against(self, backend: str) -> Reason:
        return None if self.forced in (None, backend) else f"the back end is {self.forced}"


def _none(*_: object) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    backend: str
    unavailability: Callable[[Machine], Reason]
    dtypes: Mapping[torch.dtype, int]  # each with the oldest of NVIDIA's architectures for it
    lower: Callable[[Builder, Product], None]  # fills `out`, which is not empty
    weights: Weights = Weights.PLAIN
    rows: Rows = Rows.PACKED  # a dense product can be given sizes
    fusions: Fusion = Fusion.NONE
    reads_sizes_on_host: bool = False
    sums_either_way: bool = False  # over a quantised weight's rows too
    in_place: bool = True  # a derivative may overwrite the pre-activation
    only_whole: bool = False  # it is chosen only if it takes all that is fused to the product
    limits: Callable[[Request, Product], Reason] = _none  # those that the fields cannot say
    # These two do not count if its back end is forced.
    against_machine: Callable[[Machine], Reason] = _none
    against_product: Callable[[Request, Product], Reason] = _none
    against_gathering: Callable[[Builder, Product], Reason] = _none
    # It has a pass before it in any case, which can gather the rows.
    gather_in_pass: Callable[[Builder, Product], Product] | None = None

    def is_for(self, product: Product) -> bool:
        has_layout = product.groups.layout in self.rows or Rows.PACKED in self.rows
        return product.weights is self.weights and has_layout

    def takes_starts(self, product: Product) -> bool:
        """A weight whose columns are out of order has a pass for packed rows, unless in torch."""
        reorders = isinstance(product.b, Quantized) and product.b.packing.has_order
        return Rows.STARTS in self.rows and (self.sums_either_way or not reorders)

    def writes_only_used(self, product: Product) -> bool:
        """Where a copy stands between the kernel and `out`, it writes all rows."""
        out = product.out
        is_whole = out.is_contiguous and out.is_aligned(True) and not out.padding
        return (is_whole and not product.a.padding) or self.reads_sizes_on_host

    def unfitness(self, machine: Machine, dtype: torch.dtype) -> Reason:
        if reason := self.unavailability(machine):
            return reason
        if dtype not in self.dtypes:
            kinds = " and ".join(map(str, self.dtypes))
            beside = " with a QuantizedWeight" if self.weights is Weights.QUANTIZED else ""
            return f"it takes {kinds}{beside}, and the inputs are {dtype}"
        if machine.is_nvidia and machine.sm < (oldest := self.dtypes[dtype]):
            name = str(dtype).removeprefix("torch.")
            return f"it takes {name} from sm_{oldest} on, and this GPU is sm_{machine.sm}"
        return None

    def refusal(self, request: Request, product: Product) -> Reason:
        """Why it cannot take the product with all that is fused to it."""
        if reason := self.unfitness(request.machine, product.a.dtype):
            return reason
        if product.fusions not in self.fusions:
            return f"it fuses {self.fusions.words() or 'nothing'}"
        return self.limits(request, product)
