"""Quantises the layers of a module in place."""

from typing import TypeVar

from torch import nn

from grouped_gemm.nn._dense import FusedDense, FusedDenseGeluDense
from grouped_gemm.nn._experts import Experts
from grouped_gemm.nn._linear import GroupedLinear
from grouped_gemm.quant import quantize
from grouped_gemm.quant._weight import check_format

_LAYERS = (Experts, GroupedLinear, FusedDense, FusedDenseGeluDense)
M = TypeVar("M", bound=nn.Module)


def quantize_module(
    module: M, format: str, group_size: int | None = None, *, symmetric: bool = True
) -> M:
    """Replaces each weight of this package's experts and dense layers by a QuantizedWeight.

    Biases, routers and other modules stay as they are. A weight that layers share stays shared.
    """
    check_format(format, group_size)
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, _LAYERS)}
    if not layers:
        expected = ", ".join(kind.__name__ for kind in _LAYERS)
        raise ValueError(f"module has no layer to quantise; expected one of {expected} in it")

    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for path, layer in layers.items():
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False):
            if "bias" not in name:
                _check(f"{path}.{name}".lstrip("."), weight)  # all of them, before any is changed
                places.setdefault(id(weight), []).append((layer, name))
    for owners in places.values():
        quantized = quantize(getattr(*owners[0]), format, group_size, symmetric=symmetric)
        for owner, name in owners:
            setattr(owner, name, quantized)
    return module


def _check(name: str, weight: nn.Parameter) -> None:
    if hasattr(weight, "placements"):
        raise ValueError(f"{name} is sharded; expected a plain tensor")
    ends = weight.detach().aminmax() if weight.numel() and not weight.is_meta else ()
    if not all(end.float().isfinite() for end in ends):
        raise ValueError(f"{name} has NaN or infinity; expected finite numbers in fp32's range")
