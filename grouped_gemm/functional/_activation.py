"""The named activations."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.dispatch import fused

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": lambda x: torch.ops.aten.gelu_(x, approximate="tanh"),
    "silu": lambda x: F.silu(x, inplace=True),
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


_BY_NAME = {name: Activation(name) for name in (*_FUNCTIONS, *_GATES)}
ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def resolve(activation: ActivationLike) -> Callable[[Tensor], Tensor]:
    if isinstance(activation, str):
        return _BY_NAME.get(activation) or Activation(activation)
    if not callable(activation):
        raise TypeError(
            f"activation is a {type(activation).__name__}; expected a name, an Activation or a "
            "callable"
        )
    return activation


def width(name: str, activation: object, n: int) -> int | None:
    """Of the activation of n features, if it is known. `name` is the weight that gives them."""
    if not isinstance(activation, Activation):
        return n if activation is None else None
    if activation.gated and n % 2:
        raise ValueError(f"{name} has N = {n}; expected an even one for {activation.name}")
    return n // 2 if activation.gated else n


def consume(activation: Activation, pre: Tensor) -> Tensor:
    """The activation, in place where torch has one kernel for it, to take half the room in L2."""
    in_place = _IN_PLACE.get(activation.name) if activation.alpha == 1 else None
    return (in_place or activation)(pre).to(pre.dtype)


def derivative(activation: Activation, pre: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `pre`. Where torch has one kernel for that, the forward is not run again."""
    name, aten = activation.name, torch.ops.aten
    if name == "relu":
        return aten.threshold_backward(grad, pre, 0)
    if name in ("gelu", "gelu_tanh"):
        return aten.gelu_backward(grad, pre, approximate="none" if name == "gelu" else "tanh")
    if name == "silu" and activation.alpha == 1 and not torch.is_grad_enabled():
        return aten.silu_backward(grad, pre)  # which has no derivative of its own
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        leaf = pre if create_graph and pre.requires_grad else pre.detach().requires_grad_()
        out = activation(leaf)
    return torch.autograd.grad(out, leaf, grad.to(out.dtype), create_graph=create_graph)[0]


# An Activation as the arguments of a custom op.
SCHEMA = "str name, str order, float alpha, float? limit, float up_offset"


def fields(activation: Activation) -> tuple[str, str, float, float | None, float]:
    a = activation
    return a.name, a.order, a.alpha, a.limit, a.up_offset


@functools.lru_cache
def rebuild(
    name: str, order: str, alpha: float, limit: float | None, up_offset: float
) -> Activation:
    return Activation(name, order=order, alpha=alpha, limit=limit, up_offset=up_offset)


@functools.lru_cache
def encode(activation: Activation) -> fused.Code:
    return fused.encode(*activation._parts())
