"""What save_pretrained writes of a quantised model, read by us and by others."""

import importlib
import json

import pytest
import torch
from safetensors.torch import load_file

from grouped_gemm import nn, quant
from support import BF16, ROOT, assert_same, python

transformers = pytest.importorskip("transformers", minversion="5.17")
models = importlib.import_module("tiny_models")
integration = importlib.import_module("grouped_gemm.integrations.transformers")
from_pretrained, logits, packed = integration.from_pretrained, models.logits, models.packed

FORMATS = {
    "int4": ("int4", 32, True),
    "int4 by channel": ("int4", None, True),
    "int8": ("int8", 64, True),
    "int4 with zeros": ("int4", 32, False),
    "int8 by channel with zeros": ("int8", None, False),
    "mxfp4": ("mxfp4", None, True),
    "nvfp4": ("nvfp4", None, True),
    "fp8": ("fp8", None, True),
    "fp8 in blocks": ("fp8", 128, True),
}
READ = ["int4", "int4 by channel", "int8", "mxfp4", "fp8"]  # by transformers, if it can stack them
OTHERS = ["mixtral", "qwen2_moe", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text"]

# It gives each folder's logits or refusal, and each layer as compressed-tensors expands it.
READER = """
import sys, json, pathlib, torch, transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

results = {}
for folder in filter(pathlib.Path.is_dir, pathlib.Path(sys.argv[1]).iterdir()):
    results[folder.name] = result = {}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        result["logits"] = model(torch.arange(40).view(2, 20)).logits.detach()
    except ValueError as error:
        result["refusal"] = str(error)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if config["quant_method"] == "compressed-tensors":
        scheme, *_ = QuantizationConfig.model_validate(config).config_groups.values()
        tensors, name = load_file(folder / "model.safetensors"), "layers.1.mlp.experts.2.up_proj."
        own = {key.partition(name)[2]: x for key, x in tensors.items() if name in key}
        if own:
            reader = BaseCompressor.get_value_from_registry(scheme.format)
            result["up"] = reader.decompress(own, scheme)["weight"]
assert "grouped_gemm" not in sys.modules
torch.save(results, sys.argv[1] + "/results")
"""


def quantized(family, format):
    name, group_size, symmetric = FORMATS[format]
    return nn.quantize_module(models.make(family), name, group_size, symmetric=symmetric)


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_others_read_it_or_refuse_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    made = {f"qwen3_moe {format}": quantized("qwen3_moe", format) for format in FORMATS}
    made |= {f"{family} int4": quantized(family, "int4") for family in OTHERS}
    made["gpt_oss mxfp4"] = quantized("gpt_oss", "mxfp4")
    made["short groups"] = nn.quantize_module(models.make("mixtral"), "int4", 64)
    made["one layer"] = models.make("qwen3_moe")
    nn.quantize_module(made["one layer"].model.layers[1], "int4", 32)
    models.write(tmp_path / "from gptq", "mixtral", "gptq")
    made["from gptq"] = from_pretrained(tmp_path / "from gptq")
    for name, model in made.items():
        model.save_pretrained(tmp_path / name)
    run = python("-c", READER, tmp_path)
    assert run.returncode == 0, run.stderr
    results = torch.load(tmp_path / "results")

    read = [f"qwen3_moe {format}" for format in READ] + [f"{x} int4" for x in OTHERS[:3]]
    assert {x for x in made if "logits" in results[x]} == {*read, "gpt_oss mxfp4", "from gptq"}
    for name, model in made.items():
        assert_same(logits(from_pretrained(tmp_path / name)), logits(model))
        if "refusal" in (result := results[name]):
            assert "grouped_gemm" in result["refusal"]
        else:
            expected = logits(model)
            errors = (result["logits"] - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.median() < (0.03 if "fp" in name else 1e-5), (
                name
            )  # floats may expand to bf16
        if name.startswith("qwen3_moe"):
            up = model.model.layers[1].mlp.experts.gate_up_proj[2].dequantize().chunk(2)[1]
            torch.testing.assert_close(result["up"].float(), up, rtol=0.01 * ("nv" in name), atol=0)


@pytest.mark.parametrize(
    ("family", "format", "method", "key"),
    [
        ("mixtral", "int4", "compressed-tensors", "block_sparse_moe.experts.3.w3.weight_packed"),
        ("qwen3_moe", "fp8", "compressed-tensors", "mlp.experts.3.gate_proj.weight"),
        ("gpt_oss", "int4", "compressed-tensors", "mlp.experts.3.up_proj.bias"),
        ("gpt_oss", "mxfp4", "mxfp4", "mlp.experts.down_proj_blocks"),
    ],
)
def test_the_names_are_the_familys(tmp_path, family, format, method, key):
    quantized(family, format).to(BF16).save_pretrained(tmp_path)
    assert scheme_in(tmp_path)["quant_method"] == method
    assert f"model.layers.1.{key}" in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.experts"])
def test_quantising_a_part_of_a_model(tmp_path, part):
    model = models.make("mixtral")
    nn.quantize_module(model.get_submodule(part), "int4", 32)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        again, info = from_pretrained(tmp_path, output_loading_info=True)
        assert not any(info.values())
        assert packed(again) == packed(model) != set()
        assert_same(logits(again), logits(model))
        if part != "model":  # the second round has two formats
            nn.quantize_module(model.model.layers["1" not in part], "nvfp4")


def test_our_own_format_also_loads_by_transformers_call(tmp_path):
    model = nn.quantize_module(models.make("gpt_oss"), "int4", 64)
    model.save_pretrained(tmp_path)
    assert scheme_in(tmp_path)["quant_method"] == "grouped_gemm"
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_precision_is_saved(tmp_path, quantize):
    models.make("mixtral").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize=quantize, precision="fp8")
    model.save_pretrained(saved := tmp_path / "saved")
    assert_same(logits(from_pretrained(saved)), logits(model))
    without = logits(from_pretrained(tmp_path, quantize=quantize))
    assert_same(logits(from_pretrained(saved, precision=None)), without)
    assert not without.equal(logits(model))
    models.change_config(saved, grouped_gemm={"version": 2})
    with pytest.raises(ValueError, match="grouped_gemm has version 2"):
        from_pretrained(saved)


@pytest.mark.parametrize(("family", "method"), [("qwen2_moe", "awq"), ("gpt_oss", "mxfp4")])
def test_dequantize_gives_a_plain_model(tmp_path, family, method):
    plain = models.write(tmp_path, family, method)
    model = from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "plain")
    assert all(x.requires_grad for x in model.parameters())
    assert "grouped_gemm" not in (tmp_path / "plain/config.json").read_text()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert_same(again.state_dict(), plain.state_dict())


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_model_and_an_adapter_of_release_0_2(tmp_path, family):
    peft = pytest.importorskip("peft")
    with torch.serialization.safe_globals([quant.QuantizedWeight]):
        stored = torch.load(ROOT / "tests/data/release-0.2.0.pt", weights_only=False)[family]
    for name, content in stored["files"].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for loader in (from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        model, tokens = loader(tmp_path / "model"), torch.arange(8)[None]
        actual = [model(tokens).logits]
        actual.append(peft.PeftModel.from_pretrained(model, tmp_path / "adapter")(tokens).logits)
        torch.testing.assert_close(actual, list(stored["logits"]))
