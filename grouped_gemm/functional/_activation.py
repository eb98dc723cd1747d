"""An activation as an argument: a name, an Activation, or any callable.

A subclass of Activation may compute anything, so it counts as a callable.
"""

from collections.abc import Callable

from torch import Tensor

from grouped_gemm.steps import NAMED, Activation

ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def resolve(activation: ActivationLike) -> Callable[[Tensor], Tensor]:
    if isinstance(activation, str):
        return NAMED.get(activation) or Activation(activation)
    if not callable(activation):
        raise TypeError(
            f"activation is a {type(activation).__name__}; expected a name, an Activation or a "
            "callable"
        )
    return activation


def width(name: str, activation: object, n: int) -> int | None:
    """Of the activation of n features, if it is known. `name` is the weight that gives them."""
    if type(activation) is not Activation:
        return n if activation is None else None
    if activation.gated and n % 2:
        raise ValueError(f"{name} has N = {n}; expected an even one for {activation.name}")
    return n // 2 if activation.gated else n
