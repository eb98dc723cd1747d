"""Writes checkpoints.safetensors: small random layers, each packed by its format's own library.

    pip install gptqmodel==7.7.0 compressed-tensors==0.21.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1 auto-round==0.16.1
    python tests/data/make_checkpoints.py

A layer's `expected` is the weight that the library was given, which lies on its grid exactly.
"""

import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

N, K = 32, 128
tensors, configs = {}, {}


def submodule(name, *packages):
    """Skips the packages' __init__, which in the two older libraries need an old transformers."""
    root = Path(importlib.util.find_spec(packages[0]).submodule_search_locations[0]).parent
    for package in packages:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(root / package.replace(".", "/"))]
    return importlib.import_module(name)


def layer(bits, group_size, act_order=False, symmetric=False, lowest_zero=0, n=N, k=K):
    """A linear layer, its scales and unsigned zero points [n, groups], and each column's group."""
    size = k if group_size == -1 else group_size
    index = (torch.randperm(k) if act_order else torch.arange(k)).int() // size
    scales = 2.0 ** torch.randint(-9, -5, (n, k // size))
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape)
    zeros[0, 0], zeros[1, 0] = lowest_zero, 2**bits - 1
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    linear = torch.nn.Linear(k, n, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (n, k)) - zeros[:, index]) * scales[:, index])
    return linear, scales, zeros.float(), index


def keep(name, linear, state, config):
    state = {**state, "expected": linear.weight.half()}
    tensors.update({f"{name}.{key}": x.contiguous().clone() for key, x in state.items()})
    configs[name] = config


def gptq(name, bits, group_size, act_order, symmetric, version):
    linear, *parameters = layer(bits, group_size, act_order, symmetric)
    packed = TorchLinear(bits, group_size, symmetric, act_order, K, N)
    packed.pack_original(linear, *parameters)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(
            packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    config = {"bits": bits, "group_size": group_size, "desc_act": act_order, "sym": symmetric}
    keep(
        name,
        linear,
        packed.state_dict(),
        config | {"quant_method": "gptq", "checkpoint_format": version},
    )


def auto_gptq(name):
    packages = "auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear"
    packed = submodule(f"{packages[-1]}.qlinear_cuda", *packages).QuantLinear(4, 32, K, N, False)
    linear, *parameters = layer(4, 32, True, lowest_zero=1)  # a zero of 0 spoils its neighbours
    packed.pack(linear, *parameters)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    keep(name, linear, packed.state_dict(), config)


def awq(name):
    packages = "awq", "awq.modules", "awq.modules.linear", "awq.utils"
    kind = submodule("awq.modules.linear.gemm", *packages).WQLinear_GEMM
    linear, scales, zeros, _ = layer(4, 64)
    packed = kind.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    keep(name, linear, packed.state_dict(), config)


def compressed_tensors(name, bits, group_size, symmetric, n=N, k=K):
    linear, scales, zeros, _ = layer(bits, group_size, symmetric=symmetric, n=n, k=k)
    arguments = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=symmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": linear.weight.data, "weight_scale": scales}
    state["weight_zero_point"] = (zeros - 2 ** (bits - 1)).char()
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    keep(
        name,
        linear,
        PackedQuantizationCompressor.compress(state, scheme),
        config.model_dump(mode="json"),
    )


def auto_round(name, packing, bits, symmetric):
    from auto_round.export.export_to_autoround import export

    kind = export.dynamic_import_quant_linear_for_packing(packing, bits, 32, symmetric)
    linear, scales, zeros, _ = layer(bits, 32, symmetric=symmetric)
    if "awq" in packing:
        packed = kind.from_linear(linear, bits, 32, scales=scales.T, zeros=zeros.T)
    else:
        packed = kind(bits, 32, K, N, False)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros, None, device="cpu")
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": bits, "group_size": 32, "sym": symmetric}
    keep(name, linear, packed.state_dict(), config)


torch.manual_seed(0)
gptq("gptq_v1", 4, 32, False, False, "gptq")
gptq("gptq_v1_symmetric", 4, 32, False, True, "gptq")
gptq("gptq_v1_act_order", 4, 32, True, False, "gptq")
gptq("gptq_v1_int8", 8, -1, False, False, "gptq")
gptq("gptq_v2_act_order", 4, 64, True, False, "gptq_v2")
gptq("gptq_v2_int8", 8, 128, False, False, "gptq_v2")
auto_gptq("auto_gptq")
awq("awq")
compressed_tensors("compressed_int4", 4, 32, True)
compressed_tensors("compressed_int4_zeros", 4, 64, False, n=13)
compressed_tensors("compressed_int8_odd", 8, -1, False, n=13, k=50)
torch.manual_seed(1)
auto_round("auto_round_symmetric", "auto_round:auto_gptq", 4, True)
auto_round("auto_round_int8", "auto_round", 8, False)
auto_round("auto_round_gptqmodel", "auto_round:gptqmodel", 4, False)
auto_round("auto_round_awq", "auto_round:auto_awq", 4, False)
save_file(
    tensors, Path(__file__).with_name("checkpoints.safetensors"), {"configs": json.dumps(configs)}
)
