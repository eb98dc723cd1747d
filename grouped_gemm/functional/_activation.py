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

    A gated one halves the width: (clamp(up, -limit, limit) + up_offset) * f(min(gate, limit)).

    Args:
        name: relu, relu2, gelu, gelu_tanh or silu; or the gated swiglu, geglu or reglu.
        order: where gate and up lie: "gate_first", "up_first" or "interleaved" (gate even).
        alpha: for silu and swiglu, f(x) = x * sigmoid(alpha * x).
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

    def _parts(self) -> tuple[str, str | None, float, float | None, float]:
        """f's name, the order if there is a gate, and the three numbers."""
        function, order = _GATES.get(self.name, self.name), self.order if self.gated else None
        return function, order, self.alpha, self.limit, self.up_offset

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self._function(x)
        if x.shape[-1] % 2:
            raise ValueError(f"x has width {x.shape[-1]}; expected an even one for {self.name}")
        half = x.shape[-1] // 2
        if self.order == "interleaved":
            gate, up = x.unflatten(-1, (half, 2)).unbind(-1)
        else:
            gate, up = x.unflatten(-1, (2, half)).unbind(-2)
        if self.order == "up_first":
            gate, up = up, gate
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + self.up_offset if self.up_offset else up) * self._function(gate)

    def _function(self, x: Tensor) -> Tensor:
        if self.alpha != 1:
            return x * torch.sigmoid(self.alpha * x)
        return _FUNCTIONS[_GATES.get(self.name, self.name)](x)


ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def resolve(activation: ActivationLike) -> Callable[[Tensor], Tensor]:
    if isinstance(activation, str):
        return Activation(activation)
    if not callable(activation):
        raise TypeError(
            f"activation is a {type(activation).__name__}; expected a name, an Activation or a "
            "callable"
        )
    return activation
