"""The op under a quantised `linear` with a residual, a final ReLU or a bias of the whole shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.autograd._product import product
from grouped_gemm.plan import ENDED, ProductInputs, ProductOptions
from grouped_gemm.quant.formats import Packing

_DIFFERENTIABLE = 4  # the first of its inputs


def end(y: Tensor, residual: Tensor | None, multiplies: bool, relu: bool) -> Tensor:
    if residual is not None:
        y = y * residual if multiplies else y + residual
    return y.relu() if relu else y


def _features(call: Call) -> int:
    return Packing(*call.options.packing).n


def _fake(call: Call) -> list[Tensor]:
    a, activation = call.tensors[0], call.options.activation
    gated = activation is not None and activation.gated
    return [a.new_empty((*a.shape[:-1], _features(call) // (1 + gated)))]


def _backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    """It runs the steps again. Only under a transform can a caller not know that it trains."""
    saved, options = ctx.saved_tensors, ctx.options
    free = [i for i in range(_DIFFERENTIABLE) if ctx.needs_input_grad[i]]

    def run(*leaves: Tensor) -> Tensor:
        inputs = (leaves[free.index(i)] if i in free else x for i, x in enumerate(saved))
        a, whole_bias, residual, bias, b, *parts = inputs
        bare = ProductOptions(None, options.backend, options.packing, trans_b=True)
        y = product(ProductInputs(a, b, bias, None, None, *parts), bare)[0]
        y = y if whole_bias is None else y + whole_bias
        y = options.activation(y) if options.activation else y
        return end(y, residual, options.multiplies, options.relu)

    grads = torch.func.vjp(run, *(saved[i] for i in free))[1](grad)
    return [grads[free.index(i)] if i in free else None for i in range(_DIFFERENTIABLE)]


ended_product = Op(
    "ended_product",
    ENDED,
    1,
    _fake,
    Derivative(lambda ctx, call, _: ctx.save_for_backward(*call.tensors), _backward),
    lambda call: 2 * call.tensors[0].numel() * _features(call),
)
