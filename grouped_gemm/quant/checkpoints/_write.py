"""Gives a weight's numbers as other packages store them. Nothing is rounded again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.quant._weight import QuantizedWeight
from grouped_gemm.quant.formats import Levels, Packed
from grouped_gemm.runtime.layout import padded

_BLOCK = 128


def compressed_tensors_scheme(weight: QuantizedWeight, parts: Sequence[slice]) -> Any:
    """Its entry of config_groups, if each part of each matrix's rows can be a layer. Else None."""
    data = weight.packed()
    if data.order is not None or data.k % (data.group_size or 1):
        return None
    name, (scales, factors) = data.format.name, data.format.stored_scales(data.scale_bits)
    weights: dict[str, Any] = {
        "type": "int" if name.startswith("int") else "float",
        "num_bits": data.format.bits,
        "symmetric": data.zeros is None,
        "strategy": "group" if data.group_size else "channel",
        "group_size": data.group_size or None,
    }
    if factors is not None:  # they divide a layer by one number
        each = [factors[:, : data.n][:, rows] for rows in parts]
        if not all((x == x[:, :1]).all() and (x[..., 0] == 1).all() for x in each):
            return None
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif name == "mxfp4":
        weights["scale_dtype"] = "torch.uint8"
    elif name == "fp8" and data.group_size:
        each = [scales[:, : data.n][:, rows] for rows in parts]
        if all((x == x[:, :1]).all() for part in each for x in part.split(_BLOCK, 1)):
            weights |= {"strategy": "block", "group_size": None, "block_structure": [_BLOCK] * 2}
    packing = {"fp8": "naive-quantized", "int4": "pack-quantized", "int8": "pack-quantized"}
    return {"format": packing.get(name, f"{name}-pack-quantized"), "weights": weights}


def compressed_tensors(
    weight: QuantizedWeight, names: Sequence[Sequence[str]], parts: Sequence[slice], scheme: Any
) -> dict[str, Tensor]:
    """On the CPU, with a name for each part of each matrix."""
    data = weight.packed()
    tensors: dict[str, Tensor] = {}
    scales = data.format.stored_scales(data.scale_bits)[0]
    narrow = scales.is_floating_point() and scales.element_size() == 4
    narrow = narrow and bool((scales.to(weight.dtype) == scales).all())
    for index, own in enumerate(names):
        levels = data.matrix(index).levels()
        levels = levels._replace(scales=levels.scales.to(weight.dtype)) if narrow else levels
        for name, rows in zip(own, parts, strict=True):
            layer = _layer(data, Levels._make(x if x is None else x[0, rows] for x in levels))
            if scheme["weights"]["strategy"] == "block":
                layer["weight_scale"] = layer["weight_scale"][::_BLOCK]
            tensors |= {f"{name}.{key}": _own_copy(x) for key, x in layer.items()}
    return tensors


def gpt_oss(weight: QuantizedWeight, name: str) -> dict[str, Tensor]:
    data = weight.packed()
    each = (data.matrix(index).levels() for index in range(len(data.values)))
    blocks, scales = zip(*((_nibbles(x.values).cpu(), x.scales.cpu()) for x in each), strict=True)
    return {
        f"{name}_blocks": torch.cat(blocks).unflatten(2, (-1, 16)),
        f"{name}_scales": torch.cat(scales),
    }


def _layer(data: Packed, levels: Levels) -> dict[str, Tensor]:
    values, scales, zeros, factors = levels
    layer, bits = {"weight_scale": scales}, data.format.bits
    if data.format.name == "fp8":
        return layer | {"weight": values.view(torch.float8_e4m3fn)}
    if factors is not None:
        layer["weight_global_scale"] = factors[:1, 1]
    if not data.format.takes_zeros:
        return layer | {"weight_packed": _nibbles(values)}
    if zeros is not None:
        layer["weight_zero_point"] = _words(zeros.T, bits).T
    return layer | {
        "weight_packed": _words(values, bits),
        "weight_shape": torch.tensor(values.shape),
    }


def _words(signed: Tensor, bits: int) -> Tensor:
    """Counted from 0, the lowest bits first."""
    values = (signed.short() + 2 ** (bits - 1)).to(torch.uint8).contiguous()
    values = padded(values, -values.shape[-1] % (32 // bits))
    return (
        (_nibbles(values) if bits == 4 else values)
        .flatten()
        .view(torch.int32)
        .view(len(values), -1)
    )


def _nibbles(values: Tensor) -> Tensor:
    values = values.view(torch.uint8)
    return values[..., ::2] & 15 | values[..., 1::2] << 4


def _own_copy(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True, memory_format=torch.contiguous_format)
