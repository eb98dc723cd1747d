"""All that decides which kernels a call runs, with no tensor and no row count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from grouped_gemm.quant.formats import Packing
from grouped_gemm.steps import ROWS, TOKENS, Activation, Quantized, Value, dense_strides

# What an input's leading dimensions count, besides TOKENS and ROWS. The first input has the tokens.
FIXED = None
SLOTS = "slots"  # the tokens, with a row for each element


class Options(NamedTuple):
    """An op's arguments other than tensors. Each op reads the fields that it has a use for."""

    activation: Activation | None = None
    backend: str | None = None
    packing: tuple[int, ...] | None = None  # a Packing, if b or up is quantised
    down_packing: tuple[int, ...] | None = None
    trans_a: bool = False
    trans_b: bool = False
    accumulate: bool = False
    dtype: torch.dtype | None = None  # the result's
    order: tuple[int, ...] | None = None  # of the result's dimensions in memory, outermost first
    needs: tuple[bool, ...] | None = None  # which gradients
    move: str | None = None  # gather, combine or dots
    owned: bool = True  # whether each sorted row belongs to a slot
    experts: int = 0  # to sort by
    precision: str | None = None  # of the products by a weight
    recompute: bool = False  # the pre-activation, in place of keeping it
    defers: tuple[bool, ...] | None = None  # whether up's and down's gradients are left to OUTER
    ending: tuple[bool, ...] | None = None  # the last two fields of an Ending
    steady: bool = False  # a dense product's row has the same bits in any batch, if ours can run it
    rule: tuple[int, ...] | None = None  # the router's Rule
    scale: float = 1.0  # of the router's weights
    reserved_sms: int = 0  # which an op sets as the last field


class WeightUse(NamedTuple):
    """An input that is a weight, and how an op multiplies by it."""

    place: int
    copy: int  # this input and the next are free if the weight is plain, and may hold its FP8 copy
    transposed: bool  # the product sums over the weight's rows


@dataclass(frozen=True, eq=False)
class Schedule:
    """An op's steps."""

    name: str
    inputs: tuple[str, ...]
    counts: Callable[[Sequence[Any], Options], Sequence[Any]]  # what each input counts
    write: Callable[[Any, Sequence[Any], Options], Sequence[Value | None]]  # to Steps
    has_out: bool = False  # whether its last input, if given, receives the result
    weights: Callable[[Options], Sequence[WeightUse]] = lambda _: ()


class Operand(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    starts_aligned: bool
    counts: Any
    shape: tuple[int, ...]  # less the dimensions that count
    # If any do: () for a contiguous tensor, and None for one whose lines are not contiguous.
    strides: tuple[int, ...] | None


class Spec(NamedTuple):
    schedule: Schedule
    options: Options
    operands: tuple[Any, ...]  # each an Operand's fields, or None
    dims: int  # of the first input
    keep: bool  # what the backward pass needs
    spare: bool  # what was kept is not needed again
    overlapping: bool  # `out` and an input
    tf32: bool
    deterministic: bool  # a row's bits must not depend on the number of rows
    default_backend: bytes | None  # GROUPED_GEMM_BACKEND
    blocking: bool  # CUDA_LAUNCH_BLOCKING
    checks: object = None  # that it has passed

    @property
    def device(self) -> torch.device:
        return Operand(*self.operands[0]).device

    def values(self) -> list[Value | None]:
        return [x and self._value(i, Operand(*x)) for i, x in enumerate(self.operands)]

    def _value(self, index: int, x: Operand) -> Value:
        shape: tuple[Any, ...] = tuple(x.shape)
        if x.counts is not FIXED:
            shape = (ROWS if x.counts is ROWS else TOKENS, *shape)
        strides = () if x.strides is None else x.strides or dense_strides(shape)
        return Value(index, x.dtype, shape, strides, 0, x.starts_aligned, x.device != self.device)


def weight(parts: Sequence[Any], packing: tuple[int, ...] | None) -> Any:
    """From an op's four arguments for it, of which a plain weight takes the first."""
    return parts[0] if packing is None else Quantized(tuple(parts), Packing(*packing))
