"""Reads GPTQ, AWQ and compressed-tensors weights as they are, without quantising again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm import _checks as check
from grouped_gemm.quant._weight import BITS, GROUP_SIZES, QuantizedWeight, wrap

Config = Mapping[str, Any]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's columns 0 to 7


class _Layer(NamedTuple):
    """One linear layer's tensors, under their common prefix."""

    tensors: Mapping[str, Tensor]
    name: str

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.tensors

    def get(
        self, key: str, *shape: int | None, dtypes: Sequence[torch.dtype] = (torch.int32,)
    ) -> Tensor:
        full = f"{self.name}.{key}"
        if not self.has(key):
            raise ValueError(f"{full} is not among the tensors")
        check.tensor(full, self.tensors[full], dtypes)
        check.shape(full, self.tensors[full], [("size", size) for size in shape])
        return self.tensors[full]


class _Matrix(NamedTuple):
    values: Tensor  # unsigned [N, K]
    scales: Tensor  # [N, groups]
    zeros: Tensor
    group_index: Tensor | None
    bits: int
    group_size: int | None


def from_checkpoint(
    tensors: Mapping[str, Tensor], names: str | Sequence[str | Sequence[str]], config: Config
) -> QuantizedWeight:
    """Reads one linear layer as [N, K], or a list of experts as [E, N, K].

    Args:
        tensors: the checkpoint's, by their full names.
        names: a layer's, such as "model.layers.0.mlp.down_proj"; or a list with an entry for each
            expert. An entry may list layers, such as a gate and its up, to be joined along N.
        config: config.json's contents, or its "quantization_config".
    """
    config = config.get("quantization_config", config)
    readers: dict[str, Callable[[_Layer, Config], _Matrix]] = {
        "gptq": _gptq,
        "awq": _awq,
        "compressed-tensors": _compressed_tensors,
    }
    read = readers[_option(config, "quant_method", list(readers), None)]
    if not names or not all(names):
        raise ValueError(f"names is {names!r}; expected a layer's name, or a list of them")
    experts = []
    for entry in [names] if isinstance(names, str) else names:
        parts = [entry] if isinstance(entry, str) else entry
        experts.append(_joined([read(_Layer(tensors, name), config) for name in parts], parts))
    return experts[0] if isinstance(names, str) else _stacked(experts, names)


def _option(config: Config, key: str, supported: Sequence[Any], default: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        expected = " or ".join(map(repr, supported))
        raise ValueError(f"the checkpoint's {key} is {value!r}; expected {expected}")
    return value


def _group_size(config: Config, default: int) -> int | None:
    size = _option(config, "group_size", [*GROUP_SIZES, -1], default)
    return None if size == -1 else int(size)


def _groups(k: int, group_size: int | None) -> int:
    return -(-k // group_size) if group_size else 1


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each word's values, the lowest bits first, along the last dimension."""
    values = words.contiguous().view(torch.uint8)
    return torch.stack([values & 15, values >> 4], -1).flatten(-2) if bits == 4 else values


def _gptq(layer: _Layer, config: Config) -> _Matrix:
    bits, group_size = (
        int(_option(config, "bits", list(BITS.values()), None)),
        _group_size(config, 128),
    )
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = _option(config, key, ["gptq", "gptq_v2"], "gptq")
    for unsupported in ("is_marlin_format", "rotation"):
        _option(config, unsupported, [False], False)
    values = _fields(layer.get("qweight", None, None).T, bits)
    needs_index = config.get("desc_act") or layer.has("g_idx")
    index = layer.get("g_idx", values.shape[1], dtypes=check.INTEGERS) if needs_index else None
    n, groups = len(values), _groups(values.shape[1], group_size)
    zeros = layer.get("qzeros", groups, -(-n * bits // 32))
    if version == "gptq":
        # It holds zero - 1. GPTQModel subtracts from whole words, so a zero of 0 has borrowed.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    scales = layer.get("scales", groups, n, dtypes=check.FLOATS[:3])
    return _Matrix(values, scales.T, _fields(zeros, bits)[:, :n].T, index, bits, group_size)


def _awq(layer: _Layer, config: Config) -> _Matrix:
    _option(config, "bits", [4], 4)
    _option(config, "version" if config.get("version") else "format", ["gemm"], "gemm")
    if config.get("backend") == "llm-awq":  # which packs in its own way
        _option(config, "backend", ["autoawq"], None)
    group_size = _group_size(config, 128)

    def columns(words: Tensor) -> Tensor:
        return _fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

    values = columns(layer.get("qweight", None, None))
    n, groups = len(values), _groups(values.shape[1], group_size)
    scales = layer.get("scales", groups, n, dtypes=check.FLOATS[:3])
    return _Matrix(
        values, scales.T, columns(layer.get("qzeros", groups, n // 8)), None, 4, group_size
    )


def _compressed_tensors(layer: _Layer, config: Config) -> _Matrix:
    _option(config, "format", ["pack-quantized"], None)
    if config.get("transform_config"):
        raise ValueError(
            "the checkpoint has a transform_config; expected weights without transforms"
        )
    schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    keys = ("type", "num_bits", "strategy", "group_size", "symmetric")
    if len(kinds := {tuple(scheme.get(key) for key in keys) for scheme in schemes}) != 1:
        raise ValueError(
            f"the checkpoint's config_groups have {len(kinds)} kinds of weights; expected one, so "
            f"pass a config with only the group of {layer.name}"
        )
    scheme = schemes[0]
    _option(scheme, "type", ["int"], "int")
    bits = int(_option(scheme, "num_bits", list(BITS.values()), 8))
    strategy = _option(scheme, "strategy", ["group", "channel"], None)
    group_size = _group_size(scheme, -1) if strategy == "group" else None

    n, k = layer.get("weight_shape", 2, dtypes=check.INTEGERS).tolist()
    groups = _groups(k, group_size)
    values = _fields(layer.get("weight_packed", n, -(-k * bits // 32)), bits)[:, :k]
    scales = layer.get("weight_scale", n, groups, dtypes=check.FLOATS[:3])
    zeros = values.new_full((n, groups), 2 ** (bits - 1))
    if not scheme.get("symmetric", True):
        zeros = _fields(layer.get("weight_zero_point", -(-n * bits // 32), groups).T, bits)[:, :n].T
    needs_index = scheme.get("actorder") in ("group", "dynamic", True) or layer.has("weight_g_idx")
    index = layer.get("weight_g_idx", k, dtypes=check.INTEGERS) if needs_index else None
    return _Matrix(values, scales, zeros, index, bits, group_size)


def _joined(parts: list[_Matrix], names: Sequence[str]) -> QuantizedWeight:
    first = parts[0]
    for part, name in zip(parts, names, strict=True):
        indices = [None if p.group_index is None else p.group_index.tolist() for p in (first, part)]
        if part.values.shape[1] != first.values.shape[1] or indices[0] != indices[1]:
            raise ValueError(f"{name} has another K or g_idx than {names[0]}; expected the same")
    values, scales, zeros = (torch.cat([part[i] for part in parts]) for i in range(3))  # type: ignore[misc]
    options: Any = {"group_size": first.group_size, "group_index": first.group_index}
    try:
        weight = QuantizedWeight(values, scales, zeros, format=f"int{first.bits}", **options)
    except ValueError as error:
        raise ValueError(f"{names[0]}: {error}") from None
    if weight.zeros is not None and not weight.zeros.any():
        weight.zeros = None
    return weight


def _stacked(experts: list[QuantizedWeight], names: Sequence[object]) -> QuantizedWeight:
    first = experts[0]
    for expert, name in zip(experts, names, strict=True):
        if expert.shape != first.shape:
            raise ValueError(f"{name} has shape {list(expert.shape)}; expected {list(first.shape)}")
    neutral = {
        "zeros": torch.zeros_like(first.scale_bits, dtype=torch.int8),
        "order": torch.arange(first.shape[1], device=first.device).unsqueeze(0),
    }
    buffers: dict[str, Any] = {}
    for key in {key for expert in experts for key, _ in expert.named_buffers()}:
        own = [getattr(expert, key) for expert in experts]
        buffers[key] = torch.cat([neutral[key] if x is None else x for x in own])
    return wrap(first._packed()._replace(**buffers), (len(experts), *first.shape), first._dtype)
