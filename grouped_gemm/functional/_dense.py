"""The dense custom ops: a product with a named activation, and an MLP with a fused backward pass.

Plain products stay with the vendor's library, which can split a long K. Its BGRADA epilogue would
save a bias gradient at most 13 microseconds on an H100, and cost the host more, so it is not used.
"""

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
    large = dense.prefers_hopper(x.shape[0], width, depth, activation.gated)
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
    needs_x, needs_weight, needs_bias, *options = ctx.needs_input_grad
    grad = activated.pre_gradient(ctx.activation, pre, *grads)
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    return (
        torch.mm(grad, weight) if needs_x else None,
        _weight_gradient(grad, x, weight) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
        *[None] * len(options),
    )


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's own layout."""
    return torch.mm(x.T, grad).T if is_transposed(weight) else torch.mm(grad.T, x)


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
    if torch.is_grad_enabled():  # for a second derivative: what was kept lies outside the graph
        activation, pre = activations.rebuild(*ctx.fields), F.linear(x, up, up_bias)
        hidden, grad_pre = activation(pre), activations.derivative(activation, pre, grad @ down)
        sums = grad_pre.sum(0)
    elif needs_x or needs_up or needs_up_bias:
        grad_pre, sums = through_down(grad, down, pre, needs_up_bias, *ctx.fields)
    return (
        torch.mm(grad_pre, up) if needs_x else None,
        _weight_gradient(grad_pre, x, up) if needs_up else None,
        _weight_gradient(grad, hidden, down) if needs_down else None,
        sums if needs_up_bias else None,
        grad.sum(0) if needs_down_bias else None,
        *[None] * len(options),
    )


def _through_down(
    grad: Tensor, down: Tensor, pre: Tensor, sums: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    activation, grad_pre = activations.rebuild(*fields), torch.empty_like(pre)
    code = activations.encode(activation)
    if activation.gated:
        fused.differentiate(
            grad, None, down[None], dense.ONE_GROUP, code, None, pre, grad_pre, None
        )
        parts = grad_pre
    else:
        parts = fused.differentiate_dense(grad, down[None], code, pre, grad_pre)
    return grad_pre, parts.sum(0).to(pre.dtype) if sums else pre.new_empty(0)


activated_linear = define(
    "activated_linear(Tensor x, Tensor weight, Tensor? bias, bool keep, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor)",
    _linear,
    _allocate_linear,
    (_save_linear, _linear_backward),
)
# It runs on `hopper`, and also returns the pre-activation and the activation.
dense_mlp = define(
    "dense_mlp(Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _mlp,
    _allocate_mlp,
    (_save_mlp, _mlp_backward),
)
# The pre-activation's gradient, from that of the MLP's output; and its column sums, if asked.
through_down = define(
    f"through_down(Tensor grad, Tensor down, Tensor pre, bool sums, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor)",
    _through_down,
    lambda grad, down, pre, sums, *_: (torch.empty_like(pre), pre.new_empty(pre.shape[1] * sums)),
)
