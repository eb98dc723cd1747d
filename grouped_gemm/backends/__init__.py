"""The back ends, which turn steps into launches or into torch's ops. The only callers of C++."""

from typing import Protocol

import torch

from grouped_gemm.backends import blaslt, cutlass, grouped_mm, hopper, torch_loop
from grouped_gemm.backends._program import launch_now, make_program
from grouped_gemm.runtime import Machine
from grouped_gemm.steps import Builder, Product

__all__ = ["BACKENDS", "Backend", "launch_now", "make_program"]


class Backend(Protocol):
    """A module of this package that computes a Product."""

    READS_SIZES_ON_HOST: bool
    DTYPES: tuple[torch.dtype, ...]

    def unavailability(self, machine: Machine) -> str | None:
        """Why it cannot run there at all, or None if it can."""

    def refusal(self, product: Product, machine: Machine) -> str | None:
        """Why it cannot take the product with its gather and its epilogue, or None if it can."""

    def lower(self, builder: Builder, product: Product) -> None:
        """Fills product.out, which is not empty. The sizes lie where it reads them."""


# The fastest first. The last takes everything.
BACKENDS: dict[str, Backend] = {
    "hopper": hopper,
    "grouped_mm": grouped_mm,
    "cutlass": cutlass,
    "blaslt": blaslt,
    "torch": torch_loop,
}
