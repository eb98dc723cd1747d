"""LoRA with no merged weights, against plain peft."""

import copy
import importlib

import pytest
import torch

from grouped_gemm import nn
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
    output = model(TOKENS.to(model.device), labels=TOKENS.to(model.device))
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
    quantised = integration.get_peft_model(
        nn.quantize_module(models.make("mixtral"), "int8"), config()
    )
    with pytest.raises(ValueError, match="is quantised; expected plain experts to merge into"):
        quantised.merge_and_unload()


def test_several_active_adapters_add_up():
    plain = models.make("mixtral")
    ours = integration.get_peft_model(
        nn.quantize_module(copy.deepcopy(plain), "int8"), config(modules=())
    )
    theirs = peft.get_peft_model(plain, config(modules=()))
    for model in (ours, theirs):
        with integration._adapting(model):
            model.add_adapter("second", config(modules=(), r=3))
        model.base_model.set_adapter(["default", "second"])
    theirs.load_state_dict(ours.state_dict(), strict=False)
    assert (step(ours)[0] - step(theirs)[0]).norm(dim=-1).median() < 0.03 * step(theirs)[0].norm(
        dim=-1
    ).median()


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
