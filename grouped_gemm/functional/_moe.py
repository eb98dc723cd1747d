"""moe: mlp with the routing around it."""

from collections.abc import Sequence

from torch import Tensor

from grouped_gemm.autograd import GradBuffer
from grouped_gemm.functional._activation import ActivationLike
from grouped_gemm.functional._layer import buffers_of, check_parameters, check_weights, run
from grouped_gemm.plan import LayerOptions
from grouped_gemm.runtime import checks as check
from grouped_gemm.steps import Layer


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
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
        up, down, up_bias, down_bias, activation, grad_buffers, recompute, precision: as for mlp.
    """
    layer = Layer(x, up, down, up_bias, down_bias, expert_weights, ids=expert_ids)
    buffers = buffers_of(grad_buffers, None, None)
    return run(_check, layer, activation, backend, precision, recompute, buffers)


def adapted_moe(
    layer: Layer, activation: ActivationLike, precision: str | None, backend: str | None = None
) -> Tensor:
    """moe with low-rank adapters, which must have the type that it computes in."""
    return run(_check, layer, activation, backend, precision)


def _check(layer: Layer, activation: object, options: LayerOptions) -> None:
    check_parameters(layer, activation, options, grouped=True)
    ids, leading = layer.ids, [("tokens", n) for n in layer.x.shape[:-1]]
    check.tensor("expert_ids", ids, check.INTEGERS)
    check.device("expert_ids", ids, layer.x.device)
    check.shape("expert_ids", ids, [*leading, ("top_k", None)])
    check_weights("expert_weights", layer, [*leading, ("top_k", ids.shape[-1])])
    if (count := ids.numel()) > check.MAX_DIMENSION:
        raise ValueError(f"expert_ids has {count} slots; expected at most {check.MAX_DIMENSION}")
    for name, weight, a, b in (
        ("up", layer.up, layer.up_a, layer.up_b),
        ("down", layer.down, layer.down_a, layer.down_b),
    ):
        if a is not None or b is not None:
            check.operands(layer.x, {"x": layer.x, f"{name}_a": a, f"{name}_b": b})
            experts, n, k = weight.shape
            check.shape(f"{name}_a", a, [("E", experts), ("r", None), ("K", k)])
            check.shape(f"{name}_b", b, [("E", experts), ("N", n), ("r", a.shape[1])])
