"""from_pretrained and save_pretrained, with experts that stay quantised."""

import copy
import importlib
import warnings

import pytest
import torch
from safetensors.torch import load_file

from grouped_gemm import nn
from support import BF16, assert_same, each_device

transformers = pytest.importorskip("transformers", minversion="5.17")
models = importlib.import_module("tiny_models")
integration = importlib.import_module("grouped_gemm.integrations.transformers")
from_pretrained = integration.from_pretrained

METHODS = ["gptq", "awq", "auto-round", "pack-quantized", "mxfp4-pack-quantized"]
METHODS += ["nvfp4-pack-quantized", *models.FP8, "modelopt"]
CHECKPOINTS = [
    *(("qwen2_moe", method) for method in METHODS),
    ("mixtral", "gptq"),
    ("gpt_oss", "mxfp4"),
]
TOKENS, logits, packed = models.TOKENS, models.logits, models.packed


@pytest.mark.parametrize(("family", "method"), CHECKPOINTS)
@pytest.mark.parametrize("shards", [1, 3])
def test_a_checkpoint_stays_packed_and_is_saved_so(tmp_path, family, method, shards):
    plain = models.write(tmp_path, family, method, shards)
    model, info = from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert type(model) is type(plain)
    assert len(packed(model)) == {"qwen2_moe": 18, "mixtral": 12, "gpt_oss": 4}[family]
    assert model.num_parameters() == plain.num_parameters()
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)

    model.save_pretrained(tmp_path / "saved", max_shard_size="1GB" if shards == 1 else "20KB")
    again, info = from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert packed(again) == packed(model)
    assert_same(logits(again), logits(model))


@each_device
@pytest.mark.parametrize(("family", "method"), [CHECKPOINTS[0], *CHECKPOINTS[-3::2]])
def test_dtype_device_map_and_generate(tmp_path, device, family, method):
    plain = models.write(tmp_path, family, method)
    model = from_pretrained(tmp_path, dtype=BF16, device_map="auto" if device == "cuda" else "cpu")
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {device}
    errors = (logits(model).cpu() - logits(plain)).norm(dim=-1) / logits(plain).norm(dim=-1)
    assert errors.median() < 0.05  # a rounding may change a token's experts
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    assert model.generate(TOKENS[:1].to(device), **options).shape == (1, 23)


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize(("format", "group_size"), [("int4", 32), ("nvfp4", None)])
def test_quantising_while_loading_or_afterwards(tmp_path, family, format, group_size):
    models.make(family).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize=format, group_size=group_size)
    later = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    twin = copy.deepcopy(later)
    assert packed(nn.quantize_module(later, format, group_size)) == packed(model) != set()
    assert_same(logits(later), logits(model))
    for name, owner, key in integration.experts_weights(twin):
        getattr(owner, key).data = model.get_parameter(name).dequantize().contiguous()
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-4, atol=1e-4)
    for name, each in {"first": model, "second": later}.items():
        each.save_pretrained(tmp_path / name)
        assert_same(logits(from_pretrained(tmp_path / name)), logits(model))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_the_plain_experts_never_all_exist(tmp_path, format, monkeypatch):
    monkeypatch.setitem(models.SIZES, "num_hidden_layers", 12)
    monkeypatch.setitem(
        models.FAMILIES, "gpt_oss", {"num_local_experts": 16, "intermediate_size": 2048}
    )
    if format:
        models.make("gpt_oss").save_pretrained(tmp_path)
    else:
        models.write(tmp_path, "gpt_oss", "mxfp4")
    monkeypatch.setattr("grouped_gemm.quant.formats._packed._SLICE_VALUES", 2**18)
    before, layer = torch.cuda.memory_allocated(), 16 * 3 * 2048 * 64 * 2
    torch.cuda.reset_peak_memory_stats()
    model = from_pretrained(tmp_path, quantize=format, dtype=BF16, device_map="cuda")
    size = sum(x.nbytes for x in model.state_dict().values())
    assert size < 12 * layer / 3
    assert torch.cuda.max_memory_allocated() - before < size + 1.5 * layer


@pytest.mark.parametrize("saved_by_us", [False, True])
def test_another_head_and_a_configs_option(tmp_path, saved_by_us):
    plain = models.write(tmp_path, "mixtral", "awq")
    if saved_by_us:
        from_pretrained(tmp_path).save_pretrained(tmp_path := tmp_path / "saved")
    body = from_pretrained(tmp_path, auto_class=transformers.AutoModel, attn_implementation="eager")
    torch.testing.assert_close(body(TOKENS)[0], plain.model(TOKENS)[0], rtol=1e-4, atol=1e-4)
    head = transformers.AutoModelForSequenceClassification
    assert from_pretrained(tmp_path, auto_class=head, num_labels=5)(TOKENS[:1]).logits.shape == (
        1,
        5,
    )


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("1.mlp.experts.2.up_proj.scales", r"1\.mlp\.experts\.2\.up_proj\.scales is not among"),
        (
            "1.mlp.experts.3.up_proj.",
            r"1\.mlp\.experts\.gate_up_proj lacks a quantised .*experts\.3\.up_proj",
        ),
        ("1.mlp.experts.", r"lacks model\.layers\.1\.mlp\.experts\.down_proj"),
        ("0.self_attn.q_proj.q", r"lacks model\.layers\.0\.self_attn\.q_proj\.weight"),
        ("lm_head", r"lacks lm_head\.weight"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, gone, message):
    models.write(tmp_path, "qwen2_moe", "gptq")
    tensors = load_file(tmp_path / "model.safetensors")
    models.store(tmp_path, {key: x for key, x in tensors.items() if gone not in key})
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("quantised", [False, True])
def test_a_truncated_file_is_named(tmp_path, quantised):
    models.write(tmp_path, "mixtral", "gptq") if quantised else models.make(
        "mixtral"
    ).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "quant_method is 'aqlm'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, {}, "bits is 3"),
        ({"quantization_config": {"quant_method": "grouped_gemm", "version": 9}}, {}, "version 9"),
        (
            {"intermediate_size": 64},
            {},
            r"has shape \[4, 64, 32\]; expected \[4, 64, 64\]|expected \[4, 128, 64\]",
        ),
        ({"num_local_experts": 3}, {}, "over 3 experts"),
        ({}, {"quantize": "int4"}, "is quantised"),
        ({}, {"quantize": "int3"}, "format is 'int3'"),
        ({}, {"group_size": 32}, "quantize is None"),
        ({}, {"experts_implementation": "eager"}, "this function sets it"),
        ({}, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "expected an offload_folder"),
    ],
)
def test_refusals(tmp_path, config, options, message):
    models.write(tmp_path, "mixtral", "gptq")
    models.change_config(tmp_path, **config)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, **options)


def test_the_usual_call_warns_once_that_it_expanded_the_experts(tmp_path):
    models.write(tmp_path, "gpt_oss", "mxfp4")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": BF16}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="grouped_gemm", **options
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits(model), logits(model), logits(from_pretrained(tmp_path))
    assert ["integrations.transformers.from_pretrained" in str(x.message) for x in caught] == [True]


def test_no_warning_if_only_other_layers_were_quantised(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "PROJECTION", models.re.compile(r"(.*\.q_proj)\.weight"))
    models.write(tmp_path, "mixtral", "fp8")
    options = {"experts_implementation": "grouped_gemm", "device_map": "cpu"}
    options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        logits(model), logits(from_pretrained(tmp_path))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("gone", ["1.block_sparse_moe.experts.2.w3", "experts.3."])
def test_a_plain_checkpoints_missing_expert_is_named(tmp_path, quantize, gone):
    models.make("mixtral").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    models.store(tmp_path, {key: x for key, x in tensors.items() if gone not in key})
    with pytest.raises(ValueError, match=f"lacks .*{gone}"):
        from_pretrained(tmp_path, quantize=quantize)


@each_device
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("source", ["plain", "gptq", "mxfp4"])
def test_a_device_map_that_offloads(tmp_path, device, place, source):
    family = "mixtral" if source == "gptq" else "gpt_oss"
    options = {"quantize": "int4"} if source == "plain" else {}
    if options:
        models.make(family).save_pretrained(tmp_path)
    else:
        models.write(tmp_path, family, source)
    expected = from_pretrained(tmp_path, device_map=device, **options)
    names = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(names, 0 if device == "cuda" else device) | {"model.layers.1": place}
    model = from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "o", **options)
    assert_same([logits(model), logits(model)], [logits(expected)] * 2)
    assert packed(model) == packed(expected)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta == (place != device)
    model.save_pretrained(tmp_path / "saved")
    assert_same(logits(from_pretrained(tmp_path / "saved", device_map=device)), logits(expected))
    torch.testing.assert_close(logits(model.dequantize()), logits(expected), rtol=1e-3, atol=1e-3)
    assert not packed(model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_accelerates_cpu_offload(family):
    model = nn.quantize_module(models.make(family, tie_word_embeddings=True), "int4")
    expected = logits(model)
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert all(x.is_meta for x in model.parameters())
    assert_same([logits(model), logits(model)], [expected] * 2)


@pytest.mark.parametrize("method", [None, "gptq", "fp8", "modelopt"])
def test_device_map_counts_the_bytes_that_the_weights_take(tmp_path, method, monkeypatch):
    if method:
        models.write(tmp_path, "qwen2_moe", method)
    else:
        models.make("qwen2_moe").save_pretrained(tmp_path)
    tools, counted = transformers.integrations.accelerate, []
    count = tools.compute_module_sizes

    def spy(*arguments, **options):
        counted.append(count(*arguments, **options))
        return counted[-1]

    monkeypatch.setattr(tools, "compute_module_sizes", spy)
    model = from_pretrained(tmp_path, quantize=None if method else "int4", device_map="auto")
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    assert max(sizes[""] for sizes, _ in counted) == pytest.approx(size, abs=1)


def test_a_terminal_shows_progress(tmp_path, monkeypatch, capsys):
    models.write(tmp_path, "mixtral", "gptq")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(transformers.utils.logging, "is_progress_bar_enabled", lambda: True)
    nn.quantize_module(from_pretrained(tmp_path).dequantize(), "int8")
    shown = capsys.readouterr().err
    assert all(title in shown for title in ("Packing", "Dequantising", "Quantising"))
