"""linear: the product of one group."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import _checks as check
from grouped_gemm import dispatch
from grouped_gemm.dispatch.dense import one_group
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._activation import Activation, ActivationLike
from grouped_gemm.functional._dense import activated_linear
from grouped_gemm.functional._gmm import gmm
from grouped_gemm.functional._quantized import Weight, quantized_product


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike | None = None,
    residual: Tensor | None = None,
    multiply_residual: bool = False,
    final_relu: bool = False,
    backend: str | None = None,
) -> Tensor:
    """activation(F.linear(x, weight, bias)) + residual.

    Args:
        x: [..., K].
        weight: [N, K], a tensor or a QuantizedWeight.
        bias: [N], or of the product's whole shape.
        residual: of the result's shape.
        multiply_residual: multiplies by the residual in place of adding it.
        final_relu: applies a ReLU after all else.
    """
    dtype = check.operands(x, {"x": x, "weight": weight, "bias": bias, "residual": residual})
    if backend is not None:
        dispatch.forced(backend)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., K]")
    check.shape("weight", weight, [("N", None), ("K", x.shape[-1])])
    leading, n = [("rows", size) for size in x.shape[:-1]], weight.shape[0]
    function = None if activation is None else activations.resolve(activation)
    width = activations.width("weight", function, n)
    if bias is not None:
        check.shape("bias", bias, [*leading, ("N", n)] if bias.dim() > 1 else [("N", n)])
    if residual is not None:
        check.shape("residual", residual, [*leading, ("width", width)])
    elif multiply_residual:
        raise ValueError("multiply_residual is True, but residual is None; expected a tensor")

    x, weight, bias = check.cast(dtype, x, weight, bias)
    if isinstance(function, Activation) and (bias is None or bias.dim() == 1):
        y = _product(x, weight, bias, function, backend)
    else:
        y = _product(x, weight, bias, None, backend)
        y = y if function is None else function(y).to(dtype)
    if residual is not None:
        check.shape("residual", residual, [*leading, ("width", y.shape[-1])])
        y = (torch.mul if multiply_residual else torch.add)(y, residual.to(dtype))
    return F.relu(y) if final_relu else y


def _product(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    backend: str | None,
) -> Tensor:
    count = math.prod(x.shape[:-1])
    rows = x if x.dim() == 2 else x.reshape(count, x.shape[-1])
    whole = None
    if bias is not None and bias.dim() > 1:
        bias = whole = bias.reshape(count, weight.shape[0])
    if isinstance(weight, Tensor) and (backend == "torch" or backend is activation is None):
        y = F.linear(rows, weight, bias)
        y = y if activation is None else activation(y).to(y.dtype)
    elif isinstance(weight, Tensor) and backend is None and activation is not None:
        y = activated_linear(rows, weight, bias, False, *activations.fields(activation))[0]
    else:
        bias = None if bias is None or whole is not None else bias[None]
        if isinstance(weight, Tensor):
            options: Any = {"bias": bias, "activation": activation, "backend": backend}
            y = gmm(rows, weight[None], one_group(rows, backend), trans_b=True, **options)
        else:
            y = quantized_product(rows, weight, None, bias, activation, backend)
        y = y if whole is None else y + whole
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])
