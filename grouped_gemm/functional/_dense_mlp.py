"""The custom ops of a dense MLP that trains on sm_90, with the activation fused in both passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm._library import define
from grouped_gemm.dispatch import dense_mlp as passes
from grouped_gemm.dispatch.alignment import flat, is_transposed
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._dense import weight_gradient

_INPUTS = 5
_LAYER = (
    f"Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, {activations.SCHEMA}"
)


def allocate(x: Tensor, up: Tensor, down: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The result, the pre-activation and the activation."""
    rows, (width, intermediate) = x.shape[0], down.shape
    return x.new_empty(rows, width), x.new_empty(rows, up.shape[0]), x.new_empty(rows, intermediate)


def _ready(layer: Sequence[Any]) -> tuple[passes.Layer, passes.Tensors]:
    inputs, activation = passes.ready(layer[:_INPUTS]), activations.rebuild(*layer[_INPUTS:])
    return passes.describe(inputs, activations.encode(activation)), inputs


def _forward(*layer: Any) -> tuple[Tensor, ...]:
    outputs = allocate(*layer)
    passes.forward(*_ready(layer), *outputs)
    return outputs


def _allocate_backward(
    grad: Tensor, pre: Tensor, hidden: Tensor | None, needs: list[bool], *layer: Any
) -> list[Tensor]:
    """A transposed weight's gradient is transposed too."""

    def like(x: Tensor, is_weight: bool) -> Tensor:
        if is_weight and is_transposed(x):
            return x.new_empty_strided(x.shape, (1, x.shape[0]))
        return x.new_empty(x.shape)

    return [like(layer[i], i in (1, 2)) for i, needed in enumerate(needs) if needed]


def _backward(
    grad: Tensor, pre: Tensor, hidden: Tensor | None, needs: list[bool], *layer: Any
) -> list[Tensor]:
    grads = _allocate_backward(grad, pre, hidden, needs, *layer)
    described, inputs = _ready(layer)
    rest = flat(grad), flat(pre), None if hidden is None else flat(hidden)
    passes.backward(described, (*inputs[:3], *rest), _spread(grads, needs))
    return grads


def _spread(grads: list[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    each = iter(grads)
    return tuple([next(each) if needed else None for needed in needs])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, pre, hidden = output
    ctx.activation = activations.rebuild(*inputs[_INPUTS:])
    ctx.mark_non_differentiable(pre, hidden)
    ctx.set_materialize_grads(False)
    keep(ctx, inputs[:_INPUTS], pre, hidden)


def keep(ctx: Any, inputs: passes.Tensors, pre: Tensor, hidden: Tensor) -> None:
    ctx.save_for_backward(pre, hidden if inputs[2].requires_grad else None, *inputs)


def gradients(ctx: Any, grad: Tensor | None, saved: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """`saved` is what `keep` kept. Under checkpointing, ctx gives that only once."""
    needs = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needs)
    pre, hidden, *inputs = saved
    run = _differentiably if torch.is_grad_enabled() else backward
    fields = activations.fields(ctx.activation)
    return _spread(run(grad, pre, hidden, needs[:_INPUTS], *inputs, *fields), needs)


def _differentiably(
    grad: Tensor, _pre: Tensor, _hidden: Tensor | None, needs: list[bool], *layer: Any
) -> list[Tensor]:
    """For a second derivative. What was kept lies outside the graph, and so is computed again."""
    x, up, down, up_bias, _, *fields = layer
    activation, pre = activations.rebuild(*fields), F.linear(x, up, up_bias)
    grad_pre = activations.derivative(activation, pre, grad @ down)
    formulas = (
        lambda: grad_pre @ up,
        lambda: weight_gradient(grad_pre, x, up),
        lambda: weight_gradient(grad, activation(pre), down),
        lambda: grad_pre.sum(0),
        lambda: grad.sum(0),
    )
    return [formula() for formula, needed in zip(formulas, needs, strict=True) if needed]


forward = define(
    f"dense_mlp({_LAYER}) -> (Tensor, Tensor, Tensor)",
    _forward,
    allocate,
    (_save, lambda ctx, grad, *_: gradients(ctx, grad, ctx.saved_tensors)),
)
backward = define(
    "dense_mlp_backward(Tensor grad, Tensor pre, Tensor? hidden, bool[] needs, "
    f"{_LAYER}) -> Tensor[]",
    _backward,
    _allocate_backward,
)
