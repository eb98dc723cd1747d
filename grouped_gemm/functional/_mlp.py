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
    """Runs rows that are sorted by expert through their experts' MLPs.

    That is `row_weights * (down(activation(up(x) + up_bias)) + down_bias)`.

    Args:
        x: [M, H], or [E, capacity, H].
        up: [E, 2I, H], or [E, I, H] if the activation has no gate. It may be a `QuantizedWeight`.
        down: [E, H, I], likewise.
        batch_sizes: [E] rows for each expert, as for `gmm`. None makes the MLP dense: `x` is [...,
            H], the weights and biases have no E, and `down` may have any number of rows.
        starts: [E] integers on the device of `batch_sizes`: each group's first row. Rows in the
            gaps are unused, and may hold anything.
        zero_unused: False leaves the unused rows of the result and of gradients unwritten.
        x_scales: if `x` is e4m3: one scale for each row, or ceil(H / 128) of them for each 128
            values, as floats or e8m0. There is then no autograd.
        up_bias: [E, 2I], or [E, I] if the activation has no gate.
        down_bias: [E, H].
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable.
        row_weights: one for each row, in fp32, fp64 or `x`'s type. fp64 is rounded to fp32, unless
            `x` is fp64.
        grad_buffers: a pair, for `up` and `down`, that says where the backward pass adds their
            gradients. Each is a tensor of the weight's shape, None for autograd as usual, or a
            function that gets `add(buffer, accumulate=True)` to call then or later.
        recompute: keeps no pre-activation for the backward pass, which then reruns the up product.
        out: the memory for the result. Autograd works, through the tensor that is returned.
        input_grad_out: the memory for `x`'s gradient.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.

    Returns:
        A row for each of `x`'s.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape, a device or a value is wrong. The message names the argument.

    Examples:
        >>> up, down = torch.randn(3, 64, 16), torch.randn(3, 16, 32)
        >>> grouped_gemm.mlp(torch.randn(10, 16), up, down, torch.tensor([7, 0, 3])).shape
        torch.Size([10, 16])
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
