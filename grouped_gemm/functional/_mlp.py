"""mlp: two grouped products with an activation between."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import _checks as check
from grouped_gemm import dispatch
from grouped_gemm._library import needs_gradient
from grouped_gemm.dispatch import dense, fused
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional import _dense_shortcut as shortcut
from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.functional._dense_mlp import forward as dense_mlp
from grouped_gemm.functional._fused import fused_mlp, fuses
from grouped_gemm.functional._gmm import gmm
from grouped_gemm.functional._linear import linear
from grouped_gemm.functional._quantized import Weight


def mlp(
    x: Tensor,
    up: Weight,
    down: Weight,
    batch_sizes: Tensor | None = None,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    row_weights: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """row_weights * (down(activation(up(x) + up_bias)) + down_bias), each row by its expert.

    Args:
        x: [M, H], sorted by expert.
        up: [E, 2I, H], or [E, I, H] if the activation has no gate.
        down: [E, H, I].
        batch_sizes: as for gmm. None makes the MLP dense: x is [..., H], the weights and
            biases have no E, and down may have any number of rows.
        row_weights: of x's shape less H; fp32 or of x's type.
    """
    function = resolve(activation)
    plain = batch_sizes is None and row_weights is None and backend is None
    if plain and isinstance(function, Activation):
        y = shortcut.mlp((x, up, down, up_bias, down_bias), function)
        if y is not None:
            return y
    dtype = check_mlp(x, up, down, up_bias, down_bias, function, backend, batch_sizes is not None)
    if batch_sizes is not None:
        check.shape("x", x, [("M", None), ("H", None)])
        check.batch_sizes(batch_sizes, up.shape[0], x.device)
    if row_weights is not None:
        check_weights("row_weights", row_weights, x, dtype, [("rows", n) for n in x.shape[:-1]])
    if batch_sizes is None:
        y = _dense(x, up, down, up_bias, down_bias, function, dtype, backend)
        return y if row_weights is None else (y * row_weights.unsqueeze(-1)).to(y.dtype)
    if fuses(x, up, down, x.shape[0], function, dtype, backend):
        inputs = [x, up, down, up_bias, down_bias]
        return fused_mlp(inputs, row_weights, batch_sizes, None, None, function, dtype)

    project = partial(gmm, batch_sizes=batch_sizes, trans_b=True, backend=backend)
    y = _composed(project, x, up, down, up_bias, down_bias, function)
    if row_weights is None:
        return y
    return (y * dispatch.sizes.zero_unused(row_weights.unsqueeze(-1), batch_sizes)).to(y.dtype)


def _dense(
    x: Tensor,
    up: Weight,
    down: Weight,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    rows, parameters = math.prod(x.shape[:-1]), (up, down, up_bias, down_bias)
    if (
        isinstance(activation, Activation)
        and backend is None
        and needs_gradient(x, *parameters)
        and fuses(x, up, down, rows, activation, dtype, None)
        and x.shape[-1] % fused.VECTOR == 0
        and dense.prefers_hopper(rows, up.shape[0], up.shape[1], activation.gated)
    ):
        flat = x if x.dim() == 2 else x.reshape(rows, -1)
        y = dense_mlp(*check.cast(dtype, flat, *parameters), *activations.fields(activation))[0]
        return y if x.dim() == 2 else y.view(*x.shape[:-1], -1)
    return _composed(partial(linear, backend=backend), x, *parameters, activation)


def _composed(
    project: Callable[..., Tensor],
    x: Tensor,
    up: Weight,
    down: Weight,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    if isinstance(activation, Activation):
        hidden = project(x, up, bias=up_bias, activation=activation)
    else:  # what it makes of the unused rows, down ignores
        hidden = activation(project(x, up, bias=up_bias))
    if hidden.shape[-1] != down.shape[-1]:
        raise ValueError(
            f"activation returned width {hidden.shape[-1]}; expected down's I = {down.shape[-1]}"
        )
    return project(hidden, down, bias=down_bias)


def check_mlp(
    x: Tensor,
    up: Weight,
    down: Weight,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor],
    backend: str | None,
    grouped: bool,
) -> torch.dtype:
    """Checks what mlp and moe share. Returns the type in which they compute."""
    named = {"x": x, "up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    dtype = check.operands(x, named)
    if backend is not None:
        dispatch.forced(backend)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., H]")
    hidden = ("H", x.shape[-1])
    check.shape(
        "down",
        down,
        [("E", None), hidden, ("I", None)] if grouped else [("out", None), ("I", None)],
    )
    experts = [("E", down.shape[0])] if grouped else []
    if not isinstance(activation, Activation):
        width: tuple[str, int | None] = ("width", None)
    else:
        width = ("2I", 2 * down.shape[-1]) if activation.gated else ("I", down.shape[-1])
    check.shape("up", up, [*experts, width, hidden])
    if up_bias is not None:
        check.shape("up_bias", up_bias, [*experts, (width[0], up.shape[-2])])
    if down_bias is not None:
        check.shape("down_bias", down_bias, [*experts, ("H" if grouped else "out", down.shape[-2])])
    return dtype


def check_weights(
    name: str, weights: Tensor, x: Tensor, dtype: torch.dtype, shape: list[tuple[str, int]]
) -> None:
    check.tensor(name, weights, (torch.float32, x.dtype, dtype))
    check.device(name, weights, x.device)
    check.shape(name, weights, shape)
