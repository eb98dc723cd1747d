"""A grouped product with a named activation, as a custom op that fuses the two where it can."""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm import dispatch
from grouped_gemm._library import define
from grouped_gemm.dispatch import Problem, blaslt, fused
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional import _product as products
from grouped_gemm.functional._activation import Activation


def allocate(
    x: Tensor, rows: int, width: int, keep: bool, activation: Activation
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation, which has no rows unless it is to be kept."""
    out = x.new_empty(rows, width // 2 if activation.gated else width)
    return out, x.new_empty(rows if keep else 0, width)


def compose(pre: Tensor, keep: bool, activation: Activation) -> tuple[Tensor, Tensor]:
    """Likewise from a pre-activation, which it may overwrite unless that is to be kept."""
    if keep:
        return activation(pre).to(pre.dtype), pre
    return activations.consume(activation, pre), pre.new_empty(0, pre.shape[1])


def hopper_takes(a: Tensor, width: int, activation: Activation, backend: str | None) -> bool:
    unit = 2 * fused.VECTOR if activation.gated else fused.VECTOR
    whole = a.numel() > 0 and width > 0 and width % unit == 0
    return whole and fused.available(a.device, a.dtype, backend)


def on_hopper(
    a: Tensor, b: Tensor, sizes: Tensor, bias: Tensor | None, keep: bool, activation: Activation
) -> tuple[Tensor, Tensor]:
    out, pre = allocate(a, a.shape[0], b.shape[2], keep, activation)
    code = activations.encode(activation)
    fused.activate(a, None, b, bias, sizes, code, None, pre if keep else None, out)
    return out, pre


def vendor_epilogue(activation: Activation, dtype: torch.dtype) -> str | None:
    """The library's GELU is the tanh form, and only as precise as 16 bits need."""
    if activation.name == "gelu_tanh" and dtype.itemsize == 2:
        return "GELU"
    return "RELU" if activation.name == "relu" else None


def pre_gradient(
    activation: Activation, pre: Tensor, grad: Tensor | None, grad_pre: Tensor | None
) -> Tensor | None:
    """From both outputs. Only a second derivative gives `pre` a gradient of its own."""
    if grad is None:
        return grad_pre
    through = activations.derivative(activation, pre, grad)
    return through if grad_pre is None else through + grad_pre


def _run(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    backend: str | None,
    keep: bool,
    *fields: Any,
) -> tuple[Tensor, Tensor]:
    activation = activations.rebuild(*fields)
    if len(b) and hopper_takes(a, b.shape[2], activation, backend):
        return on_hopper(a, b, dispatch.sizes.prepare(sizes, a), bias, keep, activation)
    if not keep and a.numel() and b.numel() and (name := vendor_epilogue(activation, a.dtype)):
        out, pre = allocate(a, len(a), b.shape[2], keep, activation)
        problem = Problem(a, b, sizes, bias, out, False, False)
        if dispatch.choose(problem, backend) == "blaslt":
            problem = problem._replace(sizes=dispatch.sizes.prepare(sizes, a, "blaslt"))
            problem.deliver(blaslt.run(problem, name))
            return out, pre
        del out, problem
    return compose(products.run(a, b, sizes, bias, False, backend, a.dtype, None), keep, activation)


def _allocate(a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    keep, *fields = rest[3:]
    return allocate(a, a.shape[0], b.shape[2], keep, activations.rebuild(*fields))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, sizes, _, backend, _, *fields = inputs
    ctx.activation = activations.rebuild(*fields)
    ctx.set_materialize_grads(False)
    products.save(ctx, a, b, sizes, False, backend, output[1])


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *operands, pre = ctx.saved_tensors
    grad = pre_gradient(ctx.activation, pre, *grads)
    return products.gradients(ctx, grad, *operands)


activated_product = define(
    "activated_product(Tensor a, Tensor b, Tensor sizes, Tensor? bias, str? backend, bool keep, "
    f"{activations.SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _allocate,
    (_save, _backward),
)
