"""Writes release-0.2.0.pt. Run it with commit ad9592b installed."""

import tempfile
from pathlib import Path

import peft
import torch
import transformers

import grouped_gemm
from grouped_gemm import nn, quantize
from grouped_gemm.integrations.peft import get_peft_model
from grouped_gemm.integrations.transformers import from_pretrained

assert grouped_gemm.__version__ == "0.2.0"
torch.manual_seed(0)
x, tokens = torch.randn(5, 32), torch.arange(8)[None]
modules = {
    format: nn.quantize_module(nn.MoE(32, 16, 2, 1, shared_intermediate=16), format)
    for format in ("mxfp4", "nvfp4", "fp8")
}
holder = torch.nn.Module()
holder.weight = weight = quantize(torch.randn(8, 32), "nvfp4")
stored = {"x": x, "modules": modules, "holder": holder, "weight": weight}
stored["plain"] = weight.dequantize()
stored["states"] = {name: each.state_dict() for name, each in modules.items()}
stored["outputs"] = {name: each(x).detach() for name, each in modules.items()}

sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
for family, format in {"mixtral": "nvfp4", "gpt_oss": "int4"}.items():
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(family, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/plain")
        model = from_pretrained(f"{folder}/plain", quantize=format)
        model.save_pretrained(f"{folder}/model")
        logits = model(tokens).logits.detach()
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        model = get_peft_model(model, config)
        model.save_pretrained(f"{folder}/adapter")
        paths = [x for x in Path(folder).glob("[ma]*/*") if x.suffix != ".md"]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        stored[family] = {"files": files, "logits": [logits, model(tokens).logits.detach()]}
torch.save(stored, Path(__file__).with_name("release-0.2.0.pt"))
