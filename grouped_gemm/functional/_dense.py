"""The dense custom ops: a product with a named activation, and an MLP with a fused backward pass.

Plain products stay with the vendor's library, which can split a long K.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm._library import define
from grouped_gemm.blaslt._matmul import run_tuned
from grouped_gemm.dispatch import dense, fused
from grouped_gemm.dispatch.alignment import is_transposed
from grouped_gemm.dispatch.vendor import Finish, Matmul
from grouped_gemm.functional import _activated as activated
from grouped_gemm.functional import _activation as activations

_WITH_SUMS = Finish("BGRADA")


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    activation, (width, depth) = activations.rebuild(*fields), weight.shape
    epilogue = None if keep else activated.vendor_epilogue(activation, x.dtype)
    if epilogue and dense.vendor_takes(x, weight, bias):
        out, pre = activated.allocate(x, x.shape[0], width, keep, activation)
        finish = Finish(epilogue if bias is None else f"{epilogue}_BIAS")
        run_tuned(Matmul(x, weight.T, None, out, bias, None, finish))
        return out, pre
    large = dense.prefers_hopper(x.shape[0], width, depth)
    if large and activated.hopper_takes(x, width, activation, None):
        return activated.on_hopper(x, weight.T[None], dense.ONE_GROUP, bias, keep, activation)
    return activated.compose(F.linear(x, weight, bias), keep, activation)


def _allocate_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    return activated.allocate(x, x.shape[0], weight.shape[0], keep, activations.rebuild(*fields))


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, _, *fields = inputs
    ctx.activation = activations.rebuild(*fields)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if weight.requires_grad else None, weight, output[1])


def _linear_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, pre = ctx.saved_tensors
    needs_x, _, needs_bias, *options = ctx.needs_input_grad
    grad = activated.pre_gradient(ctx.activation, pre, *grads)
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    parameters = _parameter_gradients(grad, x, weight, needs_bias)
    return grad @ weight if needs_x else None, *parameters, *(None for _ in options)


def _parameter_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, needs_bias: bool
) -> Sequence[Tensor | None]:
    """Of a weight, in its own layout, if x is given; and of its bias."""
    if x is None:
        grad_weight = None
    elif is_transposed(weight):
        grad_weight = (x.T @ grad).T
    elif needs_bias and not torch.is_grad_enabled():
        return weight_and_bias_gradients(grad, x)
    else:
        grad_weight = grad.T @ x
    return grad_weight, grad.sum(0) if needs_bias else None


def _weight_and_bias_gradients(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    if not (dense.fuses_bias_gradient(grad.shape[1], *x.shape) and dense.vendor_takes(grad, x)):
        return torch.mm(grad.T, x), grad.sum(0)
    grad_weight, grad_bias = _allocate_gradients(grad, x)
    run_tuned(Matmul(grad.T, x, None, grad_weight, grad_bias, None, _WITH_SUMS))
    return grad_weight, grad_bias


def _allocate_gradients(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(grad.shape[1], x.shape[1]), x.new_empty(grad.shape[1])


def _mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    *fields: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    activation = activations.rebuild(*fields)
    hidden, pre = activated.on_hopper(x, up.T[None], dense.ONE_GROUP, up_bias, True, activation)
    return F.linear(hidden, down, down_bias), pre, hidden


def _allocate_mlp(x: Tensor, up: Tensor, down: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], n) for n in (down.shape[0], up.shape[0], down.shape[1]))


def _save_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, up, down, up_bias, _, *ctx.fields = inputs
    _, pre, hidden = output
    ctx.mark_non_differentiable(pre, hidden)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, up, down, up_bias, pre, hidden if down.requires_grad else None)


def _mlp_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, up, down, up_bias, pre, hidden = ctx.saved_tensors
    needs_x, needs_up, needs_down, needs_up_bias, needs_down_bias, *options = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    if second_order := torch.is_grad_enabled():  # what was kept lies outside the graph
        activation, pre = activations.rebuild(*ctx.fields), F.linear(x, up, up_bias)
        hidden = activation(pre) if needs_down else None
    grad_down, grad_down_bias = _parameter_gradients(grad, hidden, down, needs_down_bias)
    grad_x = grad_up = grad_up_bias = None
    if needs_x or needs_up or needs_up_bias:
        if second_order:
            grad = activations.derivative(activation, pre, grad @ down)
        else:
            grad = through_down(grad, down, pre, *ctx.fields)
        grad_up, grad_up_bias = _parameter_gradients(
            grad, x if needs_up else None, up, needs_up_bias
        )
        grad_x = torch.mm(grad, up) if needs_x else None
    return grad_x, grad_up, grad_down, grad_up_bias, grad_down_bias, *[None] * len(options)


def _through_down(grad: Tensor, down: Tensor, pre: Tensor, *fields: Any) -> Tensor:
    code, grad_pre = activations.encode(activations.rebuild(*fields)), torch.empty_like(pre)
    fused.differentiate(grad, None, down[None], dense.ONE_GROUP, code, None, pre, grad_pre, None)
    return grad_pre


activated_linear = define(
    "activated_linear(Tensor x, Tensor weight, Tensor? bias, bool keep, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor)",
    _linear,
    _allocate_linear,
    (_save_linear, _linear_backward),
)
weight_and_bias_gradients = define(
    "weight_and_bias_gradients(Tensor grad, Tensor x) -> (Tensor, Tensor)",
    _weight_and_bias_gradients,
    _allocate_gradients,
)
# It runs on `hopper`, and also returns the pre-activation and the activation.
dense_mlp = define(
    "dense_mlp(Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _mlp,
    _allocate_mlp,
    (_save_mlp, _mlp_backward),
)
# The pre-activation's gradient, from that of the MLP's output.
through_down = define(
    f"through_down(Tensor grad, Tensor down, Tensor pre, {activations.SCHEMA}) -> Tensor",
    _through_down,
    lambda grad, down, pre, *_: torch.empty_like(pre),
)
