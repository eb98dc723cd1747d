"""from_checkpoint: finds the format's reader, and joins what it reads into one weight."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.quant._weight import QuantizedWeight, wrap
from grouped_gemm.quant.checkpoints import (
    _auto_round,
    _awq,
    _compressed_tensors,
    _fp8,
    _gpt_oss,
    _gptq,
    _modelopt,
)
from grouped_gemm.quant.checkpoints._layer import (
    VALUES,
    Config,
    Matrix,
    StoredLinear,
    mapping,
    option,
    section,
)
from grouped_gemm.quant.formats import PARTS

_KEYS = "quantization_config", "compression_config"  # the second in older compressed-tensors
_READERS: dict[str, Callable[[StoredLinear, Config], Matrix]] = {
    "gptq": _gptq.read,
    "awq": _awq.read,
    "compressed-tensors": _compressed_tensors.read,
    "auto-round": _auto_round.read,
    "mxfp4": _gpt_oss.read,
    "modelopt": _modelopt.read,
    "fp8": _fp8.read,
}


def from_checkpoint(
    tensors: Mapping[str, Tensor],
    names: str | Sequence[str | Sequence[str]],
    config: Config,
    *,
    interleave: bool = False,
    aliases: Callable[[str], Sequence[str]] = lambda _: (),
) -> QuantizedWeight:
    """Reads weights that another package has quantised, and rounds nothing again.

    Args:
        tensors: the checkpoint's, by their full names.
        names: a layer's, such as "model.layers.0.mlp.down_proj"; or a list with an entry for each
            expert. An entry may list layers, such as a gate and its up, to be joined along N.
        config: config.json's contents, or its "quantization_config".
        interleave: joined layers' rows alternate, as gpt-oss's gate and up do.
        aliases: gives a layer's other names, which the config's rules may use.

    Returns:
        [N, K] for one layer. [E, N, K] for a list, or for a name whose tensors hold a stack.

    Raises:
        ValueError: if a tensor is missing, the scheme is unknown, or the config contradicts the
            tensors.

    Examples:
        >>> values = torch.ones(32, 64).to(torch.float8_e4m3fn)
        >>> tensors = {"proj.weight": values, "proj.weight_scale": torch.tensor(0.5)}
        >>> grouped_gemm.quant.from_checkpoint(tensors, "proj", {"quant_method": "fp8"}).format
        'fp8'
    """
    config = scheme_of(config)
    read = _READERS[config["quant_method"]]
    if not names or not all(names):
        raise ValueError(f"names is {names!r}; expected a layer's name, or a list of them")
    entries = [
        [x] if isinstance(x, str) else x for x in ([names] if isinstance(names, str) else names)
    ]
    layers = [
        [StoredLinear(tensors, name, None, aliases(name)) for name in parts] for parts in entries
    ]
    count = _stacked_experts(layers[0][0]) if len(layers) == 1 else None
    if count is not None:
        layers = [[part._replace(expert=e) for part in layers[0]] for e in range(count)]
    experts, formats = [], {}
    for parts in layers:
        matrices = [read(part, config) for part in parts]
        for part, matrix in zip(parts, matrices, strict=True):
            groups = f"in groups of {matrix.group_size}" if matrix.group_size else "by channel"
            formats[f"{matrix.format} {groups}"] = part.name
            if len(formats) > 1:
                both = " and ".join(f"{layer} is {kind}" for kind, layer in formats.items())
                raise ValueError(f"{both}; expected one format for the layers of one weight")
        experts.append(_joined(matrices, [part.name for part in parts], interleave))
    if isinstance(names, str) and count is None:
        return experts[0]
    return _stacked(experts, [parts[0].name for parts in layers])


def scheme_of(config: object) -> Config:
    """The quantization_config in it, with a quant_method that has a reader."""
    found = _quantization_config(config)
    if "quant_method" not in found and ("quant_algo" in found or "quantization" in found):
        found = {**found, "quant_method": "modelopt"}
    elif "quant_method" not in found and "config_groups" in found:
        found = {**found, "quant_method": "compressed-tensors"}
    return {**found, "quant_method": option(found, "quant_method", list(_READERS), None)}


def _stacked_experts(layer: StoredLinear) -> int | None:
    key = next((key for key in VALUES if layer.has(key)), None)
    values = None if key is None else layer.tensors[layer.key(key)]
    is_stack = key is not None and isinstance(values, Tensor) and values.dim() == VALUES[key] + 1
    return len(values) if is_stack and values is not None and len(values) else None


def _quantization_config(config: object) -> Config:
    """A model with several parts may keep it under its text model's."""
    whole = mapping("config", config)
    parts = whole, section(whole, "text_config")
    values = [part[key] for key in _KEYS for part in parts if key in part]
    if not values:
        return whole
    return mapping(f"the checkpoint's {_KEYS[0]}", next((x for x in values if x is not None), None))


def _joined(parts: list[Matrix], names: Sequence[str], interleave: bool) -> QuantizedWeight:
    first = parts[0]
    for part, name in zip(parts, names, strict=True):
        indices = [None if p.group_index is None else p.group_index.tolist() for p in (first, part)]
        if part.values.shape[1] != first.values.shape[1] or indices[0] != indices[1]:
            raise ValueError(f"{name} has another K or g_idx than {names[0]}; expected the same")
    fields: Any = {"group_index": first.group_index, "group_size": first.group_size}
    for key in ("values", "scales", "zeros", "global_scale", "global_divisor"):
        tensors = [getattr(part, key) for part in parts]
        fields[key] = None if tensors[0] is None else _cat(tensors, interleave)
    try:
        weight = QuantizedWeight(**fields, format=first.format)
    except ValueError as error:
        raise ValueError(f"{names[0]}: {error}") from None
    if weight.zeros is not None and not weight.zeros.any():
        return wrap(weight.packed()._replace(zeros=None), weight.shape, weight.dtype)
    return weight


def _cat(tensors: list[Tensor], interleave: bool) -> Tensor:
    """Older torch joins no FP8."""
    own = tensors if tensors[0].element_size() > 1 else [x.view(torch.uint8) for x in tensors]
    joined = torch.stack(own, 1).flatten(0, 1) if interleave else torch.cat(own)
    return joined if own is tensors else joined.view(tensors[0].dtype)


def _stacked(experts: list[QuantizedWeight], names: Sequence[object]) -> QuantizedWeight:
    first = experts[0]
    for expert, name in zip(experts, names, strict=True):
        if expert.shape != first.shape:
            raise ValueError(f"{name} has shape {list(expert.shape)}; expected {list(first.shape)}")
    neutral = {
        "zeros": torch.zeros_like(first.scale_bits, dtype=torch.int8),
        "order": torch.arange(first.shape[1], device=first.device).unsqueeze(0),
    }
    parts: dict[str, Any] = {}
    for key in PARTS:
        own = [getattr(expert, key) for expert in experts]
        if any(x is not None for x in own):
            parts[key] = torch.cat([neutral[key] if x is None else x for x in own])
    return wrap(first.packed()._replace(**parts), (len(experts), *first.shape), first.dtype)
