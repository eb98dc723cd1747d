"""The model suite: a whole transformers model, forward and backward, against its `grouped_mm`."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.bench.suite import AUTO, BASELINE, OURS, Result, Settings, Suite, peak_mib
from grouped_gemm.bench.timing import race
from grouped_gemm.bench.workloads import WORKLOADS, UsageError, Workload

LAYERS, VOCABULARY, CONTEXT = 4, 4096, 2048
_THEIRS = "grouped_mm"


def _make_model(workload: Workload, settings: Settings) -> Any:
    """Qwen3-MoE with the workload's experts, and the attention of Qwen3-30B-A3B at its width."""
    try:
        importlib.import_module("grouped_gemm.integrations.transformers")
    except ImportError as error:
        raise UsageError(f"the model suite needs transformers 5.17 or newer: {error}") from error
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
    if settings.backends != (AUTO,):
        raise UsageError("the model suite takes no --backend; set GROUPED_GEMM_BACKEND")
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
            raise RuntimeError(f"a gradient of norm {size:.3g} is off by {error:.3g}")


SUITE = Suite("model", _THEIRS, "expert TFLOP/s", 1, run, (WORKLOADS["qwen3-30b-a3b"],))
