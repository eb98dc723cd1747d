"""FP8 in transformers: our from_pretrained's precision, and transformers' own FP8 models."""

import copy
import importlib

import pytest
import torch
from safetensors.torch import load_file

from grouped_gemm import Activation, QuantizedWeight, moe, quantize
from support import BF16, assert_same, each_device

transformers = pytest.importorskip("transformers", minversion="5.17")
models = importlib.import_module("tiny_models")
integration = importlib.import_module("grouped_gemm.integrations.transformers")
from_pretrained = integration.from_pretrained
TOKENS = torch.arange(40).view(2, 20)


def distance(model, other):
    """The median, since a rounding may change a token's experts."""
    with torch.no_grad():
        ours, theirs = (x(TOKENS.to(x.device)).logits.cpu().float() for x in (model, other))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()


@pytest.mark.parametrize("source", ["plain", "quantize", "fp8", "awq"])
def test_precision_reaches_the_experts(tmp_path, source):
    if source in ("fp8", "awq"):
        models.write(tmp_path, "mixtral", source)
    else:
        models.make("mixtral").save_pretrained(tmp_path)
    options = {"quantize": "fp8"} if source == "quantize" else {}
    model = from_pretrained(tmp_path, precision="fp8", **options)
    assert 1e-3 < distance(model, from_pretrained(tmp_path, **options)) < 0.1
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(0 < p.grad.norm() < torch.inf for p in model.parameters() if p.requires_grad)


def test_refusals(tmp_path):
    models.make("mixtral").save_pretrained(tmp_path / "plain")
    from_pretrained(tmp_path / "plain", quantize="int8").save_pretrained(tmp_path / "int8")
    for options, message in [
        ({"precision": "int8"}, "precision is 'int8'"),
        ({"precision": "fp8", "quantize": "int8"}, "but quantize is 'int8'"),
        ({"precision": "fp8"}, r"experts\.gate_up_proj is int8"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path / "int8", **options)


@pytest.mark.parametrize(("format", "stays"), [("int4", True), ("fp8", True), ("int8", False)])
def test_a_saved_precision_stays_unless_the_new_format_refuses_it(tmp_path, format, stays):
    models.make("mixtral").save_pretrained(tmp_path / "plain")
    from_pretrained(tmp_path / "plain", precision="fp8").save_pretrained(tmp_path / "saved")
    model = from_pretrained(tmp_path / "saved", quantize=format)
    assert (distance(model, from_pretrained(tmp_path / "plain", quantize=format)) > 0) == stays


def test_fp8_weights_are_never_loaded_without_their_scales(tmp_path):
    models.write(tmp_path, "mixtral", "fp8")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.o_proj.weight_scale_inv"]
    models.store(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"o_proj\.weight_scale_inv is not among"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_stacks_are_read_as_the_model_has_them(tmp_path, family):
    """gpt-oss has [E, K, N]. Each gate_up_proj here is square, so its shape does not tell."""
    plain = models.make(family)
    plain.save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, owner, key in integration.experts_weights(plain):
        tensors[name] = torch.randn_like(tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales = 0.05 + 0.1 * torch.rand(4, 1, 1)
        getattr(owner, key).data = tensors[name].float() * scales
    models.store(tmp_path, tensors)
    models.change_config(tmp_path, quantization_config=models.scheme("fp8-scale"))
    model, info = from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert distance(model, plain) < 1e-5


def their_model(folder, monkeypatch, method="fp8", device="cpu"):
    """With only the experts in FP8, since transformers downloads its other FP8 kernels."""
    monkeypatch.setattr(models, "PROJECTION", models.re.compile(r"(.*\.w[123])\.weight"))
    plain = models.write(folder, "mixtral", method)
    tensors = load_file(folder / "model.safetensors")
    narrow = {key: x.to(BF16) for key, x in tensors.items() if ".experts." not in key}
    models.store(folder, tensors | narrow)  # transformers 5.17 keeps a router's stored type
    skipped = [f"model.layers.{i}.self_attn" for i in range(2)]
    scheme = models.scheme(method) | {"modules_to_not_convert": [*skipped, "lm_head"]}
    models.change_config(folder, quantization_config=scheme)
    # Without a GPU it would expand the weights.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    options = {"experts_implementation": "grouped_gemm", "device_map": device, "dtype": BF16}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options), plain


def as_bytes(state):
    return {key: x.cpu().flatten().view(torch.uint8).clone() for key, x in state.items()}


@each_device
def test_their_fp8_model_runs_on_ours_and_keeps_its_state(tmp_path, monkeypatch, device):
    model, plain = their_model(tmp_path, monkeypatch, device=device)
    experts, before = model.model.layers[0].mlp.experts, copy.deepcopy(model.state_dict())
    assert type(experts).__name__ == "FP8Experts"
    with torch.inference_mode():
        assert distance(model, plain) < 0.1
    assert isinstance(experts.down_proj, QuantizedWeight)
    assert_same(as_bytes(model.state_dict()), as_bytes(before))
    options = {"precision": "fp8", "dtype": BF16, "device_map": device}
    assert distance(model, from_pretrained(tmp_path, **options)) == 0
    model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
    assert model.model.embed_tokens.weight.grad.any()

    doubled = {key: x * 2 if key.endswith("scale_inv") else x for key, x in before.items()}
    model.load_state_dict(doubled)
    assert distance(model, plain) > 0.3
    model.load_state_dict(before)
    assert distance(model, plain) < 0.1
    model.save_pretrained(tmp_path / "saved")
    assert distance(model, from_pretrained(tmp_path / "saved", **options)) == 0


@each_device
@pytest.mark.parametrize("assign", [False, True])
def test_a_graph_follows_a_state_dict(device, assign):
    experts, other = (their_experts().to(device) for _ in range(2))
    other.down_proj_scale_inv.data *= 3
    inputs = torch.randn(30, 64).to(BF16), torch.randint(4, (30, 2)), torch.ones(30, 2)
    inputs = [x.to(device) for x in inputs]
    with torch.no_grad():
        y, places = experts(*inputs), [x.values.data_ptr() for x in experts.parameters()]
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = experts(*inputs)
        experts.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert [x.values.data_ptr() for x in experts.parameters()] == places
        graph.replay() if device == "cuda" else y.copy_(experts(*inputs))
        assert_same(y, other(*inputs))


def test_a_lora_on_their_fp8_model(tmp_path, monkeypatch):
    peft, results = pytest.importorskip("peft"), []
    theirs, _ = their_model(tmp_path, monkeypatch)
    for base in (theirs, from_pretrained(tmp_path, precision="fp8", dtype=BF16)):
        base(TOKENS)
        torch.manual_seed(0)
        targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
        results.append(
            peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **targets))
        )
    assert distance(*results) == 0
    with pytest.raises(ValueError, match="is in transformers' FP8 experts"):
        results[0].merge_and_unload()


def test_another_implementation_gets_the_weights_back(tmp_path, monkeypatch):
    model, _ = their_model(tmp_path, monkeypatch)
    experts, seen = model.model.layers[0].mlp.experts, []
    before = as_bytes(dict(experts.named_parameters()))
    model(TOKENS)
    interface = transformers.integrations.finegrained_fp8.FP8ExpertsInterface
    monkeypatch.setitem(
        interface._global_mapping, "batched_mm", lambda self, x, *_: seen.append(self) or x
    )
    model.set_experts_implementation("batched_mm")
    model(TOKENS)
    assert_same(as_bytes(dict(seen[0].named_parameters())), before)


def their_experts(block_size=(16, 128), **settings):
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    config = transformers.MixtralConfig(
        hidden_size=64, intermediate_size=32, num_local_experts=4, **settings
    )
    config._experts_implementation = "grouped_gemm"
    kind = transformers.integrations.moe.use_experts_implementation(
        type("Experts", (fp8.FP8Experts,), {}), experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS
    )
    experts = kind(config, block_size=block_size)
    for name, parameter in experts.named_parameters():
        scale = "scale" in name
        parameter.data.copy_(
            torch.full(parameter.shape, 0.25) if scale else torch.randn(parameter.shape)
        )
    return experts


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"swiglu_limit": 1.5},
        {"swiglu_limit": 1.5, "swiglu_alpha": 1.7},
        {"swiglu_limit": 1.5, "limit_after_act": True},
        {"mlp_gate_softcap": 2.0, "mlp_up_softcap": 1.0},
    ],
)
@pytest.mark.parametrize("block_size", [None, (16, 128)])
def test_each_of_their_gates(settings, block_size):
    experts = their_experts(block_size, **settings)
    up, down = (quantize(w.float() / 4, "fp8") for w in (experts.gate_up_proj, experts.down_proj))
    inputs = torch.randn(30, 64), torch.randint(5, (30, 2)), torch.ones(30, 2)
    expected = moe(*inputs, up, down, activation=experts._apply_gate, precision="fp8")
    torch.testing.assert_close(experts(*inputs), expected, rtol=1e-3, atol=1e-3)
    named = isinstance(integration._experts._activation(experts), Activation)
    assert named or len(settings) == 2


@pytest.mark.parametrize("block_size", [(1, 32), (128, 128)])
def test_blocks_that_we_cannot_take_stay_with_transformers(block_size, monkeypatch):
    experts = their_experts(block_size)
    monkeypatch.setattr(experts, "linear", lambda x, weight, *_, **__: x @ weight.float().T)
    with pytest.warns(UserWarning, match=r"does not know the block_size \[1"):
        assert experts(torch.randn(3, 64), torch.zeros(3, 1).long(), torch.ones(3, 1)).any()
