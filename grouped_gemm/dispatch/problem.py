"""What every back end is given, and what it offers."""

from typing import NamedTuple, Protocol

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


class Backend(Protocol):
    """A module of this package that computes a Problem."""

    READS_SIZES_ON_HOST: bool

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot take the problem, or None if it can."""

    def run(self, problem: Problem) -> None:
        """Fills problem.out, which is not empty."""
