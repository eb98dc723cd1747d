"""Writes models.safetensors: tiny random models, as llm-compressor and AutoRound save them.

    pip install llmcompressor==0.15.0 auto-round==0.16.1
    python tests/data/make_models.py

A model's `logits` are those of the tool's own model, with its weights rounded and not its
activations. The metadata has each one's config.json.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SIZES |= {"num_local_experts": 3, "num_experts_per_tok": 2, "initializer_range": 0.2}
TOKENS = torch.arange(16)[None]
tensors, configs = {}, {}


def plain(family, folder):
    """Through a folder, as users load theirs."""
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    words = models.WordLevel({str(index): index for index in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


def keep(name, folder, logits):
    (file,) = Path(folder).rglob("*.safetensors")
    state = load_file(file) | {"logits": logits.detach().float()}
    tensors.update({f"{name}/{key}": x.clone() for key, x in state.items()})
    config = json.loads(file.with_name("config.json").read_text())
    configs[name] = config


def llm_compressor(family, preset, modifier=QuantizationModifier):
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = plain(family, f"{folder}/plain")
        scheme = preset_name_to_scheme(preset, ["Linear"])
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = 32
        recipe = modifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
        data = DataLoader([{"input_ids": x} for x in torch.randint(16, (8, 32))])
        oneshot(model=model, recipe=recipe, dataset=data, processor=tokenizer, pipeline="basic")
        schemes = [x.quantization_scheme for x in model.modules() if hasattr(x, "weight_scale")]
        inputs = [each.input_activations for each in schemes]
        for each in schemes:
            each.input_activations = None
        logits = model(TOKENS).logits
        for each, given in zip(schemes, inputs, strict=True):
            each.input_activations = given
        model.save_pretrained(f"{folder}/saved")
        keep(f"llm-compressor {family} {preset}", f"{folder}/saved", logits)


def auto_round(family, format):
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = plain(family, f"{folder}/plain")
        options = {"iters": 0, "disable_opt_rtn": True, "amp": False, "device_map": "cpu"}
        tool = AutoRound(model, tokenizer, scheme="W4A16", group_size=32, **options)
        logits = tool.quantize()[0].float()(TOKENS).logits
        tool.save_quantized(f"{folder}/saved", format=format)
        keep(f"AutoRound {family} {format}", f"{folder}/saved", logits)


torch.manual_seed(0)
for family in ("granitemoe", "mixtral", "gpt_oss"):
    llm_compressor(family, "W4A16", GPTQModifier)
    llm_compressor(family, "FP8_DYNAMIC")
    auto_round(family, "auto_round")
for family, preset in [
    ("granitemoe", "NVFP4"),
    ("granitemoe", "W8A8"),
    ("mixtral", "W4AFP8"),
    ("gpt_oss", "MXFP4A16"),
]:
    llm_compressor(family, preset)
auto_round("granitemoe", "auto_gptq")
auto_round("mixtral", "auto_awq")
save_file(tensors, Path(__file__).with_name("models.safetensors"), {"configs": json.dumps(configs)})
