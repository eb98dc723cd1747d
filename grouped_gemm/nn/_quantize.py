"""Quantises the layers of a module in place."""

import importlib
from typing import Any, TypeVar, cast

from torch import nn

from grouped_gemm.nn._dense import FusedDense, FusedDenseGeluDense
from grouped_gemm.nn._experts import Experts, SharedExperts
from grouped_gemm.nn._linear import GroupedLinear
from grouped_gemm.nn._peft import follow_peft
from grouped_gemm.quant import QuantizedWeight, check_format, quantize
from grouped_gemm.runtime.progress import progress

_LAYERS = (Experts, SharedExperts, GroupedLinear, FusedDense, FusedDenseGeluDense)
M = TypeVar("M", bound=nn.Module)


def quantize_module(
    module: M, format: str, group_size: int | None = None, *, symmetric: bool = True
) -> M:
    """Quantises the weights of our layers and of transformers' experts, in place.

    Biases, routers and other modules stay as they are. A weight that layers share stays shared, and
    one that has this format already stays as it is.

    Args:
        module: a layer, or any model that holds some.
        format: "int8", "int4", "mxfp4", "nvfp4" or "fp8".
        group_size: how many values along K share a scale. For integers it is 32, 64 or 128, and for
            "fp8" 128, which means blocks of 128 by 128. None gives them one scale for each output
            channel, and the four-bit floats their own size.
        symmetric: False gives each group of integers a zero point too.

    Returns:
        The module.

    Raises:
        ValueError: if the format or the group size is unknown, or a weight has another format.

    Examples:
        >>> layer = grouped_gemm.nn.MoE(64, 32, num_experts=4, top_k=2)
        >>> grouped_gemm.nn.quantize_module(layer, "int4", 32).experts.down_proj.format
        'int4'
    """
    group_size = check_format(format, group_size, symmetric)[1]
    weights = [
        (f"{path}.{name}".lstrip("."), layer, name)
        for path, layer in module.named_modules()
        if isinstance(layer, _LAYERS)
        for name in layer._weight_names()
    ]
    integration = _transformers(module)
    theirs = list(integration.experts_weights(module)) if integration else []
    if not weights + theirs:
        expected = ", ".join(kind.__name__ for kind in _LAYERS)
        raise ValueError(
            f"module has no layer to quantise; expected one of {expected} or transformers' experts"
        )

    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for title, layer, name in weights + theirs:  # all are checked before any is changed
        weight = getattr(layer, name)
        if isinstance(weight, QuantizedWeight):
            _check_same(title, weight, (format, group_size, symmetric))
        elif name not in layer._parameters:
            raise ValueError(
                f"{title} is computed by a parametrisation or a hook; expected a parameter, "
                "such as torch.nn.utils.parametrize.remove_parametrizations leaves"
            )
        else:
            _check(title, weight)
            places.setdefault(id(weight), []).append((layer, name))
    for owners in progress(list(places.values()), "Quantising"):
        weight, turned = getattr(*owners[0]), getattr(owners[0][0], "is_transposed", False)
        new = quantize(weight.mT if turned else weight, format, group_size, symmetric=symmetric)
        new = cast(QuantizedWeight, new.mT) if turned else new
        for owner, name in owners:
            setattr(owner, name, new)
    for part in module.modules():
        follow_peft(part)
    if theirs:
        integration.mark_quantized(module)
    return module


def _transformers(module: nn.Module) -> Any:
    """Our integration, which imports transformers, if the module has experts of theirs."""
    for part in module.modules():
        is_llama4 = type(part).__name__ == "Llama4TextMoe"
        if is_llama4 or (hasattr(part, "has_gate") and hasattr(part, "config")):
            return importlib.import_module("grouped_gemm.integrations.transformers")
    return None


def _check_same(name: str, weight: QuantizedWeight, asked: tuple[str, int | None, bool]) -> None:
    if (weight.format, weight.group_size, weight.zeros is None) != asked:
        raise ValueError(
            f"{name} is already quantised, as {weight.format} with group_size={weight.group_size} "
            f"and symmetric={weight.zeros is None}; expected a plain weight, since a second "
            "rounding would add to the first"
        )


def _check(name: str, weight: nn.Parameter) -> None:
    if hasattr(weight, "placements"):
        raise ValueError(f"{name} is sharded; expected a plain tensor")
    ends = weight.detach().aminmax() if weight.numel() and not weight.is_meta else ()
    if not all(end.float().isfinite() for end in ends):
        raise ValueError(f"{name} has NaN or infinity; expected finite numbers in fp32's range")
