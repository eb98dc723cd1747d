"""An MoE layer's inputs, and the ways to compute it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import moe, quantize
from grouped_gemm.bench.suite import Settings
from grouped_gemm.bench.workloads import Workload

# For each format.
GROUP_SIZES = {"int4": 128, "int8": None, "mxfp4": None, "nvfp4": None, "fp8": None}


class Inputs(NamedTuple):
    """In the order of moe's arguments."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    up: Tensor
    down: Tensor


Contender = Callable[..., Tensor]  # of Inputs' fields


def make_inputs(workload: Workload, settings: Settings) -> Inputs:
    experts, hidden, intermediate = workload.experts, workload.hidden, workload.intermediate
    ids, weights = (t.to(settings.device) for t in workload.routing())
    up = settings.randn(experts, 2 * intermediate, hidden, scale=hidden**-0.5)
    down = settings.randn(experts, hidden, intermediate, scale=intermediate**-0.5)
    return Inputs(settings.randn(workload.tokens, hidden), ids, weights, up, down)


def quantized(inputs: Inputs, format: str) -> tuple[Inputs, Inputs]:
    """With the weights in that format, and with what those stand for."""
    weights: Any = [quantize(w, format, GROUP_SIZES[format]) for w in (inputs.up, inputs.down)]
    plain = [weight.dequantize() for weight in weights]
    return Inputs._make([*inputs[:3], *weights]), Inputs._make([*inputs[:3], *plain])


def widened(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t.detach().float() if t.is_floating_point() else t for t in tensors]


def swiglu(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, -1)
    return F.silu(gate) * up


def reference(*inputs: Tensor) -> Tensor:
    """With none of our kernels."""
    return moe(*inputs, backend="torch")


def composed(*inputs: Tensor) -> Tensor:
    """A callable activation keeps moe from fusing."""
    return moe(*inputs, activation=swiglu)


def transformers_experts(up: Tensor) -> Contender:
    """Qwen3-MoE's experts with experts_implementation="grouped_mm"."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    experts, width, hidden = up.shape
    config = qwen.Qwen3MoeConfig(
        hidden_size=hidden, moe_intermediate_size=width // 2, num_experts=experts
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)

    def layer(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        # Its router hands over weights of x's type.
        parameters = {"gate_up_proj": up, "down_proj": down}
        return torch.func.functional_call(module, parameters, (x, ids, weights.to(x.dtype)))

    return layer
