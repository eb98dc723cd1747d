"""What every back end is given, and what it offers."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Problem(NamedTuple):
    """One grouped product, with checked shapes and types, and any strides.

    Without trans_a: a [M, K], b [E, K, N], bias [E, N] or None, out [M, N].
    With trans_a: a [M, K], b [M, N], out [E, K, N].
    `out` overlaps no input. It has the inputs' type, or is fp32.
    """

    a: Tensor
    b: Tensor
    sizes: Tensor
    bias: Tensor | None
    out: Tensor
    trans_a: bool
    accumulate: bool

    def deliver(self, result: Tensor | None) -> None:
        """Puts a result that was computed elsewhere into `out`. None says that it is there."""
        if result is not None:
            (self.out.add_ if self.accumulate else self.out.copy_)(result)


class Backend(Protocol):
    """A module of this package that computes a Problem."""

    READS_SIZES_ON_HOST: bool
    DTYPES: tuple[torch.dtype, ...]

    def unavailability(self, device: torch.device) -> str | None:
        """Why it cannot run on the device at all, or None if it can."""

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot take a problem of such a device and type, or None if it can."""

    def run(self, problem: Problem) -> Tensor | None:
        """Fills problem.out, which is not empty; or leaves it, and returns the result."""
