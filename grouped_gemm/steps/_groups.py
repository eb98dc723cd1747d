"""Where each group's rows lie."""

import enum
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")  # a Value in a plan, and a tensor where a schedule runs an op at a time


class Rows(enum.Flag):
    DENSE = enum.auto()  # all are one group
    PACKED = enum.auto()  # one group after another, by their sizes
    STARTS = enum.auto()  # each from a start of its own; the other rows may have to stay unwritten


@dataclass(frozen=True)
class Groups(Generic[T]):
    """A row layout, which steps pass along to the kernels."""

    sizes: T | None = None
    starts: T | None = None
    by_capacity: bool = False  # the groups have equal shares of the rows, each from its first
    zero_unused: bool = True  # in results
    routed: bool = False  # the unused rows are those of dropped slots
    # What csrc/routing/routing.hpp's find_spans gives, once a kernel needs it.
    spans: T | None = None
    used: T | None = None

    @property
    def is_dense(self) -> bool:
        return self.sizes is None

    @property
    def has_gaps(self) -> bool:
        return self.starts is not None or self.spans is not None or self.by_capacity

    @property
    def layout(self) -> Rows:
        if self.is_dense:
            return Rows.DENSE
        return Rows.STARTS if self.has_gaps or not self.zero_unused else Rows.PACKED
