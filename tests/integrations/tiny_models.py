"""Tiny transformers models, and checkpoints of them in other packages' formats."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from grouped_gemm import QuantizedWeight

TOKENS = torch.arange(40).view(2, 20)
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 96, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 32},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "hidden_size": 128},
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 64},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "intermediate_size": 64,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 16,
    },
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        **dict.fromkeys(["n_group", "topk_group"], 1),
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 32),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    },
    "deepseek_v4": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["moe"] * 2,
        "o_groups": 2,
        **dict.fromkeys(["o_lora_rank", "q_lora_rank", "head_dim"], 32),
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention"],
        "num_hidden_layers": 3,
        "n_routed_experts": 4,
        **dict.fromkeys(["moe_intermediate_size", "moe_shared_expert_intermediate_size"], 32),
        **dict.fromkeys(["mamba_num_heads", "mamba_head_dim", "ssm_state_size"], 8),
        "n_groups": 1,
    },
}
PROJECTION = re.compile(r"(.*\.(?:\w+_proj|w[123]))\.weight")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The key of the scales, and the rows that one covers.
FP8 = {"fp8": ("weight_scale_inv", 16), "fp8-tensor": ("weight_scale_inv", None)}
FP8 |= {"fp8-scale": ("scale", 128), "float-quantized": ("weight_scale", 1)}


def make(family, **changes):
    sizes = SIZES | FAMILIES[family] | changes
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to("cpu" if model.device.type == "meta" else model.device)).logits


def packed(model):
    return {name for name, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


def words(values, per_word, dtype):
    shifts = torch.arange(per_word) * 4
    return (values.unflatten(-1, (-1, per_word)) << shifts).sum(-1).to(dtype)


def random_layer(method, n, k):
    """Its tensors by suffix, and the weight that they stand for."""
    if method in FP8:
        values, (key, rows) = torch.randn(n, k).to(torch.float8_e4m3fn), FP8[method]
        scales = 0.05 + 0.1 * torch.rand(-(-n // (rows or n)), 1)
        plain = values.float() * scales.repeat_interleave(rows or n, 0)[:n]
        return {"weight": values, key: scales if rows else scales[0, 0]}, plain
    values, scales = torch.randint(16, (n, k)), 2.0 ** torch.randint(-7, -4, (n, k // 32))
    by_value, packed = scales.repeat_interleave(32, 1), words(values, 8, torch.int32)
    middles = torch.full((k // 32, n), 8)
    if method in ("gptq", "auto-round"):
        tensors = {
            "qweight": packed.T,
            "qzeros": words(middles - 1, 8, torch.int32),
            "scales": scales.T.half(),
        }
    elif method == "awq":
        shuffled = values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
        tensors = {
            "qweight": words(shuffled, 8, torch.int32),
            "qzeros": words(middles, 8, torch.int32),
        }
        tensors["scales"] = scales.T.half()
    elif method == "pack-quantized":
        tensors = {
            "weight_packed": packed,
            "weight_scale": scales,
            "weight_shape": torch.tensor([n, k]),
        }
    else:
        pairs, overall = words(values, 2, torch.uint8), 2.0 ** torch.randint(4, ())
        small = (scales * overall).repeat_interleave(2, 1).to(torch.float8_e4m3fn)
        tensors = {
            "mxfp4-pack-quantized": {
                "weight_packed": pairs,
                "weight_scale": (scales.log2() + 127).byte(),
            },
            "nvfp4-pack-quantized": {
                "weight_packed": pairs,
                "weight_scale": small,
                "weight_global_scale": overall[None],
            },
            "modelopt": {
                "weight": pairs,
                "weight_scale": small,
                "weight_scale_2": 1 / overall,
                "input_scale": overall,
            },
        }[method]
        return tensors, E2M1[values] * by_value
    return tensors, (values - 8) * by_value


def scheme(method):
    if method == "float-quantized":
        weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
        groups = {"g": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": method, "config_groups": groups}
    if method in FP8:
        rows = FP8[method][1]
        return {"quant_method": "fp8", "weight_block_size": rows and [rows, 128]}
    if "pack" in method:
        weights = {
            "type": "float" if "fp4" in method else "int",
            "num_bits": 4,
            "strategy": "group",
        }
        weights["group_size"] = 16 if "nv" in method else 32
        groups = {"g": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": method, "config_groups": groups}
    return {"quant_method": method, "bits": 4, "group_size": 32}


def write(folder, family, method, shards=1):
    """A quantised checkpoint in `folder`. Returns the plain model that it stands for."""
    make(family).save_pretrained(folder)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in list(plain.items()):
        if method == "mxfp4" and key.endswith("_proj"):
            count, k, n = weight.shape
            tensors, value = random_layer("mxfp4-pack-quantized", count * n, k)
            stored[f"{key}_blocks"] = tensors["weight_packed"].view(count, n, -1, 16)
            stored[f"{key}_scales"] = tensors["weight_scale"].view(count, n, -1)
            plain[key] = value.view(count, n, k).mT.contiguous()
        elif method != "mxfp4" and (match := PROJECTION.fullmatch(key)):
            tensors, plain[key] = random_layer(method, *weight.shape)
            stored |= {f"{match[1]}.{suffix}": x.contiguous() for suffix, x in tensors.items()}
        else:
            stored[key] = weight.clone()
    save_file(plain, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    model = model.double().float()  # off the file's memory
    store(folder, stored, shards)
    if method == "modelopt":
        quantization = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
    else:
        change_config(folder, quantization_config=scheme(method))
    return model


def store(folder, tensors, shards=1):
    tensors = {key: x.clone() for key, x in tensors.items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors")
    homes = {key: f"part-{index % shards}.safetensors" for index, key in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == home}, folder / home)
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
