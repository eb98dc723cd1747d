"""The two passes of a dense MLP on sm_90. See csrc/grouped_gemm/dense_mlp.hpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.dispatch import _extension
from grouped_gemm.dispatch._extension import raw
from grouped_gemm.dispatch.alignment import aligned, aligned_either_way
from grouped_gemm.dispatch.fused import Code

Tensors = Sequence[Any]  # x, up, down, up_bias and down_bias, or their gradients; some may be None


def ready(inputs: Tensors) -> Tensors:
    """As both passes need them. Packed ones already are."""
    x, up, down, up_bias, down_bias = inputs
    weights = aligned_either_way(up, True), aligned_either_way(down, True)
    return aligned(x, True), *weights, up_bias, None if down_bias is None else aligned(down_bias)


def forward(inputs: Tensors, activation: Code, out: Tensor, pre: Tensor, hidden: Tensor) -> None:
    _call("dense_mlp_forward", inputs, activation, pre, hidden, raw(out))


def backward(
    inputs: Tensors,
    activation: Code,
    pre: Tensor,
    hidden: Tensor | None,
    grad: Tensor,
    grads: Tensors,
) -> None:
    """Fills those of `grads` that are given. `grad` is aligned, with distinct lines."""
    grad_x, grad_up, _, grad_up_bias, _ = grads
    grad_pre = None if grad_x is grad_up is grad_up_bias is None else torch.empty_like(pre)
    rest = raw(grad), raw(grad_pre), tuple(map(raw, grads))
    _call("dense_mlp_backward", inputs, activation, pre, hidden, *rest)


def _call(
    name: str, inputs: Tensors, activation: Code, pre: Tensor, hidden: Tensor | None, *rest: object
) -> None:
    kernels = _extension.kernels()
    scratch = pre.new_empty(kernels.dense_mlp_scratch_bytes(*pre.shape), dtype=torch.uint8)
    layer = tuple(map(raw, inputs)), activation, raw(pre), raw(hidden), scratch.data_ptr()
    _extension.call(getattr(kernels, name), pre.get_device(), layer, *rest)
