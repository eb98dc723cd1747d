"""What mlp and moe share: their checks, and their call of the layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grouped_gemm import autograd, plan
from grouped_gemm.autograd import Buffers, GradBuffer
from grouped_gemm.backends import adapters
from grouped_gemm.backends.fp8 import scale_rows
from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.functional._scaled import check_scales, rows_dtype, stand_in
from grouped_gemm.plan import LayerOptions
from grouped_gemm.quant import as_arguments
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private
from grouped_gemm.runtime.layout import overlaps
from grouped_gemm.steps import Layer, Quantized


def run(
    checks: Callable[[Layer, object, LayerOptions], None],
    layer: Layer,
    activation: ActivationLike,
    backend: str | None,
    precision: str | None,
    recompute: bool = False,
    buffers: Buffers | None = None,
    zero_unused: bool = True,
    rows: int | None = None,
    wide: torch.dtype | None = None,
    adapter_scales: tuple[float, ...] | None = None,
) -> Tensor:
    """`layer` holds the arguments as they were given. The last three are as for adapted_moe."""
    function, x, weights = resolve(activation), layer.x, layer.weights
    if isinstance(weights, Tensor) and weights.dtype is torch.float64:
        weights = weights if getattr(x, "dtype", None) is torch.float64 else weights.float()
        layer = Layer(*(*layer,)[:5], weights, *(*layer,)[6:])
    if isinstance(x, Tensor) and check.autocast_dtype(x) is not None:
        if isinstance(weights, Tensor) and weights.dtype == x.dtype != torch.float64:
            weights = weights.float()
        fields = (*layer,)  # torch 2.6 traces neither a NamedTuple's slice nor its `_make`
        layer = Layer(*(*check.autocast(*fields[:5]), weights, *fields[6:]))
        if precision is not None:
            autograd.note_autocast(layer.up, fields[1])
            autograd.note_autocast(layer.down, fields[2])
    # An exported program may be run with gradients later.
    is_served = type(function) is Activation and not (
        torch.is_grad_enabled() or torch.compiler.is_compiling()
    )
    if adapter_scales is not None and not is_served:
        layer, adapter_scales = with_ready_factors(layer, adapter_scales), None
    x, given_up, given_down, *rest, ids, sizes, starts, x_scales = layer
    (up, *up_parts), packing = as_arguments(given_up)
    (down, *down_parts), down_packing = as_arguments(given_down)
    tensors = x, up, down, *rest, *up_parts, *down_parts, starts, ids, sizes, x_scales
    named = function if type(function) is Activation else None
    if x_scales is not None and wide is None:
        wide = rows_dtype(given_up, given_down, *rest[:2], buffers and buffers.out)
    options = LayerOptions(
        named,
        backend,
        packing,
        down_packing,
        precision,
        bool(recompute),
        bool(zero_unused),
        wide,
        adapter_scales,
    )
    if named is not None and buffers is None:
        return autograd.layer(tensors, options, partial(checks, layer, function, options), rows)[0]

    checks(layer, function, options)
    if buffers is not None:
        return _with_buffers(layer, tensors, function, options, buffers, rows)
    return _composed(function, options, rows, plan.layer_of(tensors, options))


def with_ready_factors(layer: Layer, scales: tuple[float, ...]) -> Layer:
    """By torch's ops, under autograd. `x` has the type that the layer computes in."""
    fields = [*layer]
    for place, scale in zip((6, 8), scales, strict=True):
        if fields[place] is not None:
            fields[place : place + 2] = adapters.ready(
                fields[place], fields[place + 1], scale, layer.x.dtype
            )
    return Layer(*fields)


def _composed(
    function: Callable[[Tensor], Tensor], options: LayerOptions, rows: int | None, layer: Layer
) -> Tensor:
    if options.rows_dtype is not None:
        layer = Layer(*(scale_rows(layer.x, layer.x_scales, options.rows_dtype), *(*layer,)[1:]))

    def forward(*_: object) -> Tensor:
        checked = partial(_activate, function, layer.down.shape[-1])
        return plan.forward(autograd.Composed(options, None, rows), layer, checked)[0]

    if not options.recompute:
        return forward()
    # Only for its arguments does checkpoint keep the device's random state, and watch for changes.
    parts = [each.parts if isinstance(each, Quantized) else (each,) for each in (*layer,)]
    tensors = [x for each in parts for x in each if x is not None]
    return checkpoint(forward, *tensors, use_reentrant=False)


@private.untraced
def _with_buffers(
    layer: Layer,
    tensors: Sequence[Any],
    function: Any,
    options: LayerOptions,
    buffers: Buffers,
    rows: int | None,
) -> Tensor:
    _check_buffers(layer, options, buffers)
    if options.activation is not None:
        return autograd.layer_with_buffers(tensors, options, buffers, rows)
    run = partial(_composed, function, options, rows)
    return autograd.around_composed(
        run, plan.layer_of(tensors, options), buffers, options.zero_unused
    )


def buffers_of(
    grad_buffers: Sequence[GradBuffer] | None, out: Tensor | None, input_grad_out: Tensor | None
) -> Buffers | None:
    if grad_buffers is None and out is None and input_grad_out is None:
        return None
    return Buffers((None, None) if grad_buffers is None else grad_buffers, out, input_grad_out)


def _check_buffers(layer: Layer, options: LayerOptions, buffers: Buffers) -> None:
    x, pair = stand_in(layer.x, options.rows_dtype), buffers.weights
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"grad_buffers is a {type(pair).__name__}; expected a pair, for up and down"
        )
    for name, weight, given in zip(("up", "down"), layer[1:3], pair, strict=True):
        if given is not None and check.is_packed(weight):
            raise ValueError(
                f"{name} is quantised, and has no gradient; expected None as its buffer"
            )
        if given is not None and not callable(given):
            check.grad_buffer(name, given, weight.shape, x)
    for name, given, width in (
        ("out", buffers.out, layer.down.shape[-2]),
        ("input_grad_out", buffers.input_grad, x.shape[-1]),
    ):
        if given is not None:
            check.buffer(name, given, (*x.shape[:-1], width), [x.dtype], x.device)
            if given.dim() != 2 and not given.is_contiguous():
                raise ValueError(f"{name} is strided; expected a matrix, or a contiguous tensor")
    # The down product writes it, when x is needed only for the backward pass.
    needed = layer if torch.is_grad_enabled() else layer[1:]
    inputs = [x for x in needed if x is not None and not check.is_packed(x) and x.numel()]
    if buffers.out is not None and not x.is_meta and overlaps(buffers.out, inputs):
        raise ValueError("out overlaps an input; expected memory of its own")


def _activate(function: Callable[[Tensor], Tensor], width: int, pre: Tensor) -> Tensor:
    hidden = function(pre)
    if hidden.shape[-1] != width:
        raise ValueError(
            f"activation returned width {hidden.shape[-1]}; expected down's I = {width}"
        )
    return hidden


def check_parameters(
    layer: Layer, activation: object, options: LayerOptions, grouped: bool
) -> Tensor:
    """Gives x, or what stands in for it if it is FP8."""
    x, up, down, up_bias, down_bias, weights, *_ = layer
    parameters = {"up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    trained = {**parameters, "row_weights" if layer.ids is None else "expert_weights": weights}
    check_scales("x", x, layer.x_scales, trained)
    x = stand_in(x, options.rows_dtype)
    check.operands(x, {"x": x, **parameters})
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
    if type(activation) is not Activation:
        width: tuple[str, int | None] = ("width", None)
    else:
        width = ("2I", 2 * down.shape[-1]) if activation.gated else ("I", down.shape[-1])
    check.shape("up", up, [*experts, width, hidden])
    if up_bias is not None:
        check.shape("up_bias", up_bias, [*experts, (width[0], up.shape[-2])])
    if down_bias is not None:
        check.shape("down_bias", down_bias, [*experts, ("H" if grouped else "out", down.shape[-2])])
    for name, weight, a, b in (
        ("up", up, layer.up_a, layer.up_b),
        ("down", down, layer.down_a, layer.down_b),
    ):
        if a is not None or b is not None:
            for label, factor in ((f"{name}_a", a), (f"{name}_b", b)):
                check.tensor(label, factor, check.FLOATS if options.adapter_scales else [x.dtype])
                check.device(label, factor, x.device)
            check.shape(f"{name}_a", a, [*experts, ("r", None), ("K", weight.shape[-1])])
            check.shape(f"{name}_b", b, [*experts, ("N", weight.shape[-2]), ("r", a.shape[1])])
    return x
