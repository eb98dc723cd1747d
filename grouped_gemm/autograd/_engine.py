"""What torch's autograd engine wants of the backward pass that is running."""

from typing import Any

import torch

from grouped_gemm.runtime import private


def wanted(ctx: Any, always: bool = False) -> tuple[bool, ...]:
    """`needs_input_grad`, less the gradients that this pass would throw away.

    That tuple is the same in both halves of a split backward pass (pytorch/pytorch#174017). Under
    `autograd.grad`, asking costs the host an exception for each leaf. So only a graph that is
    retained, or was, is asked about, unless `always` is set.
    """
    needs = ctx.needs_input_grad
    if torch.compiler.is_compiling() or private.is_plain_backward():  # a plain backward()
        return needs
    if not (always or private.is_retained() or hasattr(ctx, "was_asked")):
        return needs
    ctx.was_asked = True
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple([needed and _will_run(next(nodes)) is not False for needed in needs])


def accumulates(node: Any) -> bool:
    """Whether this pass adds the node's gradient to a leaf's `.grad`."""
    return hasattr(node, "variable") and _will_run(node) is True


def has_memory(grad: object) -> bool:
    """A gradient has none if it is absent, sparse, batched or traced."""
    return type(grad) is torch.Tensor and private.has_storage(grad)


def _will_run(node: Any) -> bool | None:
    """None for a leaf whose gradient `autograd.grad` returns."""
    try:
        return private.will_run(node)
    except RuntimeError:
        return None
