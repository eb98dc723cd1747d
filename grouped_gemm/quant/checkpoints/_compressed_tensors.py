"""compressed-tensors' integers, four-bit floats and FP8."""

import torch
from torch import Tensor

from grouped_gemm.quant.checkpoints._fp8 import CHANNEL, TENSOR, block_of, float8
from grouped_gemm.quant.checkpoints._layer import (
    INTEGER_BITS,
    Config,
    Matrix,
    StoredLinear,
    count_groups,
    fields,
    float4,
    group_size_of,
    option,
    pattern,
    section,
)
from grouped_gemm.runtime import checks as check

_BYTES = ["float-quantized", "int-quantized", "naive-quantized"]  # a byte for each value
_FORMATS = ["pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", *_BYTES]


def read(layer: StoredLinear, config: Config) -> Matrix:
    mixed = config.get("format") == "mixed-precision"  # in which each group has its own
    packing = _FORMATS[0] if mixed else option(config, "format", _FORMATS, None)
    if config.get("transform_config"):
        raise ValueError(
            "the checkpoint has a transform_config; expected weights without transforms"
        )
    group = _group_of(layer, config)
    packing, scheme = option(group, "format", _FORMATS, packing), section(group, "weights")
    if packing == "float-quantized" or (
        packing == "naive-quantized" and scheme.get("type") != "int"
    ):
        return _read_fp8(layer, scheme)
    if "fp4" in packing:
        return _read_floats(layer, packing.partition("-")[0], scheme)
    return _read_integers(layer, scheme, packed=packing not in _BYTES)


def _read_integers(layer: StoredLinear, scheme: Config, packed: bool) -> Matrix:
    option(scheme, "type", ["int"], "int")
    bits = int(option(scheme, "num_bits", INTEGER_BITS, 8))
    strategy = option(scheme, "strategy", ["group", "channel", "tensor"], None)
    group_size = group_size_of(scheme, -1) if strategy == "group" else None
    if packed:
        shape = layer.get(
            "weight_shape", 2 if layer.expert is None else None, dtypes=check.INTEGERS
        )
        n, k = shape.tolist()[-2:]
        values = fields(layer.get("weight_packed", n, -(-k * bits // 32)), bits)[:, :k]
    else:
        values = _unsigned(layer.get("weight", None, None, dtypes=[torch.int8]), bits)
        n, k = values.shape
    groups = count_groups(k, group_size)
    if strategy == "tensor":
        option(scheme, "symmetric", [True], True)
        scales = layer.global_scale("weight_scale", n).unsqueeze(1)
        return Matrix(
            values,
            scales,
            torch.full_like(values[:, :1], 2 ** (bits - 1)),
            None,
            f"int{bits}",
            None,
        )
    scales = layer.get("weight_scale", n, groups, dtypes=check.FLOATS[:3])
    zeros = values.new_full((n, groups), 2 ** (bits - 1))
    symmetric = scheme.get("symmetric") is not False
    if not symmetric or layer.has("weight_zero_point"):
        stored = _zero_points(layer, n, groups, bits)
        if symmetric and not stored.equal(zeros):
            raise layer.disagreement("symmetric weights", "weight_zero_point is not zero")
        zeros = stored
    if layer.has("weight_global_scale"):
        raise layer.disagreement("integer weights", "weight_global_scale is for FP4")
    needs_index = scheme.get("actorder") in ("group", "dynamic", True) or layer.has("weight_g_idx")
    index = layer.get("weight_g_idx", k, dtypes=check.INTEGERS) if needs_index else None
    return Matrix(values, scales, zeros, index, f"int{bits}", group_size)


def _read_fp8(layer: StoredLinear, scheme: Config) -> Matrix:
    for key, value in {"type": "float", "num_bits": 8, "symmetric": True}.items():
        option(scheme, key, [value], value)
    strategy = option(scheme, "strategy", ["tensor", "channel", "group", "block"], None)
    if strategy == "block":
        return float8(layer, block_of("block_structure", scheme.get("block_structure")))
    if strategy == "group":
        if layer.has("weight_g_idx"):
            raise layer.disagreement("FP8", "weight_g_idx is for integers")
        return float8(layer, (1, option(scheme, "group_size", [128], None)))
    return float8(layer, TENSOR if strategy == "tensor" else CHANNEL)


def _read_floats(layer: StoredLinear, format: str, scheme: Config) -> Matrix:
    matrix = float4(layer, format, "weight_packed", "weight_scale")
    for key, value in {"type": "float", "num_bits": 4, "group_size": matrix.group_size}.items():
        option(scheme, key, [value], value)
    if format == "nvfp4":
        divisor = layer.global_scale("weight_global_scale", len(matrix.values))
        return matrix._replace(global_divisor=divisor)
    if layer.has("weight_global_scale"):
        raise layer.disagreement("MXFP4", "weight_global_scale is for NVFP4")
    return matrix


def _group_of(layer: StoredLinear, config: Config) -> Config:
    """The library's order: the layer's own name, the patterns alphabetically, then its class."""
    for target in config.get("ignore") or ():
        if _matches(target, layer.name):
            raise layer.excluded(f"ignore entry {target!r}")
    named = section(config, "config_groups")
    groups = [group for name in named if (group := section(named, name)).get("weights")]
    by_target = {target: group for group in groups for target in group.get("targets") or ()}
    for target in sorted(by_target, key=lambda target: (target.startswith("re:"), target)):
        if any(_matches(target, name) for name in layer.names):
            return by_target[target]
    if "Embedding" in by_target and "embed" in layer.name.rpartition(".")[2]:
        return by_target["Embedding"]
    if "Linear" in by_target:
        return by_target["Linear"]
    keys = ("type", "num_bits", "strategy", "group_size", "symmetric")
    kinds = {tuple(section(group, "weights").get(key) for key in keys) for group in groups}
    if len(kinds) != 1:
        raise ValueError(
            f"the checkpoint's config_groups have {len(kinds)} kinds of weights, and none has "
            f"{layer.name} among its targets; expected one that does"
        )
    return groups[0]


def _matches(target: str, name: str) -> bool:
    return bool(pattern(target[3:]).match(name)) if target.startswith("re:") else target == name


def _zero_points(layer: StoredLinear, n: int, groups: int, bits: int) -> Tensor:
    """Unsigned. They are packed along N, or by older releases not at all."""
    if getattr(layer.tensors.get(f"{layer.name}.weight_zero_point"), "dtype", None) == torch.int8:
        return _unsigned(layer.get("weight_zero_point", n, groups, dtypes=[torch.int8]), bits)
    return fields(layer.get("weight_zero_point", -(-n * bits // 32), groups).T, bits)[:, :n].T


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return (signed.short() + 2 ** (bits - 1)).to(torch.uint8)
