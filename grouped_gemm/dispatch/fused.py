"""The two fused products of an MLP on `hopper`, whose epilogues hold the activation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.dispatch import choice, hopper
from grouped_gemm.dispatch._extension import raw
from grouped_gemm.dispatch.alignment import with_aligned_inputs
from grouped_gemm.dispatch.hopper import Gather
from grouped_gemm.dispatch.problem import Problem

# In the order of Function and Gate in csrc/cutlass_extensions/epilogue/activation.hpp.
FUNCTIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GATES = (None, "gate_first", "up_first", "interleaved")
Code = tuple[int, int, float, float, float]  # an activation, for C++
VECTOR = 8  # H and I must be multiples of this
_BLOCK_FEATURES = 128


def available(device: torch.device, dtype: torch.dtype, backend: str | None) -> bool:
    """Whether `hopper` would run this MLP's products."""
    return choice.forced(backend) in (None, "hopper") and not choice.unfitness(
        "hopper", device, dtype
    )


# What torch.compiler.assume_constant_result sets, without its slow import of dynamo.
available._dynamo_marked_constant = True  # type: ignore[attr-defined]


def encode(
    function: str, gate: str | None, alpha: float, limit: float | None, up_offset: float
) -> Code:
    limit = math.inf if limit is None else limit
    return FUNCTIONS.index(function), GATES.index(gate), alpha, limit, up_offset


class Gathering(NamedTuple):
    """Which products of `moe` gather their rows in the load. For the others, a pass does it."""

    up: bool
    up_gradient: bool
    down_gradients: bool  # the input's and the weight's, which would share one pass


def gathering(rows_per_expert: int, up_width: int, intermediate: int, up_is_nk: bool) -> Gathering:
    """A pass costs the same for any weight, and a gathering load a share of the product's time.

    That share is about a tenth for the gradient of an [E, N, K] `up`, and a quarter where the
    gathered operand would have been multicast. It is nothing while the weights' bytes set the pace.
    """
    if rows_per_expert <= 128:
        return Gathering(True, True, True)
    return Gathering(
        up_width <= 1024, up_width <= (3072 if up_is_nk else 1536), intermediate <= 1024
    )


def activate(
    x: Tensor,
    gather: Gather | None,
    up: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    activation: Code,
    row_weights: Tensor | None,
    pre: Tensor | None,
    out: Tensor,
) -> None:
    """out = row_weights * activation(x @ up + bias). Writes the pre-activation too, if asked."""
    with_aligned_inputs(
        Problem(x, up, sizes, bias, out, False, False),
        lambda ready: hopper.launch(
            "activate", ready, gather, activation, raw(pre), raw(row_weights)
        ),
    )


def differentiate(
    grad: Tensor,
    gather: Gather | None,
    down: Tensor,
    sizes: Tensor,
    activation: Code,
    row_weights: Tensor | None,
    pre: Tensor,
    grad_pre: Tensor | None,
    scaled: Tensor | None,
) -> Tensor:
    """Fills grad_pre and scaled = row_weights * activation(pre), if given.

    Returns partial sums [parts, M] of the row weights' gradient.
    """
    parts = -(-down.shape[2] // _BLOCK_FEATURES)
    sums = pre.new_empty(parts, pre.shape[0], dtype=torch.float32)
    rest = map(raw, (pre, row_weights, grad_pre, scaled))
    with_aligned_inputs(
        Problem(grad, down, sizes, None, sums, False, False),
        lambda ready: hopper.launch("differentiate", ready, gather, activation, *rest),
    )
    return sums
