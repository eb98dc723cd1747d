"""Writes fp8.safetensors: small random layers, each quantised by its format's own library.

    pip install compressed-tensors==0.21.0 nvidia-modelopt transformers
    python tests/data/make_fp8.py

A layer's `expected` is what that library dequantises it to, in fp32, in every 13th row and column.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import FloatQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.quantization.qtensor import FP8QTensor
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

tensors, configs = {}, {}


def random(n, k):
    """Larger towards the last row and column, so that no two scales are alike."""
    return 0.01 * torch.randn(n, k) * torch.linspace(1, 9, n)[:, None] * torch.linspace(1, 30, k)


def keep(name, state, expected, config):
    state = state | {"expected": expected[::13, ::13]}
    tensors.update({f"{name}.{key}": x.contiguous().clone() for key, x in state.items()})
    configs[name] = config


def finegrained(name, shape, **options):
    config = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    values, scales = Fp8Quantize(quantizer).convert({"x.weight": random(*shape)}).values()
    expected = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
    scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales  # for torch 2.6
    keep(name, {"weight": values, "weight_scale_inv": scales}, expected, config.to_dict())


def compressed_tensors(name, preset, shape):
    weight, scheme = random(*shape), preset_name_to_scheme(preset, ["Linear"])
    peaks = {
        "tensor": weight.abs().max()[None],
        "channel": weight.abs().amax(1, keepdim=True),
        "block": F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0],
    }[scheme.weights.strategy]
    scales, zeros = calculate_qparams(-peaks, peaks, scheme.weights)
    state = FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="float-quantized")
    expected = fake_quantize(weight, scales, zeros, scheme.weights)
    keep(name, state, expected, config.model_dump(mode="json"))


def modelopt(name, algorithm, shape, **options):
    packed, scales = FP8QTensor.quantize(random(*shape), **options)
    expected = packed.dequantize(torch.float32, scale=scales, **options)
    state = {"weight": packed._quantized_data, "weight_scale": scales}
    keep(name, state, expected, {"quantization": {"quant_algo": algorithm}})


torch.manual_seed(0)
finegrained("blocks", (128, 256))
finegrained("blocks_ue8m0", (32, 256), weight_block_size=(16, 128), scale_fmt="ue8m0")
finegrained("tensor", (24, 40), weight_block_size=None)
compressed_tensors("compressed_tensor", "FP8", (24, 40))
compressed_tensors("compressed_channel", "FP8_DYNAMIC", (24, 40))
compressed_tensors("compressed_blocks", "FP8_BLOCK", (136, 144))
modelopt("modelopt_tensor", "FP8", (24, 40))
modelopt("modelopt_channel", "FP8_PER_CHANNEL_PER_TOKEN", (24, 40), axis=0)
modelopt("modelopt_blocks", "FP8_PB_WO", (128, 256), block_sizes={-1: 128, -2: 128})
save_file(tensors, Path(__file__).with_name("fp8.safetensors"), {"configs": json.dumps(configs)})
