"""The custom op under linear: a dense product with a named activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm._library import define
from grouped_gemm.blaslt._matmul import run_tuned
from grouped_gemm.dispatch import dense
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
        weight_gradient(grad, x, weight) if needs_weight else None,
        grad.sum(0) if needs_bias else None,
        *[None] * len(options),
    )


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's own layout."""
    return torch.mm(x.T, grad).T if is_transposed(weight) else torch.mm(grad.T, x)


activated_linear = define(
    "activated_linear(Tensor x, Tensor weight, Tensor? bias, bool keep, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor)",
    _linear,
    _allocate_linear,
    (_save_linear, _linear_backward),
)
