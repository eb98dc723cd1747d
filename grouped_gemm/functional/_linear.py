"""linear: the product of one group."""

import math
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.autograd import end, ended_product, is_watched, product
from grouped_gemm.backends.torch_loop import may_lose_tail
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._activation import Activation, ActivationLike
from grouped_gemm.plan import EndedOptions, ProductOptions, forced_backend
from grouped_gemm.quant import QuantizedWeight, as_arguments
from grouped_gemm.runtime import checks as check


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike | None = None,
    residual: Tensor | None = None,
    multiply_residual: bool = False,
    final_relu: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Computes `activation(F.linear(x, weight, bias)) + residual`.

    Over a quantised weight, when no gradient is needed, one kernel does all of this. Otherwise a
    residual, a final ReLU and a bias of the whole shape each cost a pass over the result.

    Args:
        x: [..., K].
        weight: [N, K], a tensor or a `QuantizedWeight`.
        bias: [N], or of the product's whole shape.
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable. A gated one
            halves N.
        residual: of the result's shape.
        multiply_residual: multiplies by the residual in place of adding it.
        final_relu: applies a ReLU after all else.
        backend: runs it as a `gmm` of one group on that back end. By default its size decides
            between our kernel and the vendor's library.

    Returns:
        [..., N].

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape, a device or a value is wrong. The message names the argument.

    Examples:
        >>> x, weight = torch.randn(5, 16), torch.randn(64, 16)
        >>> grouped_gemm.linear(x, weight, activation="swiglu").shape
        torch.Size([5, 32])
    """
    x, weight, bias, residual = check.autocast(x, weight, bias, residual)
    function = None if activation is None else activations.resolve(activation)
    whole = isinstance(bias, Tensor) and bias.dim() > 1
    fused = function if type(function) is Activation and not whole else None
    checks: Any = partial(_check, x, weight, bias, function, residual, multiply_residual, backend)
    is_quantized = type(weight) is QuantizedWeight
    by_torch = not is_quantized and fused is None and backend in (None, "torch")
    by_torch = by_torch and _torch_sums_all(x, weight)
    if by_torch or whole or residual is not None or multiply_residual:
        checks = checks()  # now, since they look at more than the op does

    is_named = function is None or type(function) is Activation
    if (whole or residual is not None or final_relu) and is_named and is_quantized:
        inputs = x, bias if whole else None, residual, None if whole else bias
        if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)):
            buffers, packing = as_arguments(weight)
            named = cast("Activation | None", function)
            options = EndedOptions(
                named, backend, packing, bool(multiply_residual), bool(final_relu)
            )
            return ended_product((*inputs, *buffers), options, checks)[0]

    if by_torch:
        rows = math.prod(x.shape[:-1])
        if bias is not None and whole:
            y = F.linear(x.reshape(rows, x.shape[-1]), weight, bias.reshape(rows, weight.shape[0]))
            y = y.view(bias.shape)
        else:
            y = F.linear(x, weight, bias)
    else:
        (values, *parts), packing = as_arguments(weight)
        tensors = x, values, None if whole else bias, None, None, *parts, None, None
        y = product(tensors, ProductOptions(fused, backend, packing, trans_b=True), checks)[0]
        y = y + bias if whole else y
    if function is not None and fused is None:
        y = function(y).to(x.dtype)
    if residual is not None:
        check.shape("residual", residual, [*_leading(x), ("width", y.shape[-1])])
    return end(y, residual, multiply_residual, final_relu)


def _torch_sums_all(x: Any, weight: Any) -> bool:
    """Whether F.linear and its gradients are clear of a fault of cuBLAS's, which our op avoids."""
    if not (isinstance(x, Tensor) and x.is_cuda and isinstance(weight, Tensor)):
        return True
    if x.dim() == 0 or weight.dim() != 2:  # which the checks will name
        return True
    n, k = weight.shape
    if not torch.is_grad_enabled():
        return not may_lose_tail(x, k)
    if is_watched():  # a tracer's rows may be any count, and vmap hides some
        return x.element_size() > 2
    return not any(may_lose_tail(x, depth) for depth in (k, n, math.prod(x.shape[:-1])))


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: object,
    residual: Tensor | None,
    multiply_residual: bool,
    backend: str | None,
) -> None:
    check.operands(x, {"x": x, "weight": weight, "bias": bias, "residual": residual})
    forced_backend(backend)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., K]")
    check.shape("weight", weight, [("N", None), ("K", x.shape[-1])])
    n = weight.shape[0]
    width = activations.width("weight", activation, n)
    if bias is not None:
        check.shape("bias", bias, [*_leading(x), ("N", n)] if bias.dim() > 1 else [("N", n)])
    if residual is not None:
        check.shape("residual", residual, [*_leading(x), ("width", width)])
    elif multiply_residual:
        raise ValueError("multiply_residual is True, but residual is None; expected a tensor")


def _leading(x: Tensor) -> list[tuple[str, int]]:
    return [("rows", size) for size in x.shape[:-1]]
