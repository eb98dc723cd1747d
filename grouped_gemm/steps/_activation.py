"""The named activations."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_ORDERS = ("gate_first", "up_first", "interleaved")


@dataclass(frozen=True)
class Activation:
    """A named activation with its options. Calling it applies it along the last dimension.

    A gated one halves the width: `(clamp(up, -limit, limit) + up_offset) * f(min(gate, limit))`.

    Args:
        name: "relu", "relu2", "gelu", "gelu_tanh" or "silu"; or the gated "reglu", "geglu" or
            "swiglu".
        order: where gate and up lie: "gate_first", "up_first", or "interleaved" with the gate at
            even positions.
        alpha: for "silu" and "swiglu", `f(x) = x * sigmoid(alpha * x)`.
        limit: clamps a gated one's inputs.
        up_offset: is added to a gated one's up half.

    Raises:
        ValueError: if the name or the order is unknown, or an option does not suit the name.

    Examples:
        >>> gpt_oss = grouped_gemm.Activation(
        ...     "swiglu", order="interleaved", alpha=1.702, limit=7, up_offset=1
        ... )
        >>> gpt_oss(torch.randn(5, 8)).shape
        torch.Size([5, 4])
    """

    name: str
    _: KW_ONLY
    order: str = "gate_first"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        names = (*_FUNCTIONS, *_GATES)
        if self.name not in names:
            raise ValueError(f"activation is {self.name!r}; expected one of {', '.join(names)}")
        if self.order not in _ORDERS:
            raise ValueError(f"order is {self.order!r}; expected one of {', '.join(_ORDERS)}")
        if self.limit is not None and not 0 < self.limit <= math.inf:
            raise ValueError(f"limit is {self.limit!r}; expected a positive number or None")
        if self.alpha != 1 and self.name not in ("silu", "swiglu"):
            raise ValueError(f"alpha is {self.alpha!r}; expected 1, since {self.name} has none")
        if not self.gated and (self.order, self.limit, self.up_offset) != ("gate_first", None, 0):
            raise ValueError(
                f"order, limit or up_offset is set; expected none, since {self.name} has no gate"
            )

    @property
    def gated(self) -> bool:
        return self.name in _GATES

    @property
    def keeps_zero(self) -> bool:
        return not self(torch.zeros(2, device="cpu")).any()

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self._function(x)
        gate, up = self._clamp(*self._split(x))
        return up * self._function(gate)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[-1] % 2:
            raise ValueError(f"x has width {x.shape[-1]}; expected an even one for {self.name}")
        half = x.shape[-1] // 2
        if self.order == "interleaved":
            first, second = x.unflatten(-1, (half, 2)).unbind(-1)
        else:
            first, second = x.unflatten(-1, (2, half)).unbind(-2)
        return (second, first) if self.order == "up_first" else (first, second)

    def _clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_offset if self.up_offset else up

    def _function(self, x: Tensor) -> Tensor:
        if self.alpha != 1:
            return x * torch.sigmoid(self.alpha * x)
        return _FUNCTIONS[_GATES.get(self.name, self.name)](x)


# Pickles, and torch.load's list of safe classes, know it by this name.
Activation.__module__ = "grouped_gemm.functional._activation"
NAMED = {name: Activation(name) for name in (*_FUNCTIONS, *_GATES)}


def parts(activation: Activation) -> dict[str, str | float]:
    """As C++ takes it."""
    return {
        "function": _GATES.get(activation.name, activation.name),
        "gate": activation.order if activation.gated else "none",
        "alpha": activation.alpha,
        "limit": activation.limit or math.inf,
        "up_offset": activation.up_offset,
    }


def derivative(activation: Activation, pre: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `pre`. It needs no autograd, and can itself be differentiated."""
    if not activation.gated:
        return _through_function(activation, pre, grad)
    gate, up = activation._split(pre)
    clamped, factor = activation._clamp(gate, up)
    grad_gate = _through_function(activation, clamped, grad * factor)
    grad_up = grad * activation._function(clamped)
    if activation.limit is not None:
        grad_gate = torch.where(gate > activation.limit, 0, grad_gate)
        grad_up = torch.where(up.abs() > activation.limit, 0, grad_up)
    pair = (grad_up, grad_gate) if activation.order == "up_first" else (grad_gate, grad_up)
    return torch.stack(pair, -1 if activation.order == "interleaved" else -2).flatten(-2)


def _through_function(activation: Activation, x: Tensor, grad: Tensor) -> Tensor:
    name, aten = _GATES.get(activation.name, activation.name), torch.ops.aten
    if name in ("relu", "relu2"):
        return aten.threshold_backward(grad if name == "relu" else grad * (2 * x), x, 0)
    if name in ("gelu", "gelu_tanh"):
        return aten.gelu_backward(grad, x, approximate="none" if name == "gelu" else "tanh")
    if name != "silu":
        raise NotImplementedError(f"{name} has no derivative")
    x = x if activation.alpha == 1 else activation.alpha * x
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)  # which has no derivative of its own
    sigmoid = torch.sigmoid(x)
    return grad * (sigmoid * (1 + x * (1 - sigmoid)))
