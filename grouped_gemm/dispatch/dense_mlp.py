"""The two passes of a dense MLP on sm_90. See csrc/grouped_gemm/dense_mlp.hpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension
from grouped_gemm.dispatch.alignment import flat, is_transposed
from grouped_gemm.dispatch.fused import Code

Tensors = Sequence[Any]  # some may be None
Layer = tuple[Any, ...]


def ready(inputs: Tensors) -> Tensors:
    """x, up, down and the two biases, each flat. A transposed weight stays so."""
    x, up, down, *biases = inputs
    weights = [flat(w.T).T if is_transposed(w) else flat(w) for w in (up, down)]
    return flat(x), *weights, *[None if bias is None else flat(bias) for bias in biases]


def describe(inputs: Tensors, activation: Code) -> Layer:
    """`inputs` are ready."""
    x, up, down, _, _ = inputs
    transposed = not up.is_contiguous(), not down.is_contiguous()
    return _extension.CODES[x.dtype], *x.shape, *down.shape, *transposed, activation


def forward(layer: Layer, inputs: Tensors, out: Tensor, pre: Tensor, hidden: Tensor) -> None:
    _call("dense_mlp_forward", layer, pre, (*inputs, out, pre, hidden))


def backward(layer: Layer, operands: Tensors, grads: Tensors) -> None:
    """Fills those of the inputs' `grads` that are given, each in its ready input's layout.

    `operands` are x, up and down when ready, and the result's gradient, pre and hidden when flat.
    """
    pre, (grad_x, grad_up, _, grad_up_bias, _) = operands[4], grads
    grad_pre = None if grad_x is grad_up is grad_up_bias is None else torch.empty_like(pre)
    _call("dense_mlp_backward", layer, pre, (*grads, *operands, grad_pre))


def _call(name: str, layer: Layer, pre: Tensor, tensors: Tensors) -> None:
    kernels, (_, rows, _, _, intermediate, *_) = _extension.kernels(), layer
    scratch = pre.new_empty(kernels.dense_mlp_scratch_bytes(rows, intermediate), dtype=torch.uint8)
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, scratch)]
    _extension.call(getattr(kernels, name), pre.get_device(), layer, addresses)
