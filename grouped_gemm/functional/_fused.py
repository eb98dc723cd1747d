"""The fused MLP on `hopper`, with or without routing around it, as one custom op and its backward.

It keeps x, the pre-activation and the routing, and never the gathered rows, the activation or the
experts' outputs. Being opaque to torch.compile keeps it so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm import dispatch
from grouped_gemm._checks import cast
from grouped_gemm._library import define
from grouped_gemm.dispatch import Problem, fused, hopper, routing
from grouped_gemm.dispatch.alignment import flat
from grouped_gemm.dispatch.hopper import Gather
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._activation import Activation
from grouped_gemm.functional._product import column_sums, memory_order


class Layer(NamedTuple):
    """The ops' shared arguments. The first DIFFERENTIABLE may need gradients."""

    x: Tensor  # sorted rows [M, H]; or, with slots and rows, tokens [T, H]
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    weights: Tensor | None  # fp32: [M], or [T, k]
    sizes: Tensor
    slots: Tensor | None
    rows: Tensor | None
    name: str
    order: str
    alpha: float
    limit: float | None
    up_offset: float

    @property
    def row_count(self) -> int:
        return (self.x if self.slots is None else self.slots).shape[0]

    @property
    def activation(self) -> Activation:
        return activations.rebuild(self.name, self.order, self.alpha, self.limit, self.up_offset)


DIFFERENTIABLE, TENSORS = 6, 9
_LAYER = (
    "Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, Tensor? weights, "
    f"Tensor sizes, Tensor? slots, Tensor? rows, {activations.SCHEMA}"
)


def fuses(
    x: Tensor,
    up: object,
    down: object,
    rows: int,
    activation: object,
    dtype: torch.dtype,
    backend: str | None,
) -> bool:
    return (
        isinstance(activation, Activation)
        and isinstance(up, Tensor)
        and isinstance(down, Tensor)
        and fused.available(x.device, dtype, backend)
        and rows > 0
        and down.numel() > 0
        and x.shape[-1] > 0
        and down.shape[-2] % fused.VECTOR == 0
        and down.shape[-1] % fused.VECTOR == 0
    )


def fused_mlp(
    inputs: list[Any],
    weights: Tensor | None,
    sizes: Tensor,
    slots: Tensor | None,
    rows: Tensor | None,
    activation: Any,
    dtype: torch.dtype,
) -> Tensor:
    """`inputs` are x, up, down and the two biases."""
    tensors = cast(dtype, *inputs)
    tensors.append(None if weights is None else weights.float())
    options = activations.fields(activation)
    return forward(False, *tensors, sizes, slots, rows, *options)[0]


class _Steps:
    """What both passes do with a layer's rows."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.sizes = layer.sizes
        if layer.rows is None:
            self.sizes = dispatch.sizes.prepare(layer.sizes, layer.x)
        self.activation = activations.encode(layer.activation)
        experts, up_width, _ = layer.up.shape
        self.gathering = fused.gathering(
            layer.row_count // experts, up_width, layer.down.shape[2], layer.up.stride(2) == 1
        )

    def sorted(self, tokens: Tensor, in_load: bool) -> tuple[Tensor, Gather | None]:
        """An operand with sorted rows, and the gather that its product has yet to do."""
        slots, rows = self.layer.slots, self.layer.rows
        if slots is None or rows is None:
            return tokens, None
        if in_load:
            return tokens, Gather(slots, rows.shape[1])
        return routing.gather(tokens, rows, None, len(slots), True, "hopper"), None

    def times(self, a: Tensor, b: Tensor, bias: Tensor | None = None, **dtype: Any) -> Tensor:
        out = a.new_empty(len(a), b.shape[2], **dtype)
        problem = Problem(a, b, self.sizes, bias, out, False, False)
        problem.deliver(hopper.run(problem))
        return out

    def outer(self, a: Tensor, b: Tensor, out: Tensor, gather: Gather | None = None) -> None:
        problem = Problem(a, b, self.sizes, None, out, True, False)
        problem.deliver(hopper.run(problem, gather))


def _allocate_forward(keep: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*arguments)
    return layer.x.new_empty(layer.x.shape), _allocate_pre(keep, layer)


def _allocate_pre(keep: bool, layer: Layer) -> Tensor:
    return layer.x.new_empty(layer.row_count if keep else 0, layer.up.shape[1])


def _forward(keep: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*arguments)
    steps = _Steps(layer)
    weights = None if layer.weights is None else layer.weights.contiguous()
    # Row weights commute with the down product, though not with its bias.
    early = layer.rows is None and layer.down_bias is None

    pre, hidden = (
        _allocate_pre(keep, layer),
        layer.x.new_empty(layer.row_count, layer.down.shape[2]),
    )
    fused.activate(
        *steps.sorted(layer.x, steps.gathering.up),
        layer.up.mT,
        layer.up_bias,
        steps.sizes,
        steps.activation,
        weights if early else None,
        pre if keep else None,
        hidden,
    )
    y = steps.times(hidden, layer.down.mT, layer.down_bias)
    del hidden
    if layer.rows is not None:
        y = routing.combine(y, layer.rows, weights, "hopper")
    elif weights is not None and not early:
        y *= dispatch.sizes.zero_unused(weights.unsqueeze(1), steps.sizes)
    return y, pre


def _backward(grad: Tensor, pre: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    layer, pre = Layer(*arguments), flat(pre)
    if layer.slots is not None and layer.rows is not None:
        sizes, slots, rows = map(flat, (layer.sizes, layer.slots, layer.rows))
        layer = layer._replace(sizes=sizes, slots=slots, rows=rows)
    steps = _Steps(layer)
    wanted = [name for name, needed in zip(Layer._fields, needs, strict=False) if needed]
    grads: dict[str, Tensor] = {}
    weights = None if layer.weights is None else layer.weights.flatten().contiguous()
    if weights is not None and layer.slots is not None:
        weights = weights.index_select(0, layer.slots)

    grad_pre = _down_backward(grad, pre, weights, steps, wanted, grads)
    if grad_pre is not None:
        _up_backward(grad_pre, steps, wanted, grads)
    return [grads[name] for name in wanted]


def _down_backward(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor | None,
    steps: _Steps,
    wanted: list[str],
    grads: dict[str, Tensor],
) -> Tensor | None:
    """Adds the gradients of down, its bias and the weights. Returns that of `pre`, if needed."""
    layer = steps.layer
    grad, gather = steps.sorted(grad, steps.gathering.down_gradients and layer.down_bias is None)
    grad_pre = torch.empty_like(pre) if {"x", "up", "up_bias"} & set(wanted) else None
    scaled = pre.new_empty(len(pre), layer.down.shape[2]) if "down" in wanted else None
    if grad_pre is not None or "weights" in wanted:
        sums = fused.differentiate(
            grad, gather, layer.down, steps.sizes, steps.activation, weights, pre, grad_pre, scaled
        )
    elif scaled is not None:
        torch.mul(layer.activation(pre), 1 if weights is None else weights[:, None], out=scaled)

    if scaled is not None:
        grads["down"] = _like(layer.down)
        steps.outer(grad, scaled, grads["down"], gather)
    if "down_bias" in wanted:
        grads["down_bias"] = column_sums(grad, weights, steps.sizes, "hopper")
    if "weights" in wanted:
        by_row = sums.sum(0)
        if layer.down_bias is not None:
            by_row += steps.times(grad, layer.down_bias.unsqueeze(2), dtype=torch.float32)[:, 0]
        rows = layer.rows
        grads["weights"] = by_row if rows is None else _by_slot(by_row, rows)
    return grad_pre


def _up_backward(
    grad_pre: Tensor, steps: _Steps, wanted: list[str], grads: dict[str, Tensor]
) -> None:
    layer = steps.layer
    if "x" in wanted:  # first, so that its sorted rows are freed before up's gradient is made
        grads["x"] = steps.times(grad_pre, layer.up)
        if layer.rows is not None:
            grads["x"] = routing.combine(grads["x"], layer.rows, None, "hopper")
    if "up" in wanted:
        grads["up"] = _like(layer.up)
        x, gather = steps.sorted(layer.x, steps.gathering.up_gradient)
        steps.outer(x, grad_pre, grads["up"].mT, gather)
    if "up_bias" in wanted:
        grads["up_bias"] = column_sums(grad_pre, None, steps.sizes, "hopper")


def _by_slot(by_row: Tensor, rows: Tensor) -> Tensor:
    """Each slot as a token of its own, with one column."""
    return routing.combine(by_row.unsqueeze(1), rows.view(-1, 1), None, "hopper").view(rows.shape)


def _like(weight: Tensor) -> Tensor:
    order = memory_order(weight)
    return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device)


def _allocate_backward(grad: Tensor, pre: Tensor, needs: list[bool], *layer: Any) -> list[Tensor]:
    needed = [value for value, need in zip(layer, needs, strict=False) if need]
    return [_like(x) if x.dim() == 3 else x.new_empty(x.shape) for x in needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[1 + TENSORS :]
    ctx.save_for_backward(output[1], *inputs[1 : 1 + TENSORS])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    pre, *tensors = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[1 : 1 + DIFFERENTIABLE])
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    grads = iter(backward(grad, pre, needs, *tensors, *ctx.options))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


# It also returns the pre-activation, which has no rows unless it is to be kept.
forward = define(
    f"fused_mlp(bool keep, {_LAYER}) -> (Tensor, Tensor)",
    _forward,
    _allocate_forward,
    (_save, _differentiate),
)
backward = define(
    f"fused_mlp_backward(Tensor grad, Tensor pre, bool[] needs, {_LAYER}) -> Tensor[]",
    _backward,
    _allocate_backward,
)
