"""The suites of a whole transformers model: training, `generate` and LoRA."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import nn
from grouped_gemm.bench.layer import GROUP_SIZES
from grouped_gemm.bench.suite import AUTO, BASELINE, OURS, Result, Settings, Suite, peak_mib
from grouped_gemm.bench.timing import race
from grouped_gemm.bench.workloads import WORKLOADS, UsageError, Workload

LAYERS, VOCABULARY, CONTEXT = 4, 4096, 2048
RANK = 16
BATCHES, PROMPT, NEW_TOKENS = (1, 16), 16, 32
_THEIRS = "grouped_mm"


def _make_model(workload: Workload, settings: Settings) -> Any:
    """Qwen3-MoE with the workload's experts, and the attention of Qwen3-30B-A3B at its width."""
    if settings.backends != (AUTO,):
        raise UsageError("this suite takes no --backend; set GROUPED_GEMM_BACKEND")
    try:
        importlib.import_module("grouped_gemm.integrations.transformers")
    except ImportError as error:
        raise UsageError(f"this suite needs transformers 5.17 or newer: {error}") from error
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    kv_heads = max(workload.hidden // 512, 1)
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=workload.hidden,
        moe_intermediate_size=workload.intermediate,
        num_experts=workload.experts,
        num_experts_per_tok=workload.top_k,
        norm_topk_prob=True,
        num_hidden_layers=LAYERS,
        num_attention_heads=8 * kv_heads,
        num_key_value_heads=kv_heads,
        head_dim=128,
        use_cache=False,
    )
    with settings.device:
        return AutoModelForCausalLM.from_config(config, dtype=settings.dtype)


def run(workload: Workload, settings: Settings) -> Iterator[Result]:
    model = _make_model(workload, settings)
    sequences = -(-workload.tokens // CONTEXT)
    shape = sequences, workload.tokens // sequences
    tokens = torch.randint(VOCABULARY, shape, device=settings.device)
    parameters = list(model.parameters())

    def step(implementation: str) -> tuple[Tensor, ...]:
        model.config._experts_implementation = implementation
        return torch.autograd.grad(model(tokens, labels=tokens).loss, parameters)

    steps = {OURS: partial(step, "grouped_gemm"), BASELINE: partial(step, _THEIRS)}
    with _routing_held(model):
        _verify(steps[OURS](), steps[BASELINE]())
    details = {}
    if settings.device.type == "cuda":
        peaks = {OURS: peak_mib(steps[OURS]), _THEIRS: peak_mib(steps[BASELINE])}
        details["MiB at the peak"] = peaks
    seconds = race(steps, settings.method, settings.device)
    flops = 18 * LAYERS * tokens.numel() * workload.top_k * workload.hidden * workload.intermediate
    yield Result(workload.name, "model", flops, seconds, details=details)


def _generate(workload: Workload, settings: Settings) -> Iterator[Result]:
    model = _make_model(workload, settings).eval()

    def logits(implementation: str, prompt: Tensor) -> tuple[Tensor]:
        model.config._experts_implementation = implementation
        return (model(prompt).logits.detach(),)

    def generate(implementation: str, prompt: Tensor) -> Tensor:
        model.config._experts_implementation = implementation
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, use_cache=True, **lengths)

    for batch in BATCHES:
        prompt = torch.randint(VOCABULARY, (batch, PROMPT), device=settings.device)
        with _routing_held(model):
            _verify(logits("grouped_gemm", prompt), logits(_THEIRS, prompt))
        names = {OURS: "grouped_gemm", BASELINE: _THEIRS}
        calls = {name: partial(generate, each, prompt) for name, each in names.items()}
        seconds = race(calls, settings.method, settings.device)
        rates = {name: batch * NEW_TOKENS / time for name, time in seconds.items()}
        slots = LAYERS * batch * (PROMPT + NEW_TOKENS - 1) * workload.top_k
        flops = 6 * slots * workload.hidden * workload.intermediate
        yield Result(
            workload.name, f"batch {batch}", flops, seconds, {}, {"Tokens a second": rates}
        )


def _lora(workload: Workload, settings: Settings) -> Iterator[Result]:
    """The embedding trains in both, so that each backward pass goes through every layer."""
    base = _make_model(workload, settings)
    try:
        import peft

        from grouped_gemm.integrations.peft import get_peft_model
    except ImportError as error:
        raise UsageError(f"the lora suite needs peft: {error}") from error
    if settings.format is not None:
        nn.quantize_module(base, settings.format, GROUP_SIZES[settings.format])
    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=names)
    model = get_peft_model(base, config)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    embedding = base.get_input_embeddings().weight.requires_grad_()
    tokens = torch.randint(VOCABULARY, (1, workload.tokens), device=settings.device)
    # The same modules, without peft's wrappers.
    blocks = [(layer.mlp, layer.mlp.experts) for layer in base.model.layers]

    def step(adapted: bool) -> tuple[Tensor, ...]:
        for block, wrapper in blocks:
            block.experts = wrapper if adapted else wrapper.get_base_layer()
        leaves = [embedding, *adapters * adapted]
        return torch.autograd.grad(base(tokens, labels=tokens).loss, leaves)

    steps = {OURS: partial(step, True), BASELINE: partial(step, False)}
    with _routing_held(base):  # a new adapter adds nothing
        _verify(steps[OURS]()[:1], steps[BASELINE]())
    details = {}
    if settings.device.type == "cuda":
        details["MiB at the peak"] = {
            OURS: peak_mib(steps[OURS]),
            "frozen": peak_mib(steps[BASELINE]),
        }
    seconds = race(steps, settings.method, settings.device)
    details["Milliseconds"] = {name: 1000 * time for name, time in seconds.items()}
    flops = 12 * LAYERS * workload.rows * workload.hidden * workload.intermediate
    yield Result(workload.name, "step", flops, seconds, details=details)


def _routing_held(model: Any) -> ExitStack:
    """Repeats each router's first choice of experts, which a rounding could otherwise change."""
    first: dict[Any, Tensor] = {}

    def repeat(router: Any, _: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, ids = output
        ids = first.setdefault(router, ids)
        return logits, logits.gather(-1, ids).softmax(-1), ids

    hooks = ExitStack()
    for layer in model.model.layers:
        hooks.enter_context(layer.mlp.gate.register_forward_hook(repeat))
    return hooks


def _verify(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        error, size = (actual - expected).norm().item(), expected.norm().item()
        if not error <= size / 16:
            raise RuntimeError(f"a result of norm {size:.3g} is off by {error:.3g}")


SUITE = Suite("model", _THEIRS, "expert TFLOP/s", 1, run, (WORKLOADS["qwen3-30b-a3b"],))
GENERATE = SUITE._replace(name="generate", cases=len(BATCHES), run=_generate)
LORA = SUITE._replace(
    name="lora",
    baseline="frozen experts",
    run=_lora,
    workloads=(replace(SUITE.workloads[0], tokens=CONTEXT),),
)
