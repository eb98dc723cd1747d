"""Where each group's rows lie."""

import enum
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")  # a Value in a plan, and a tensor where a schedule runs an op at a time


class Rows(enum.Flag):
    DENSE = enum.auto()  # all are one group
    PACKED = enum.auto()  # one group after another, by their sizes


@dataclass(frozen=True)
class Groups(Generic[T]):
    """A row layout, which steps pass along to the kernels."""

    sizes: T | None = None

    @property
    def is_dense(self) -> bool:
        return self.sizes is None

    @property
    def layout(self) -> Rows:
        return Rows.DENSE if self.is_dense else Rows.PACKED
