"""Records a plan while the chooser and the back ends make it."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.runtime import Machine, layout
from grouped_gemm.steps._steps import Product, Weight
from grouped_gemm.steps._value import Count, Value, dense_strides

_MOST_ROWS = 2**62
Arguments = dict[str, Value | float | str | None]  # of a launch


class Launch(NamedTuple):
    """A call of the launcher of that name, in one of csrc's launchers.cpp."""

    name: str
    arguments: dict[str, Value | float | str]

    def values(self) -> Iterator[Value]:
        return (x for x in self.arguments.values() if isinstance(x, Value))


class Run(NamedTuple):
    """A call of torch's ops. The function gets a tensor for a Value, and a number for a Count."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    result: Value | None = None  # the buffer that it returns

    @property
    def name(self) -> str:
        return f"torch.{self.function.__name__.strip('_')}"

    def values(self) -> Iterator[Value]:
        return (x for x in (*self.arguments, self.result) if isinstance(x, Value))


class Builder:
    def __init__(
        self, inputs: int, rows: int, tf32: bool, deterministic: bool, machine: Machine
    ) -> None:
        self.inputs, self.rows = inputs, rows
        self.tf32, self.deterministic, self.machine = tf32, deterministic, machine
        self.row_range = range(_MOST_ROWS)  # for which all that was asked has the same answer
        self.buffers: dict[int, Value] = {}
        self.instructions: list[Launch | Run] = []
        self.notes: dict[str, int] = {}  # each with the instruction that it comes before
        self.warnings: list[str] = []

    def rows_pass(self, test: Callable[[int], bool]) -> bool:
        """The only way to the row count. The test may change its answer once as the count grows."""
        answer, known = test(self.rows), self.row_range
        place = self.rows - known.start
        first = bisect.bisect_left(known, True, 0, place, key=lambda n: test(n) == answer)
        self.row_range = known[
            first : bisect.bisect_left(known, True, place, key=lambda n: test(n) != answer)
        ]
        return answer

    def is_empty(self, value: Weight) -> bool:
        varies = any(isinstance(size, Count) for size in value.shape)
        return 0 in value.shape or (varies and self.rows_pass(lambda rows: rows == 0))

    def is_void(self, product: Product) -> bool:
        return self.is_empty(product.out) or product.depth == 0 or self.is_empty(product.b)

    def empty(
        self, shape: Sequence[int | Count], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Value:
        index = self.inputs + len(self.buffers)
        self.buffers[index] = Value(index, dtype, tuple(shape), dense_strides(shape, order))
        return self.buffers[index]

    def empty_aligned(self, shape: Sequence[Any], dtype: torch.dtype) -> Value:
        *leading, columns = shape
        whole = self.empty((*leading, columns + layout.padding(columns, dtype)), dtype)
        return whole.narrow(-1, 0, columns)

    def launch(self, name: str, **arguments: Value | float | str | None) -> None:
        """What is None or False is left out."""
        given = {key: x for key, x in arguments.items() if x is not None and x is not False}
        self.instructions.append(Launch(name, given))

    def run(self, function: Callable[..., object], *arguments: object) -> None:
        self.instructions.append(Run(function, arguments))

    def produce(self, out: Value, function: Callable[..., Tensor], *arguments: object) -> Value:
        """For a function that returns a new, contiguous tensor, which becomes `out` if it can."""
        whole = self.buffers.get(out.buffer)
        covers = out.is_contiguous and (whole == out or (len(out.shape) > 1 and whole == out.mT))
        used = any(x.buffer == out.buffer for step in self.instructions for x in step.values())
        result = out if covers and not used else self.empty(out.shape, out.dtype)
        self.instructions.append(Run(function, arguments, result))
        return out if result is out else self.copy(result, out)

    def copy(self, source: Value, target: Value, accumulate: bool = False) -> Value:
        self.run(Tensor.add_ if accumulate else Tensor.copy_, target, source)
        return target

    def contiguous(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        if value.is_contiguous and dtype in (None, value.dtype):
            return value
        return self.copy(value, self.empty(value.shape, dtype or value.dtype))

    def flat(self, value: Value) -> Value:
        """Contiguous and on 16 bytes."""
        if value.starts_aligned:
            return self.contiguous(value)
        return self.copy(value, self.empty(value.shape, value.dtype))

    def refused(self, choice: str, reason: str | None) -> bool:
        """Notes why a faster choice is not made, if there is a reason."""
        if reason:
            self.notes.setdefault(f"not {choice}: {reason}", len(self.instructions))
        return bool(reason)

    def warn(self, text: str) -> None:
        """At the plan's first use."""
        self.warnings += [text] * (text not in self.warnings)
