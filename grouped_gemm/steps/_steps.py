"""A product, with the steps before and after it that a back end may fuse."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from grouped_gemm.quant.formats import BY_CODE, Packing
from grouped_gemm.steps._activation import Activation
from grouped_gemm.steps._groups import Groups
from grouped_gemm.steps._value import Value


class Weights(enum.Enum):
    PLAIN = "plain"
    QUANTIZED = "quantised"  # by 16-bit rows
    FP8 = "FP8"  # by rows that are cast to it


class Fusion(enum.Flag):
    """The steps that a product's kernel may do too."""

    NONE = 0
    GATHER = enum.auto()
    ACTIVATE = enum.auto()
    DIFFERENTIATE = enum.auto()
    ADAPTER = enum.auto()
    ENDING = enum.auto()
    COLUMN_SUMS = enum.auto()

    def words(self) -> str:
        names = [name for name, each in Fusion.__members__.items() if each and each in self]
        return ", ".join(name.lower().replace("_", " ") for name in names)


@dataclass(frozen=True)  # torch 2.6 cannot trace a NamedTuple's properties
class Quantized:
    """A stack of quantised matrices [E, N, K], or of their transposes."""

    parts: tuple[Any, ...]  # the buffers of formats.Packed
    packing: Packing
    transposed: bool = False

    @property
    def bits(self) -> int:
        return BY_CODE[self.packing.code].bits

    @property
    def mT(self) -> "Quantized":
        return Quantized(self.parts, self.packing, not self.transposed)

    @property
    def shape(self) -> tuple[int, int, int]:
        count, n, k = self.packing.matrices, self.packing.n, self.packing.k
        return (count, k, n) if self.transposed else (count, n, k)


Weight = Value | Quantized
_Stack = TypeVar("_Stack", bound=Weight | None)
Adapter = tuple[Value, Value]  # [M, r] and [E, r, N], whose product is added


def weight(parts: Sequence[Any], packing: tuple[int, ...] | None) -> Any:
    """From an op's four arguments for it, of which a plain weight takes the first."""
    return parts[0] if packing is None else Quantized(tuple(parts), Packing(*packing))


class Sorted(NamedTuple):
    """What the sort gives. csrc/routing/routing.hpp says how `rows` marks dropped slots."""

    slots: Any  # [M], each sorted row's
    rows: Any  # [T, k], each slot's


class Scaled(NamedTuple):
    """Rows in e4m3, with contiguous fp32 scales: [T, 1], or one for each 128 values."""

    rows: Value
    scales: Value


class Activate(NamedTuple):
    """out = row_weights * activation(the product). `pre` receives the product too."""

    activation: Activation
    row_weights: Value | None = None
    pre: Value | None = None


class Differentiate(NamedTuple):
    """With G the product, s the row weights and A = activation(pre): out = s G activation'(pre).

    `out` may be `pre`. The last three fields receive results too, if they are given.
    """

    activation: Activation
    pre: Value
    row_weights: Value | None = None
    addend: Value | None = None  # [M, 1]
    rows: Value | None = None  # Sorted's
    scaled: Value | None = None  # s A
    grad_weights: Value | None = None  # sum(G A) + addend; by slot if `rows` is given
    grad_bias: Value | None = None  # each group's column sums of `out`


class Ending(NamedTuple):
    """What `linear` does around its activation. The matrices are contiguous."""

    whole_bias: Value | None  # of the product's shape, added before the activation
    residual: Value | None  # of the result's shape
    multiplies: bool  # by the residual, in place of adding it
    relu: bool  # after all else


class Product(NamedTuple):
    """One grouped product, with checked shapes and types, and any strides.

    Without trans_a: a [M, K], b [E, K, N], bias [E, N] or None, out [M, N].
    With trans_a: a [M, K], b [M, N], out [E, K, N].
    `out` overlaps no input. It has the inputs' type, or is fp32. An epilogue's tensors are
    contiguous, as is `out` with one.
    """

    a: Value
    b: Weight
    groups: Groups[Value]
    out: Value
    bias: Value | None = None
    trans_a: bool = False
    accumulate: bool = False
    gather: Sorted | None = None  # with it, `a` holds the tokens
    epilogue: Activate | Differentiate | None = None
    adapter: Adapter | None = None
    ending: Ending | None = None
    column_sums: Value | None = None  # [K], which receives a's, if trans_a and the product is dense
    may_round: bool = False  # an fp32 result to the inputs' type
    fp8: bool = False  # b is FP8, and a's rows are to be cast to it
    arrived: Scaled | None = None  # what `a` stands for, if FP8 rows need no cast
    row_scales: Value | None = None  # by sorted row, once `a` is FP8

    def check(self) -> None:
        """A forward pass has checked this. But `Module.to` changes what that pass has saved."""
        a, b, step = self.a, self.b, self.epilogue
        fits = self.trans_a or self.depth == b.shape[-2]
        fits &= not (sizes := self.groups.sizes) or sizes.shape[0] == self.experts
        if isinstance(step, Differentiate):
            fits &= step.pre.shape[1] == self.width * (1 + step.activation.gated)
        factor = None
        if self.adapter is not None:
            projected, factor = self.adapter
            fits &= factor.shape == (self.experts, projected.shape[1], self.width)
        for x in (b, self.bias, factor):
            if isinstance(x, Value) and (x.dtype != a.dtype or x.on_host or not fits):
                raise RuntimeError(
                    f"an operand is now {x}{', on another device' * x.on_host}, beside rows of "
                    f"{a}; expected each to keep its type, device and shape until the backward pass"
                )

    @property
    def weights(self) -> Weights:
        if isinstance(self.b, Quantized):
            return Weights.FP8 if self.fp8 else Weights.QUANTIZED
        return Weights.PLAIN

    @property
    def has_sizes_on_device(self) -> bool:
        return self.groups.sizes is not None and not self.groups.sizes.on_host

    @property
    def plain(self) -> Value:
        assert isinstance(self.b, Value)
        return self.b

    @property
    def packed(self) -> Quantized:
        assert isinstance(self.b, Quantized)
        return self.b

    @property
    def fusions(self) -> Fusion:
        found = Fusion.NONE
        for fusion, is_there in (
            (Fusion.GATHER, self.gather is not None),
            (Fusion.ACTIVATE, isinstance(self.epilogue, Activate)),
            (Fusion.DIFFERENTIATE, isinstance(self.epilogue, Differentiate)),
            (Fusion.ADAPTER, self.adapter is not None),
            (Fusion.ENDING, self.ending is not None),
            (Fusion.COLUMN_SUMS, self.column_sums is not None),
        ):
            found |= fusion if is_there else Fusion.NONE
        return found

    @property
    def bare(self) -> "Product":
        """With nothing fused."""
        return self._replace(
            gather=None, epilogue=None, adapter=None, ending=None, column_sums=None
        )

    @property
    def step_name(self) -> str:
        """Of the last step that it fuses."""
        step = self.epilogue
        if self.column_sums or (isinstance(step, Differentiate) and step.grad_bias is not None):
            return "column sums"
        return type(step).__name__.lower()

    @property
    def experts(self) -> int:
        return (self.out if self.trans_a else self.b).shape[0]

    @property
    def depth(self) -> int:
        return self.a.shape[1]

    @property
    def width(self) -> int:
        return self.b.shape[-1]


def as_stack(x: _Stack, dims: int = 3) -> _Stack:
    """A dense weight or bias as a stack of one."""
    return cast(_Stack, x.unsqueeze(0)) if isinstance(x, Value) and len(x.shape) < dims else x
