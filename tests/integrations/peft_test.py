"""LoRA with no merged weights, against plain peft."""

import copy
import importlib

import pytest
import torch

from grouped_gemm import nn, quant
from support import BF16, assert_same, each_device

peft = pytest.importorskip("peft")
models = importlib.import_module("tiny_models")
integration = importlib.import_module("grouped_gemm.integrations.peft")
loading = importlib.import_module("grouped_gemm.integrations.transformers")

TOKENS = torch.arange(40).view(2, 20)
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def config(parameters=BOTH, modules=("q_proj",), r=4):
    targets = {"target_parameters": parameters, "target_modules": list(modules)}
    return peft.LoraConfig(r=r, lora_alpha=2, init_lora_weights=False, **targets)


def step(model):
    """The logits, and the gradients by name."""
    model.zero_grad()
    output = model(TOKENS.to(model.device), labels=TOKENS.to(model.device), use_cache=False)
    output.loss.backward()
    return output.logits.detach(), {
        n: p.grad for n, p in model.named_parameters() if p.requires_grad
    }


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("family", "method"), [("qwen2_moe", "awq"), ("gpt_oss", "mxfp4")])
@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("parameters", [BOTH, BOTH[:1], BOTH[1:]])
def test_adapters_go_to_plain_peft_and_come_from_it(
    tmp_path, family, method, quantised, parameters, steps
):
    plain = models.write(tmp_path, family, method)

    def base():
        return loading.from_pretrained(tmp_path) if quantised else copy.deepcopy(plain)

    ours = integration.get_peft_model(base(), config(parameters))
    ours.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(
        copy.deepcopy(plain), tmp_path / "ours", is_trainable=True
    )
    actual = step(ours)
    assert steps
    assert_close(actual, step(theirs))
    with ours.disable_adapter(), torch.no_grad():
        assert_close(ours(TOKENS).logits, plain(TOKENS).logits)

    theirs = peft.get_peft_model(copy.deepcopy(plain), config(parameters))
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(
        step(integration.load_peft_model(base(), tmp_path / "theirs", is_trainable=True)),
        step(theirs),
    )


def test_no_weight_is_merged_until_that_is_asked(monkeypatch):
    model = integration.get_peft_model(models.make("mixtral"), config())
    with monkeypatch.context() as patch:
        patch.delattr(torch.nn.utils.parametrize, "register_parametrization")
        expected, _ = step(model)
    assert_close(model.merge_and_unload()(TOKENS).logits, expected)


def by_load_adapter(base, folder):
    base.load_adapter(folder, is_trainable=True)
    return base


def with_a_second(base, folder):
    model = peft.get_peft_model(base, config(r=3))
    model.load_adapter(folder, "second", is_trainable=True)
    model.set_adapter("second")
    return model


def with_both(base, folder):
    model = with_a_second(base, folder)
    model.base_model.set_adapter(["default", "second"])
    return model


def by_add_adapter(base, folder):
    base.add_adapter(config(), "first")
    base.add_adapter(config(r=5), "second")
    return base


DOORS = {
    "get_peft_model": lambda base, folder: peft.get_peft_model(base, config()),
    "from_pretrained": lambda *both: peft.PeftModel.from_pretrained(*both, is_trainable=True),
    "load_adapter": by_load_adapter,
    "add_adapter": by_add_adapter,
    "a second": with_a_second,
    "two at once": with_both,
    "inject": lambda base, folder: peft.inject_adapter_in_model(config(), base),
    "all-linear": lambda base, folder: peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"], r=2)
    ),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("source", ["plain", "quantize", "checkpoint"])
def test_each_of_pefts_doors(tmp_path, door, source, monkeypatch):
    models.write(tmp_path, "qwen3_moe", "gptq")
    if source != "checkpoint":
        loading.from_pretrained(tmp_path).dequantize().save_pretrained(
            tmp_path := tmp_path / "plain"
        )
    base = loading.from_pretrained(tmp_path, quantize="int4" if source == "quantize" else None)
    plain = models.make("qwen3_moe")
    plain.load_state_dict(dict(base.named_parameters()))
    peft.get_peft_model(copy.deepcopy(plain), config()).save_pretrained(tmp_path / "adapter")
    results = []
    for each in (plain, base):
        torch.manual_seed(0)
        results.append(step(DOORS[door](each, tmp_path / "adapter")))
        monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)
    assert any(".experts." in name for name in results[1][1])
    assert_close(results[1], results[0])


@pytest.mark.parametrize("format", [None, "int8"])
def test_our_own_layer(format, monkeypatch):
    layer, x = nn.MoE(32, 16, 4, 2, bias=True), torch.randn(9, 32)
    model = peft.get_peft_model(
        nn.quantize_module(layer, format) if format else layer, config(modules=())
    )
    merged = nn.MoE(32, 16, 4, 2, bias=True)
    merged.load_state_dict(
        {k.replace("base_layer.", ""): p for k, p in layer.named_parameters()}, False
    )
    for wrapper in (layer.experts, layer.experts.base_layer):
        getattr(merged.experts, wrapper.parameter_name).data += wrapper.get_delta_weight("default")
    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)
    assert_close(model(x), merged(x))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_an_unknown_part_never_drops_the_adapter(family):
    def add_news():
        next(filter(loading.is_experts, model.modules())).register_buffer("news", torch.ones(1))

    model = integration.get_peft_model(models.make(family), config(modules=()))
    expected = step(model)
    add_news()
    with pytest.warns(UserWarning, match="does not know news"):
        assert_close(step(model), expected)
    model = peft.get_peft_model(nn.quantize_module(models.make(family), "int8"), config())
    add_news()
    with pytest.raises(ValueError, match="has a LoRA, but grouped_gemm cannot run it with news"):
        step(model)


@each_device
@pytest.mark.parametrize(("family", "method"), [("qwen2_moe", "awq"), ("gpt_oss", "mxfp4")])
def test_merging_rounds_again_and_is_undone_exactly(tmp_path, device, family, method):
    models.write(tmp_path, family, method)
    base = loading.from_pretrained(tmp_path, device_map=device)
    before = copy.deepcopy(base)
    model = peft.get_peft_model(base, config())
    expected, names = models.logits(model), models.packed(before)
    model.merge_adapter()
    model.unmerge_adapter()
    for name, x in model.model.named_parameters():
        if (key := name.replace("base_layer.", "")) in names:
            assert_same(x.state_dict(), before.get_parameter(key).state_dict())

    exact = copy.deepcopy(model)
    exact.dequantize()
    exact = exact.merge_and_unload()
    assert_close(models.logits(exact), expected)
    merged = model.merge_and_unload(safe_merge=True)
    assert models.packed(merged) == names
    for name in (x for x in names if "experts." in x or "q_proj" in x):
        rounded = quant.quantize_like(exact.get_parameter(name), before.get_parameter(name))
        assert (merged.get_parameter(name) != rounded).float().mean() < 0.01
    merged.save_pretrained(tmp_path / "merged")
    again = loading.from_pretrained(tmp_path / "merged", device_map=device)
    assert_same(models.logits(again), models.logits(merged))


def test_merging_into_an_offloaded_model():
    model = peft.get_peft_model(nn.quantize_module(models.make("mixtral"), "int8"), config())
    other = pytest.importorskip("accelerate").cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    results = [[models.logits(x), models.logits(x.merge_and_unload())] for x in (model, other)]
    assert_same(*results)


def test_a_refused_merge_changes_nothing():
    model = peft.get_peft_model(nn.quantize_module(models.make("mixtral"), "int8"), config())
    model.model.model.layers[1].mlp.experts.lora_B.default.weight.data[0, 0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="adapter 'default' has NaN"):
        model.merge_and_unload()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_dropout_over_a_quantised_linear(tmp_path):
    plain, results = models.write(tmp_path, "mixtral", "gptq"), []
    for base in (plain, loading.from_pretrained(tmp_path)):
        torch.manual_seed(0)
        options = {"target_modules": ["q_proj"], "lora_dropout": 0.5, "init_lora_weights": False}
        results.append(step(peft.get_peft_model(base, peft.LoraConfig(**options)).train()))
    assert_close(*results)


@each_device
@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_it_compiles_whole(device, family):
    base = nn.quantize_module(models.make(family).to(device), "int4", 32)
    model = peft.get_peft_model(base, config())
    expected = step(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_close(step(model), expected)


@each_device
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_it_trains_in_bf16_with_checkpointing(device, format):
    base = models.make("gpt_oss").to(device, BF16)
    model = integration.get_peft_model(
        nn.quantize_module(base, format) if format else base, config(r=8)
    ).train()
    expected = step(model)
    model.gradient_checkpointing_enable()
    assert_same(step(model)[0], expected[0])
    assert_close(step(model)[1], expected[1])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    tokens, losses = TOKENS.to(device), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]
