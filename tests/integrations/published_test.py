"""Checkpoints in the layouts that people publish load to the dequantised model's logits."""

import importlib
import json
import re
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from grouped_gemm import nn
from support import BF16, ROOT, assert_same, each_device

transformers = pytest.importorskip("transformers", minversion="5.17")
models = importlib.import_module("tiny_models")
integration = importlib.import_module("grouped_gemm.integrations.transformers")
from_pretrained, logits, packed = integration.from_pretrained, models.logits, models.packed

WRITTEN = safe_open(ROOT / "tests/data/models.safetensors", "pt")
CONFIGS = json.loads(WRITTEN.metadata()["configs"])


def load(folder, **options):
    """With nothing missing or left over, and no warning, even at the first call."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model, info = from_pretrained(folder, output_loading_info=True, **options)
        model(torch.arange(16)[None])
    assert not any(info.values())
    stacks = {name for name, _, _ in integration.experts_weights(model)}
    return model, stacks


def assert_loads(folder, plain):
    model, stacks = load(folder)
    assert stacks & packed(model)
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=2e-4)
    model.save_pretrained(folder / "saved")
    assert_same(logits(load(folder / "saved")[0]), logits(model))
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_what_llm_compressor_and_autoround_write(tmp_path, name):
    own = [key for key in WRITTEN.keys() if key.startswith(f"{name}/")]  # noqa: SIM118
    tensors = {key.partition("/")[2]: WRITTEN.get_tensor(key) for key in own}
    expected = tensors.pop("logits")
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    model, stacks = load(tmp_path, dtype=torch.float32)
    assert stacks <= packed(model)
    actual = model(tokens := torch.arange(16)[None]).logits
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    model.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved")[0](tokens).logits, actual)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    models.store(folder, {key: change(key, x) for key, x in tensors.items()})


def test_minimax_names_the_type_in_full(tmp_path):
    plain = models.write(tmp_path, "mixtral", "fp8")
    scheme = models.scheme("fp8") | {"fmt": "float8_e4m3fn"}
    models.change_config(tmp_path, quantization_config=scheme)
    assert_loads(tmp_path, plain)


@pytest.mark.parametrize("stored", [7, 8])
def test_symmetric_gptq_that_names_no_format(tmp_path, stored):
    plain = models.write(tmp_path, "qwen2_moe", "gptq")
    word = models.words(torch.full((8,), stored), 8, torch.int32).item()
    rewrite(tmp_path, lambda key, x: x.fill_(word) if key.endswith("qzeros") else x)
    models.change_config(tmp_path, quantization_config=models.scheme("gptq") | {"sym": True})
    assert_loads(tmp_path, plain)


@pytest.mark.parametrize("method", ["float-quantized", "pack-quantized"])
def test_a_compression_config_is_read_and_none_at_all_is_refused(tmp_path, method):
    plain = models.write(tmp_path, "mixtral", method)
    models.change_config(tmp_path, quantization_config=None)
    for options in ({}, {"quantize": "int4"}):
        with pytest.raises(ValueError, match=r"w1 is quantised, but .* does not say how"):
            from_pretrained(tmp_path, **options)
    models.change_config(tmp_path, compression_config=models.scheme(method))
    assert_loads(tmp_path, plain)


def test_kimi_k2(tmp_path):
    plain = models.write(tmp_path, "deepseek_v3", "fp8")
    models.change_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})
    assert_loads(tmp_path, plain)


def test_a_model_stored_in_fp16_runs_in_bf16(tmp_path):
    models.write(tmp_path, "mixtral", "gptq")
    rewrite(tmp_path, lambda key, x: x.half() if x.is_floating_point() else x)
    model, _ = load(tmp_path, dtype=BF16)
    assert {x.dtype for x in model.parameters()} == {BF16}


def write(folder, family, layer_for, scheme, **changes):
    """With a tensor for each expert. `layer_for(name, n, k)` gives a random layer, or None."""
    models.make(family, **changes).save_pretrained(folder)
    plain, stored = load_file(folder / "model.safetensors"), {}

    def put(name, weight):
        tensors, weight = layer_for(name, *weight.shape) or ({"weight": weight}, weight)
        stored.update({f"{name}.{key}": x.contiguous() for key, x in tensors.items()})
        return weight

    for key, x in list(plain.items()):
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", key):
            turn = (lambda y: y.mT) if family == "llama4_text" else (lambda y: y)
            leaves = match[2].split("_")
            each = [
                put(f"{match[1]}.{expert}.{leaf}_proj", part)
                for expert, matrix in enumerate(turn(x))
                for leaf, part in zip(leaves, matrix.chunk(len(leaves)), strict=True)
            ]
            plain[key] = turn(torch.cat(each).view(turn(x).shape)).contiguous()
        elif key.endswith(".weight") and x.dim() == 2:
            plain[key] = put(key.removesuffix(".weight"), x)
        else:
            stored[key] = x
    stored = {key: x.clone() for key, x in stored.items()}
    save_file({key: x.clone() for key, x in plain.items()}, folder / "plain")
    (folder / "plain").replace(folder / "model.safetensors")
    usual = transformers.AutoModelForCausalLM.from_pretrained
    model = usual(folder, experts_implementation="eager").double().float()
    models.store(folder, stored)
    models.change_config(folder, quantization_config=scheme)
    return model


def by_name(**methods):
    def layer_for(name, n, k):
        found = [method for method, rule in methods.items() if re.search(rule, name)]
        return models.random_layer(found[0].replace("_", "-"), n, k) if found else None

    return layer_for


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_whose_first_layer_is_plain(tmp_path, top_k):
    rule, scheme = by_name(float_quantized=r"1\..*\.experts"), models.scheme("float-quantized")
    plain = write(tmp_path, "llama4_text", rule, scheme, num_experts_per_tok=top_k)
    assert len(packed(assert_loads(tmp_path, plain))) == 2


def test_gemma_4_in_nvfp4(tmp_path):
    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_loads(tmp_path, write(tmp_path, "gemma4_text", by_name(modelopt=r"\.experts"), scheme))


def test_modelopts_mixed_precision_names_the_parent(tmp_path):
    def layer_for(name, n, k):
        if name.endswith("q_proj"):
            tensors, weight = models.random_layer("fp8-tensor", n, k)
            return {
                "weight": tensors["weight"],
                "weight_scale": tensors["weight_scale_inv"],
            }, weight
        return by_name(modelopt=r"\.experts|lm_head")(name, n, k)

    nvfp4, fp8 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}, {"quant_algo": "FP8"}
    layers = {f"model.layers.{i}.mlp.experts": nvfp4 for i in range(2)} | {"lm_head": nvfp4}
    layers |= {f"model.layers.{i}.self_attn.q_proj": fp8 for i in range(2)}
    scheme = {"quant_algo": "MIXED_PRECISION"}
    plain = write(tmp_path, "qwen2_moe", layer_for, scheme | {"quant_method": "modelopt"})
    own = {"quantization": scheme | {"quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert len(packed(assert_loads(tmp_path, plain))) == 7


def test_deepseek_v4s_fp4_experts_and_grouped_linear(tmp_path):
    def layer_for(name, n, k):
        if ".experts." not in name:
            return by_name(fp8_scale="wo_a|wo_b")(name, n, k)
        tensors, weight = models.random_layer("mxfp4-pack-quantized", n, k)
        values, scales = tensors.values()
        return {
            "weight": values.view(torch.int8),
            "scale": scales.view(torch.float8_e8m0fnu),
        }, weight

    scheme = models.scheme("fp8-scale") | {"fmt": "e4m3", "scale_fmt": "ue8m0"}
    plain = write(tmp_path, "deepseek_v4", layer_for, scheme)
    models.change_config(tmp_path, expert_dtype="fp4")
    kinds = {name.split(".")[-2] for name in packed(assert_loads(tmp_path, plain))}
    assert kinds == {"experts", "o_b_proj"}


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "llama4_text"])
def test_a_router_and_tied_embeddings_are_dequantised(tmp_path, family):
    rule = by_name(pack_quantized=r"\.experts|router|gate$|embed")
    plain = write(tmp_path, family, rule, models.scheme("pack-quantized"), tie_word_embeddings=True)
    model, _ = load(tmp_path)
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=2e-4)
    assert all(".experts." in name for name in packed(model))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_weight_that_a_model_hands_to_its_own_kernel(tmp_path):
    plain = write(tmp_path, "nemotron_h", by_name(gptq="_proj"), models.scheme("gptq"))
    ours, theirs = (
        x.model.layers[0].mixer.out_proj for x in (assert_loads(tmp_path, plain), plain)
    )
    x = torch.randn(3, 64, requires_grad=True)
    results = [torch.nn.functional.linear(x, each.weight) for each in (ours, theirs)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in results))


@each_device
@pytest.mark.parametrize("door", ["theirs", "ours", "quantize_module"])
def test_llama_4s_experts_run_on_us(tmp_path, device, door, steps):
    plain = models.make("llama4_text", num_experts_per_tok=1).to(device)
    plain.save_pretrained(tmp_path)
    usual = transformers.AutoModelForCausalLM.from_pretrained
    model = {
        "theirs": lambda: usual(tmp_path, experts_implementation="grouped_gemm"),
        "ours": lambda: from_pretrained(tmp_path),
        "quantize_module": lambda: nn.quantize_module(usual(tmp_path), "int8"),
    }[door]().to(device)
    plain.load_state_dict(dict(model.named_parameters()))
    for each in (plain, model):
        assert not steps
        each(tokens := models.TOKENS.to(device), labels=tokens).loss.backward()
    assert steps
    for name, x in model.named_parameters():
        if x.requires_grad:
            torch.testing.assert_close(x.grad, plain.get_parameter(name).grad, rtol=1e-3, atol=1e-4)


def test_a_model_with_no_experts_on_us_says_so(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 96, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model("jetmoe", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    for loader in (from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.warns(UserWarning, match="No experts of this jetmoe model run on grouped_gemm"):
            loader(tmp_path, experts_implementation="grouped_gemm")
