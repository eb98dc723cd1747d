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
    """Runs each token through its chosen experts' MLPs, and sums the results by weight in fp32.

    Args:
        x: the tokens, [..., H].
        expert_ids: [..., top_k], int32 or int64. An id of -1 or E drops that choice, which then
            adds nothing and gets no gradient. A token may name one expert twice.
        expert_weights: [..., top_k], in fp32, fp64 or `x`'s type.
        up: [E, 2I, H], or [E, I, H] if the activation has no gate. It may be a `QuantizedWeight`.
        down: [E, H, I], likewise.
        x_scales: if `x` is e4m3: one scale for each row, or ceil(H / 128) of them for each 128
            values, as floats or e8m0. There is then no autograd.
        up_bias: [E, 2I], or [E, I] if the activation has no gate.
        down_bias: [E, H].
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable.
        grad_buffers: a pair, for `up` and `down`, that says where the backward pass adds their
            gradients. Each is a tensor of the weight's shape, None for autograd as usual, or a
            function that gets `add(buffer, accumulate=True)` to call then or later.
        recompute: keeps no pre-activation for the backward pass, which then reruns the up product.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.

    Returns:
        [..., H], of `x`'s type, or of autocast's where that is on.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape, a device or a value is wrong. The message names the argument.

    Examples:
        >>> up, down = torch.randn(4, 64, 16), torch.randn(4, 16, 32)
        >>> weights, ids = torch.randn(10, 4).softmax(-1).topk(2)
        >>> grouped_gemm.moe(torch.randn(10, 16), ids, weights, up, down).shape
        torch.Size([10, 16])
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
