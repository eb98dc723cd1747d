"""What mlp and moe share: their checks, and their call of the layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import autograd, plan
from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.plan import Layer, Options
from grouped_gemm.quant import as_arguments
from grouped_gemm.runtime import checks as check


def run(
    checks: Callable[[Layer, Any, Options], None],
    layer: Layer,
    activation: ActivationLike,
    backend: str | None,
    precision: str | None,
) -> Tensor:
    """`layer` holds the arguments as they were given."""
    function, x, weights = resolve(activation), layer.x, layer.weights
    if isinstance(x, Tensor) and check.autocast_dtype(x) is not None:
        if isinstance(weights, Tensor) and weights.dtype == x.dtype != torch.float64:
            weights = weights.float()
        fields = (*layer,)  # torch 2.6 traces neither a NamedTuple's slice nor its `_make`
        layer = Layer(*(*check.autocast(*fields[:5]), weights, *fields[6:]))
        if precision is not None:
            autograd.note_autocast(layer.up, fields[1])
            autograd.note_autocast(layer.down, fields[2])
    x, given_up, given_down, *rest = layer
    (up, *up_parts), packing = as_arguments(given_up)
    (down, *down_parts), down_packing = as_arguments(given_down)
    tensors = x, up, down, *rest, *up_parts, *down_parts
    named = function if isinstance(function, Activation) else None
    options = Options(named, backend, packing, down_packing, precision=precision)
    if named is not None:
        return autograd.layer(tensors, options, partial(checks, layer, function, options))[0]

    checks(layer, function, options)
    layer = Layer.of(tensors, options)
    checked = partial(_activate, function, layer.down.shape[-1])
    return plan.forward(autograd.Composed(options), layer, checked)[0]


def _activate(function: Callable[[Tensor], Tensor], width: int, pre: Tensor) -> Tensor:
    hidden = function(pre)
    if hidden.shape[-1] != width:
        raise ValueError(
            f"activation returned width {hidden.shape[-1]}; expected down's I = {width}"
        )
    return hidden


def check_parameters(layer: Layer, activation: Any, options: Options, grouped: bool) -> None:
    x, up, down, up_bias, down_bias, *_ = layer
    check.operands(x, {"x": x, "up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias})
    plan.forced_backend(options.backend)
    check.precision(options.precision, {"up": up, "down": down})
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


def check_weights(name: str, layer: Layer, shape: list[tuple[str, int]]) -> None:
    check.tensor(name, layer.weights, (torch.float32, layer.x.dtype))
    check.device(name, layer.weights, layer.x.device)
    check.shape(name, layer.weights, shape)
