"""Writes float4.safetensors: small random layers, each quantised by its format's own library.

    pip install compressed-tensors==0.21.0 nvidia-modelopt
    python tests/data/make_float4.py

A layer's `expected` is what that library dequantises it to, in fp32.
"""

import json
from pathlib import Path

import torch
from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

tensors, configs = {}, {}


def keep(name, state, config):
    tensors.update({f"{name}.{key}": x.contiguous().clone() for key, x in state.items()})
    configs[name] = config


def compressed_tensors(name, format, compressor, size):
    weight = size * torch.randn(24, 96)
    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    state, overall = {"weight": weight}, None
    if format == "nvfp4":
        overall = state["weight_global_scale"] = generate_gparam(*weight.aminmax())
    ends = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
    state["weight_scale"], zeros = calculate_qparams(*ends, scheme.weights, global_scale=overall)
    expected = fake_quantize(
        weight, state["weight_scale"], zeros, scheme.weights, global_scale=overall
    )
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=f"{format}-pack-quantized"
    )
    keep(
        name,
        compressor.compress(state, scheme) | {"expected": expected},
        config.model_dump(mode="json"),
    )


def modelopt(name, size):
    packed, scales, overall = NVFP4QTensor.quantize(size * torch.randn(24, 96), 16)
    expected = packed.dequantize(
        torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
    )
    state = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    keep(
        name,
        state | {"expected": expected},
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
    )


torch.manual_seed(0)
compressed_tensors("compressed_mxfp4", "mxfp4", MXFP4PackedCompressor, 0.02)
for suffix, size in (("", 0.02), ("_larger", 0.7)):
    compressed_tensors(f"compressed_nvfp4{suffix}", "nvfp4", NVFP4PackedCompressor, size)
    modelopt(f"modelopt{suffix}", size)
save_file(tensors, Path(__file__).with_name("float4.safetensors"), {"configs": json.dumps(configs)})
