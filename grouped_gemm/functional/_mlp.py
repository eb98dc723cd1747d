"""mlp: two grouped products with an activation between."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grouped_gemm.autograd import GradBuffer
from grouped_gemm.functional._activation import ActivationLike
from grouped_gemm.functional._layer import buffers_of, check_parameters, run
from grouped_gemm.plan import LayerOptions
from grouped_gemm.runtime import checks as check
from grouped_gemm.steps import Layer


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    batch_sizes: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    zero_unused: bool = True,
    x_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    row_weights: Tensor | None = None,
    grad_buffers: Sequence[GradBuffer] | None = None,
    recompute: bool = False,
    out: Tensor | None = None,
    input_grad_out: Tensor | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """row_weights * (down(activation(up(x) + up_bias)) + down_bias), each row by its expert.

    Args:
        x: [M, H], sorted by expert, or [E, capacity, H].
        up: [E, 2I, H], or [E, I, H] if the activation has no gate.
        down: [E, H, I].
        batch_sizes: as for gmm. None makes the MLP dense: x is [..., H], the weights and
            biases have no E, and down may have any number of rows.
        starts, zero_unused: as for gmm.
        x_scales: as gmm's a_scales, if x is e4m3.
        row_weights: of x's shape less H; fp32, fp64 or of x's type.
        grad_buffers: for up and down, where the backward pass adds their gradients: a tensor, None,
            or a function that gets add(buffer, accumulate=True) to call then or later.
        recompute: keeps only x for the backward pass, which reruns the up product.
        out, input_grad_out: the memory for the result, and for x's gradient. Autograd works.
        precision: as for gmm.
    """
    check.capacity_rows("x", x, batch_sizes)
    layer = Layer(
        x,
        up,
        down,
        up_bias,
        down_bias,
        row_weights,
        sizes=batch_sizes,
        starts=starts,
        x_scales=x_scales,
    )
    buffers = buffers_of(grad_buffers, out, input_grad_out)
    return run(_check, layer, activation, backend, precision, recompute, buffers, zero_unused)


def _check(layer: Layer, activation: object, options: LayerOptions) -> None:
    x = check_parameters(layer, activation, options, grouped=layer.sizes is not None)
    if layer.sizes is not None:
        check.shape("x", x, [*check.row_dimensions(x), ("H", None)])
        check.batch_sizes(layer.sizes, layer.up.shape[0], x.device)
    check.starts(layer.starts, layer.sizes, "x", x)
    if layer.weights is not None:
        check.tensor("row_weights", layer.weights, (torch.float32, x.dtype))
        check.device("row_weights", layer.weights, x.device)
        check.shape("row_weights", layer.weights, [("rows", n) for n in x.shape[:-1]])
