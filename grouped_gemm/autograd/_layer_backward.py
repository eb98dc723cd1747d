"""The layer's backward pass: whole, in two halves, or into a trainer's buffers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from grouped_gemm import plan
from grouped_gemm.autograd import _engine, _loan
from grouped_gemm.autograd import _layer_shapes as shapes
from grouped_gemm.autograd._composed import Composed
from grouped_gemm.autograd._fp8_copies import note_restored
from grouped_gemm.autograd._op import Call, Derivative, Op
from grouped_gemm.autograd._sms import reserve_sms, reserved
from grouped_gemm.plan import (
    COMMON,
    DIFFERENTIABLE,
    LAYER_BACKWARD,
    LAYER_BACKWARD_INTO,
    OUTER,
    BackwardOptions,
    Operands,
    OuterOptions,
)
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private
from grouped_gemm.runtime.layout import memory_order, overlaps

# A tensor to add to; or a function of such an `add`, whose result autograd takes as the gradient.
GradBuffer = Tensor | Callable[[Callable[..., None]], Tensor | None] | None
_STARTS, _PRE, _HIDDEN = map(LAYER_BACKWARD.inputs.index, ("starts", "pre", "hidden"))


class Buffers(NamedTuple):
    weights: Sequence[GradBuffer] = (None, None)  # up's and down's
    out: Tensor | None = None
    input_grad: Tensor | None = None


def gradients(ctx: Any, grad: Tensor, buffers: Buffers | None = None) -> list[Tensor | None]:
    """Those that this pass wants.

    A zero-bubble pipeline asks for x's gradient, retains the graph, and later asks for the weights'
    with the same `grad`. The first half then leaves the second only the weights' two products.
    """
    needs = ctx.needs_input_grad[:DIFFERENTIABLE]
    wanted = _engine.wanted(ctx, always=buffers is not None)[:DIFFERENTIABLE]
    identity, parts = ctx.__dict__.pop("second_half", (None, {}))
    may_split = wanted != needs and not torch.is_grad_enabled() and _engine.has_memory(grad)
    splits = may_split and wanted[0] and private.is_retained()
    is_left = may_split and all(i in parts for i, x in enumerate(wanted) if x)
    if not (is_left and identity and identity[1:] == _identity(grad)[1:]):
        if buffers is None and not splits:
            options = BackwardOptions._make((*ctx.options, wanted, (False, False)))
            grads = _run(layer_backward, ctx, options, ctx.saved_tensors, grad)
            return [x if needed else None for x, needed in zip(grads, wanted, strict=True)]
        parts = _parts(ctx, grad, needs if splits else wanted, wanted, buffers or Buffers())

    found = [parts.pop(i) if needed else None for i, needed in enumerate(wanted)]
    if parts and private.is_retained():
        ctx.second_half = _identity(grad), parts
    for place in (2, 1):
        if isinstance(product := found[place], _Deferred):
            buffer = buffers.weights[place - 1] if buffers else None
            found[place] = product.gradient() if buffer is None else hand_over(buffer, product.add)
    return found


def hand_over(buffer: Any, add: Callable[..., Any]) -> Tensor | None:
    return add(buffer) if isinstance(buffer, Tensor) else buffer(add)


def _identity(grad: Tensor) -> tuple[Any, ...]:
    """It starts with the tensor, so that no other can take its address."""
    return grad, grad.data_ptr(), grad.stride(), 0 if grad.is_inference() else private.version(grad)


def _parts(
    ctx: Any, grad: Tensor, needs: tuple[bool, ...], now: tuple[bool, ...], buffers: Buffers
) -> dict[int, Any]:
    """By input: its gradient, or for a weight that has a buffer or must wait, a _Deferred."""
    saved = list(ctx.saved_tensors)
    defers = tuple(buffers.weights[i] is not None or not now[i + 1] for i in range(2))
    target, tokens = buffers.input_grad if needs[0] else None, [saved[0], grad]
    if defers[1]:  # an op cannot return its input
        saved[_HIDDEN] = None
    if target is not None:
        _loan.require_free(target)
        for index in range(2):
            if needs[index + 1] and defers[index] and overlaps(target, tokens[index : index + 1]):
                tokens[index] = tokens[index].clone()
    options = BackwardOptions._make((*ctx.options, needs, defers))
    results = _run(_backward_into, ctx, options, saved, grad, target)
    parts = {place: results[place] for place, needed in enumerate(needs) if needed}
    if target is not None:
        parts[0] = _loan.lend(target, ctx.next_functions[0][0])
    for index, name in enumerate(("up", "down")):
        if needs[index + 1] and defers[index]:
            ordered, gathered = results[DIFFERENTIABLE + index :: 2]
            operands = _operands(saved, tokens[index], gathered, ordered)
            parts[index + 1] = _Deferred(ctx, name, saved[index + 1], operands)
    return parts


def _run(
    op: Op, ctx: Any, options: BackwardOptions, saved: Sequence[Any], *rest: Tensor | None
) -> Sequence[Any]:
    """`rest` has the op's inputs after the saved ones."""
    if options.precision is not None:
        note_restored(ctx, *saved[1:3])
    # Unless the graph is retained, the pre-activation's gradient may overwrite it.
    spare = ctx.eager and not private.is_retained()
    results = op((*saved, *rest), options, spare=spare)
    if spare and saved[_PRE] is not None:
        increment_version(saved[_PRE])
    return results


def _operands(saved: Sequence[Any], tokens: Tensor, gathered: Any, ordered: Tensor) -> list[Any]:
    """OUTER's, less `out`. An absent result may have come as an empty vector."""
    kept, starts = plan.kept_of(saved), saved[_STARTS]
    if gathered is not None and gathered.dim() == 2:
        return [gathered, ordered, kept.sizes, starts, None, None]
    return [tokens.detach(), ordered, kept.sizes, starts, kept.slots, kept.rows]


class _Deferred:
    """A weight gradient's product, which has not run."""

    def __init__(self, ctx: Any, name: str, weight: Tensor, operands: list[Any]) -> None:
        self.name, self.operands = name, operands
        self.shape, self.order = weight.shape, memory_order(weight.stride())
        self.backend, self.reserved_sms = ctx.options.backend, ctx.reserved_sms
        self.versions = self._versions()

    def add(self, buffer: Tensor, *, accumulate: bool = True) -> None:
        check.grad_buffer(self.name, buffer, self.shape, self.operands[0])
        if self.versions != self._versions():
            raise RuntimeError(
                f"{self.name}'s gradient needs tensors that were changed in place after the "
                "backward pass; expected x and the result's gradient to stay until then"
            )
        out, options = buffer.detach(), OuterOptions(self.backend, accumulate)
        with reserve_sms(reserved.sms or self.reserved_sms):
            _outer((*self.operands, out.mT if self.name == "up" else out), options)

    def gradient(self) -> Tensor:
        like = self.operands[0]
        out = torch.empty_permuted(self.shape, self.order, dtype=like.dtype, device=like.device)
        self.add(out, accumulate=False)
        return out

    def _versions(self) -> list[int]:
        return [private.version(x) for x in self.operands if x is not None]


def _save_backward(ctx: Any, call: Call, _: object) -> None:
    tensors, kept = call.tensors, plan.kept_of(call.tensors)
    ctx.save_for_backward(*tensors[:COMMON], kept.slots, kept.rows, kept.sizes, tensors[-1])


def _second_derivative(ctx: Any, *cotangents: Any) -> list[Tensor | None]:
    """What was kept lies outside the graph, so this runs the layer again, a step at a time."""
    *inputs, slots, rows, sizes, grad = ctx.saved_tensors
    options = ctx.options
    steps = Composed(options, None if slots is None else (slots, rows, sizes))
    free = [i for i in range(DIFFERENTIABLE) if options.needs[i] or ctx.needs_input_grad[i]]
    given = [i for i in free if options.needs[i] and cotangents[i] is not None]

    def run(*leaves: Tensor) -> Tensor:
        tensors = [leaves[free.index(i)] if i in free else x for i, x in enumerate(inputs)]
        # The sort is known, so the ids need only be there.
        layer = plan.layer_of(tensors, options)._replace(ids=rows, sizes=sizes)
        return plan.forward(steps, layer, options.activation)[0]

    def first_derivative(grad: Tensor, *leaves: Tensor) -> list[Tensor]:
        every = torch.func.vjp(run, *leaves)[1](grad)
        return [every[free.index(i)] for i in given]

    first, pull_back = torch.func.vjp(first_derivative, grad, *(inputs[i] for i in free))[:2]
    grad_grad, *rest = pull_back(
        [cotangents[i].to(x.dtype) for i, x in zip(given, first, strict=True)]
    )
    places = range(len(LAYER_BACKWARD.inputs) - 1)
    return [*(rest[free.index(i)] if i in free else None for i in places), grad_grad]


layer_backward = Op(
    "layer_backward",
    LAYER_BACKWARD,
    DIFFERENTIABLE,
    shapes.fake_backward,
    Derivative(_save_backward, _second_derivative, DIFFERENTIABLE),
    shapes.flops,
)
_backward_into = Op(
    "layer_backward_into",
    LAYER_BACKWARD_INTO,
    DIFFERENTIABLE + len(Operands._fields),
    shapes.fake_backward_into,
    flops=shapes.flops,
    writes=True,
)
_outer = Op("outer", OUTER, 0, lambda call: [], flops=shapes.outer_flops, writes=True)
