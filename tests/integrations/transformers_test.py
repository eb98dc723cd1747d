"""experts_implementation="grouped_gemm", against the installed transformers."""

import copy
import importlib
import inspect
import os
import re
import warnings
from pathlib import Path

import pytest
import torch

from grouped_gemm import Activation, nn
from support import BF16, FP32, ROOT, assert_same, each_device, python, torchrun

transformers = pytest.importorskip("transformers", minversion="5.17")
integration = importlib.import_module("grouped_gemm.integrations.transformers._experts")

MODELING = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
FAMILIES = [
    pytest.param(path.parent.name, name, id=name)
    for path in MODELING
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.M)
]


class AnyConfig:
    """Answers every family's names for a tiny layer, with limits low enough to bite."""

    def __init__(self, act="silu"):
        self.act, self._experts_implementation = act, "eager"

    def __getattr__(self, name):
        answers = {
            "_act": self.act,
            "limits": [0.7],
            "limit|cap": 0.7,
            "alpha": 1.3,
            "intermediate|ffn": 8,
        }
        answers |= {"latent": None, "experts": 4, "hidden": 16, "eps": 1e-5}
        for pattern, value in answers.items():
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def make_experts(family, name, act="silu"):
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    layer = [0] * ("layer_idx" in inspect.signature(kind.__init__).parameters)
    experts = kind(AnyConfig(act), *layer)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter)
    return experts


def assert_like_eager(experts):
    x, weights = torch.randn(20, 16, requires_grad=True), torch.rand(20, 2, requires_grad=True)
    ids, grad = torch.rand(20, 4).topk(2).indices, torch.randn(20, 16)

    def run(implementation):
        experts.config._experts_implementation = implementation
        out = experts(x, ids, weights)
        return [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], grad)]

    torch.testing.assert_close(run("grouped_gemm"), run("eager"), rtol=1e-4, atol=1e-3)


def test_the_walk_finds_the_families():
    uses = sum(path.read_text().count("\n@use_experts_implementation") for path in MODELING)
    assert len(FAMILIES) == uses >= 50


@pytest.mark.parametrize(("family", "name"), FAMILIES)
def test_every_family_matches_eager(family, name):
    experts = make_experts(family, name)
    assert_like_eager(experts)
    assert integration.unknown_parts(experts) == []


@pytest.mark.parametrize(("family", "name"), FAMILIES)
def test_every_family_is_quantised(family, name):
    experts = make_experts(family, name)
    state = {key: value.clone() for key, value in experts.state_dict().items()}
    inputs = torch.randn(20, 16), torch.rand(20, 4).topk(2).indices, torch.rand(20, 2)
    nn.quantize_module(experts, "mxfp4")
    packed = {key: x for key, x in experts.named_parameters() if key.endswith("_proj")}
    state |= {key: x.dequantize() for key, x in packed.items()}
    plain = make_experts(family, name)
    plain.load_state_dict(state)
    assert [x.format for x in packed.values()] == ["mxfp4"] * 2
    torch.testing.assert_close(experts(*inputs), plain(*inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        ("mixtral", "MixtralExperts"),
        ("gpt_oss", "GptOssExperts"),
        ("deepseek_v4", "DeepseekV4Experts"),
    ],
)
def test_the_usual_gates_are_fused(family):
    assert isinstance(integration._activation(make_experts(*family)), Activation)


@pytest.mark.parametrize("part", [torch.nn.Tanh(), torch.nn.Parameter(torch.ones(())), True])
def test_an_unknown_part_or_flag_runs_eagerly_with_one_warning(part):
    @transformers.integrations.moe.use_experts_implementation
    class Newer(type(make_experts("mixtral", "MixtralExperts"))):
        def forward(self, x, ids, weights):
            return 3 * x

    experts, x = Newer(AnyConfig()), torch.randn(5, 16)
    experts.has_news, experts.config._experts_implementation = part, "grouped_gemm"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            assert_same(experts(x, torch.zeros(5, 1).long(), torch.ones(5, 1)), 3 * x)
    assert ["not know has_news of Newer" in str(each.message) for each in caught] == [True]


@each_device
def test_fp32_activations_run_through_bf16_experts(device):
    experts = make_experts("gpt_oss", "GptOssExperts").to(device, BF16)
    experts.config._experts_implementation = "grouped_gemm"
    x, weights = torch.randn(20, 16, device=device), torch.rand(20, 2, device=device)
    ids = torch.randint(4, (20, 2), device=device)
    assert_same(experts(x, ids, weights), experts(x.to(BF16), ids, weights).float())


@pytest.mark.parametrize("act", sorted(set(transformers.activations.ACT2CLS) - {"prelu", "xielu"}))
@pytest.mark.parametrize(
    "family", [("mixtral", "MixtralExperts"), ("nemotron_h", "NemotronHExperts")]
)
def test_every_function_matches_eager(family, act):
    assert_like_eager(make_experts(*family, act))


def test_a_gate_that_the_user_replaced_is_called():
    experts = make_experts("gpt_oss", "GptOssExperts")
    experts._apply_gate = lambda x: x[..., :8].tanh()
    assert_like_eager(experts)


def test_a_bare_import_leaves_transformers_alone():
    run = python("-c", "import sys, grouped_gemm; print('transformers' in sys.modules)")
    assert run.stdout == "False\n"


MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 0},
        **{"n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16},
    },
}


def make_model(kind, implementation="grouped_gemm", top_k=2):
    config = transformers.AutoConfig.for_model(
        kind,
        **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": top_k},
        **{"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None, **MODELS[kind]},
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )


def logits_and_gradients(model, tokens):
    model.zero_grad()
    out = model(tokens, labels=tokens, use_cache=False)
    out.loss.backward()
    return [out.logits.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


@each_device
@pytest.mark.parametrize("kind", MODELS)
def test_models_match_eager(kind, device):
    # In bf16 a rounding could change the choice of experts, so there every token takes them all.
    dtype, top_k, tolerance = (FP32, 2, 1e-4) if device == "cpu" else (BF16, 4, 0.05)
    tokens = torch.randint(1, 64, (4, 24), device=device)
    models = (make_model(kind, name, top_k).to(device, dtype) for name in ("grouped_gemm", "eager"))
    for ours, eager in zip(*(logits_and_gradients(m, tokens) for m in models), strict=True):
        assert (ours - eager).norm() <= tolerance * eager.norm()


def test_generates_checkpoints_and_reloads(tmp_path):
    model, tokens = make_model("qwen3_moe"), torch.randint(1, 64, (2, 8))
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = make_model("qwen3_moe", "eager").generate(tokens, **options)
    assert_same(model.generate(tokens, **options), expected)

    plain = logits_and_gradients(copy.deepcopy(model), tokens)
    model.gradient_checkpointing_enable()
    assert_same(logits_and_gradients(model, tokens), plain)

    model.save_pretrained(tmp_path)
    assert "grouped_gemm" not in (tmp_path / "config.json").read_text()
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="grouped_gemm")
    assert_same(logits_and_gradients(loaded, tokens), plain)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_compiles_as_one_graph(kind):
    model, tokens = make_model(kind), torch.randint(1, 64, (2, 8))
    torch.compiler.reset()
    expected = logits_and_gradients(model, tokens)
    # torch 2.6 cannot trace transformers' own wrappers around a model.
    parts = [layer.mlp.experts for layer in model.model.layers]
    for part in [model] if torch.__version__ >= "2.7" else parts:
        part.forward = torch.compile(part.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits_and_gradients(model, tokens), expected)


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_example_fine_tunes_a_folder_with_lora(tmp_path, ranks):
    if ranks and torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    pytest.importorskip("peft")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder, text, adapter = (tmp_path / name for name in ("model", "text", "adapter"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    make_model("olmoe").save_pretrained(folder)
    text.write_text("3 1 4 15 9 2 6 5 " * 20)

    options = ["--steps", "25", "--context", "16", "--lr", "0.02"]
    command = "examples/finetune.py", folder, text, adapter, *options
    if ranks:
        out = torchrun(ranks, *command)
    else:
        run = python(*command, env=os.environ | {"PYTHONPATH": str(ROOT)})
        assert run.returncode == 0, run.stderr
        out = run.stdout
    first, last = map(float, re.search(r"Loss (\S+) -> (\S+)\.", out).groups())
    assert last < 0.6 * first
    assert (adapter / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_a_changed_act_fn_is_followed(way):
    experts = make_experts("mixtral", "MixtralExperts")
    if way == "hook":
        experts.act_fn.register_forward_hook(lambda module, inputs, y: 2 * y)
    else:
        experts.act_fn.forward = torch.tanh
    assert_like_eager(experts)
