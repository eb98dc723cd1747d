"""All that decides which kernels a call runs, with no tensor and no row count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from grouped_gemm.steps import ROWS, TOKENS, Count, Value, dense_strides

# What an input's leading dimensions count, besides TOKENS and ROWS. The first input has the tokens.
FIXED = None
SLOTS = "slots"  # the tokens, with a row for each element
Counts = Count | str | None


class WeightUse(NamedTuple):
    """An input that is a weight, and how an op multiplies by it, in FP8 if that is asked for."""

    place: int
    transposed: bool  # the product sums over the weight's rows


@dataclass(frozen=True, eq=False)
class Schedule:
    """An op's steps.

    A call may have more tensors than it has inputs: for each WeightUse, the values and the scales
    of an FP8 copy that is kept, or None twice.
    """

    name: str
    inputs: tuple[str, ...]
    options: type[Any]  # a NamedTuple of the arguments other than tensors
    counts: Callable[[Sequence[object], Any], tuple[Counts, ...]]  # of the tensors and the options
    write: Callable[[Any, Sequence[Any], Any], Sequence[Value | None]]  # of Steps, Values, options
    has_out: bool = False  # whether its last input, if given, receives the result
    weights: Callable[[Any], Sequence[WeightUse]] = lambda _: ()


class Operand(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    starts_aligned: bool
    counts: Counts
    shape: tuple[int, ...]  # less the dimensions that count
    # If any do: () for a contiguous tensor, and None for one whose lines are not contiguous.
    strides: tuple[int, ...] | None


class Spec(NamedTuple):
    schedule: Schedule
    options: tuple[object, ...]
    operands: tuple[Any, ...]  # each an Operand's fields, or None
    dims: int  # of the first input
    keep: bool  # what the backward pass needs
    spare: bool  # what was kept is not needed again
    overlapping: bool  # `out` and an input
    reserved_sms: int
    tf32: bool
    deterministic: bool  # a row's bits must not depend on the number of rows
    default_backend: bytes | None  # GROUPED_GEMM_BACKEND
    blocking: bool  # CUDA_LAUNCH_BLOCKING
    checks: object = None  # that it has passed

    @property
    def device(self) -> torch.device:
        return Operand(*self.operands[0]).device

    def option(self, name: str) -> Any:
        """One that steers the chooser: backend, precision or steady. None if the op lacks it."""
        return getattr(self.options, name, None)

    def values(self) -> list[Value | None]:
        return [x and self._value(i, Operand(*x)) for i, x in enumerate(self.operands)]

    def _value(self, index: int, x: Operand) -> Value:
        shape: tuple[int | Count, ...] = tuple(x.shape)
        if x.counts is not FIXED:
            shape = (ROWS if x.counts is ROWS else TOKENS, *shape)
        strides = () if x.strides is None else x.strides or dense_strides(shape)
        return Value(index, x.dtype, shape, strides, 0, x.starts_aligned, x.device != self.device)
