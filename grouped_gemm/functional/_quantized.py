"""The product with a QuantizedWeight as custom ops. Gradients reach the input and the bias."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm._library import define
from grouped_gemm.dispatch import quantized, routing
from grouped_gemm.dispatch.hopper import Gather
from grouped_gemm.dispatch.packed import Packed
from grouped_gemm.functional import _activated as activated
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._activation import Activation
from grouped_gemm.functional._product import column_sums
from grouped_gemm.functional._routing import combine
from grouped_gemm.quant import QuantizedWeight

Weight = Tensor | QuantizedWeight
_PACKED = "Tensor values, Tensor scale_bits, Tensor? zeros, Tensor? columns, "
_PACKED += "int n, int k, int bits, int group_size"
_NO_ACTIVATION = ("", "", 1.0, None, 0.0)


class _Call(NamedTuple):
    x: Tensor
    bias: Tensor | None
    sizes: Tensor | None  # None for a dense product
    slots: Tensor | None  # with these two, x holds the tokens
    rows: Tensor | None
    backend: str | None
    dtype: torch.dtype
    keep: bool
    weight: Packed
    activation: Activation | None

    @staticmethod
    def of(arguments: tuple[Any, ...]) -> "_Call":
        activation = activations.rebuild(*arguments[16:]) if arguments[16] else None
        return _Call._make((*arguments[:8], Packed(*arguments[8:16]), activation))

    @property
    def row_count(self) -> int:
        return (self.x if self.slots is None else self.slots).shape[0]


def quantized_product(
    x: Tensor,
    weight: QuantizedWeight,
    sizes: Tensor | None,
    bias: Tensor | None,
    activation: Activation | None,
    backend: str | None,
    dtype: torch.dtype | None = None,
    slots: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.mT + bias), with a bias [E, N]."""
    fields = _NO_ACTIVATION if activation is None else activations.fields(activation)
    options = backend, dtype or x.dtype, False
    return forward(x, bias, sizes, slots, rows, *options, *weight._packed(), *fields)[0]


def _allocate(call: _Call, activation: Activation | None) -> tuple[Tensor, Tensor]:
    x, n = call.x, call.weight.n
    if activation is None:
        return x.new_empty(call.row_count, n, dtype=call.dtype), x.new_empty(0, n)
    return activated.allocate(x, call.row_count, n, call.keep, activation)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Call.of(arguments)
    x, weight, activation = call.x, call.weight, call.activation
    name = quantized.choose(x, call.row_count, weight, call.sizes, call.backend)
    code = None
    if activation is not None and quantized.fuses(name, weight, activation._parts()[1]):
        code = activations.encode(activation)
    gather = None
    if call.slots is not None and call.rows is not None:
        if quantized.gathers(name, call.row_count, weight, code is not None):
            gather = Gather(call.slots, call.rows.shape[1])
        else:
            x = routing.gather(x, call.rows, None, call.row_count, True, call.backend)

    out, pre = _allocate(call, activation if code else None)
    kept = pre if code and call.keep else None
    quantized.run(name, x, gather, weight, call.sizes, call.bias, code, kept, out)
    return (out, pre) if code or not activation else activated.compose(out, call.keep, activation)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Call.of(arguments)
    return _allocate(call, call.activation)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = _Call.of(inputs)
    ctx.activation, ctx.backend, ctx.dtype = call.activation, call.backend, call.x.dtype
    ctx.numbers = call.weight[4:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], call.sizes, call.rows, *call.weight[:4])


def _backward(ctx: Any, grad: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
    pre, sizes, rows, *tensors = ctx.saved_tensors
    needs_x, needs_bias, *options = ctx.needs_input_grad
    if ctx.activation is not None:
        grad = activated.pre_gradient(ctx.activation, pre, grad, grad_pre)
    grad_x = grad_bias = None
    if grad is not None and needs_x:
        grad_x = backward(grad.to(ctx.dtype), sizes, ctx.backend, *tensors, *ctx.numbers)
        if rows is not None:
            grad_x = combine(grad_x, rows, None, len(grad_x), True, ctx.backend)
    if grad is not None and needs_bias:
        grad = grad.to(ctx.dtype)
        grad_bias = (
            grad.sum(0, True) if sizes is None else column_sums(grad, None, sizes, ctx.backend)
        )
    return grad_x, grad_bias, *(None for _ in options)


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, sizes, ctx.backend, *weight = inputs
    ctx.numbers = weight[4:]
    ctx.save_for_backward(sizes, *weight[:4])


def _second_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sizes, *tensors = ctx.saved_tensors
    options = ctx.backend, grad.dtype, False, *tensors, *ctx.numbers, *_NO_ACTIVATION
    return forward(grad, None, sizes, None, None, *options)[0], *(
        None for _ in ctx.needs_input_grad[1:]
    )


# It also returns the pre-activation. An empty name stands for no activation.
forward = define(
    "quantized_product(Tensor x, Tensor? bias, Tensor? sizes, Tensor? slots, Tensor? rows, "
    f"str? backend, ScalarType dtype, bool keep, {_PACKED}, {activations.SCHEMA}"
    ") -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    (_save, _backward),
)
backward = define(
    f"quantized_input_gradient(Tensor grad, Tensor? sizes, str? backend, {_PACKED}) -> Tensor",
    lambda grad, sizes, backend, *w: quantized.input_gradient(grad, Packed(*w), sizes, backend),
    lambda grad, sizes, backend, *w: grad.new_empty(grad.shape[0], Packed(*w).k),
    (_save_backward, _second_derivative),
)
