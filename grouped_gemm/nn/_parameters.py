"""Makes and initialises parameters as nn.Linear does."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.quant import QuantizedWeight, upgrade
from grouped_gemm.runtime import checks
from grouped_gemm.runtime.checks import MAX_DIMENSION, MAX_EXPERTS


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__"):
            raise TypeError(f"{name} is {count!r}; expected an integer")
        low, high = (1, MAX_EXPERTS) if name == "num_experts" else (0, MAX_DIMENSION)
        if not low <= operator.index(count) <= high:
            raise ValueError(f"{name} is {count}; expected {low} to {high}")


def checked_precision(precision: str | None) -> str | None:
    checks.precision(precision, {})
    return precision


def parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def reset_linear(weight: Tensor, bias: Tensor | None = None) -> None:
    """For weights [..., out, in]. nn.init would count a leading dimension into the fan-in."""
    if isinstance(weight, QuantizedWeight):
        raise TypeError("the weight is quantised; expected a reset before that")
    bound = weight.shape[-1] ** -0.5 if weight.shape[-1] else 0
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)


def describe(module: nn.Module, *names: str, bias: Tensor | None) -> str:
    parts = [*(f"{name}={getattr(module, name)}" for name in names), f"bias={bias is not None}"]
    precision = getattr(module, "precision", None)
    return ", ".join([*parts, f"precision={precision!r}"] if precision else parts)


class Quantizable(nn.Module):
    """A module whose weights may be quantised."""

    precision: str | None = None  # for a pickle that has none

    def _weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade(self)
