"""moe: mlp with the routing around it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grouped_gemm.autograd import GradBuffer
from grouped_gemm.functional._activation import ActivationLike
from grouped_gemm.functional._layer import buffers_of, check_parameters, run
from grouped_gemm.plan import LayerOptions
from grouped_gemm.runtime import checks as check
from grouped_gemm.steps import Layer

# By the name of their weight: LoRA's a [E, r, K], its b [E, N, r], and its scale.
Adapters = dict[str, tuple[Tensor, Tensor, float]]


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    x_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    grad_buffers: Sequence[GradBuffer] | None = None,
    recompute: bool = False,
    precision: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Runs each token through its chosen experts' MLPs, and sums the results by weight.

    Args:
        x: [..., H].
        expert_ids: [..., top_k], int32 or int64. An id of -1 or E drops that slot.
        expert_weights: [..., top_k], fp32, fp64 or of x's type.
        x_scales, up, down, up_bias, down_bias, activation, grad_buffers, recompute, precision:
            as for mlp.
    """
    layer = Layer(
        x, up, down, up_bias, down_bias, expert_weights, ids=expert_ids, x_scales=x_scales
    )
    buffers = buffers_of(grad_buffers, None, None)
    return run(_check, layer, activation, backend, precision, recompute, buffers)


def adapted_moe(
    layer: Layer,
    activation: ActivationLike,
    precision: str | None,
    backend: str | None = None,
    recompute: bool = False,
    grad_buffers: Sequence[GradBuffer] | None = None,
    rows: int | None = None,
    wide: torch.dtype | None = None,
    adapter_scales: tuple[float, ...] | None = None,
) -> Tensor:
    """moe with low-rank adapters.

    Args:
        rows: the number of slots that are not dropped, if it is known. Only they then take memory.
        wide: the type that FP8 rows stand for.
        adapter_scales: up's and down's. Without them the factors have the type that it computes in.
    """
    buffers = buffers_of(grad_buffers, None, None)
    return run(
        _check,
        layer,
        activation,
        backend,
        precision,
        recompute,
        buffers,
        True,
        rows,
        wide,
        adapter_scales,
    )


def factors_of(
    adapters: Adapters, names: Sequence[str]
) -> tuple[list[Tensor | None], tuple[float, ...] | None]:
    """Layer's four fields and adapted_moe's scales, for up and down under those names."""
    up, down = [adapters.get(name, (None, None, 1.0)) for name in names]
    return [*up[:2], *down[:2]], (up[2], down[2]) if adapters else None


def _check(layer: Layer, activation: object, options: LayerOptions) -> None:
    x = check_parameters(layer, activation, options, grouped=True)
    check.routing(x, layer.ids, layer.weights, (torch.float32, x.dtype))
