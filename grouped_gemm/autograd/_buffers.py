"""The layer with a trainer's buffers: for its result, x's gradient and the weights' gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.autograd import _layer
from grouped_gemm.autograd._op import Call, Op
from grouped_gemm.autograd._sms import reserve_sms, reserved
from grouped_gemm.plan import (
    DIFFERENTIABLE,
    LAYER,
    LAYER_BACKWARD_INTO,
    LAYER_INTO,
    OUTER,
    Kept,
    Layer,
    Options,
)
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.layout import overlaps

# A tensor to add to; or a function of such an `add`, whose result autograd takes as the gradient.
GradBuffer = Tensor | Callable[[Callable[..., None]], Tensor | None] | None
_NAMES = ("up", "down")


class Buffers(NamedTuple):
    weights: Sequence[GradBuffer]  # up's and down's
    out: Tensor | None
    input_grad: Tensor | None


def layer_with_buffers(tensors: Sequence[Any], options: Options, buffers: Buffers) -> Tensor:
    """Its arguments are checked already."""
    defers = tuple(each is not None for each in buffers.weights)
    options = options._replace(defers=defers, reserved_sms=reserved.sms)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return _WithBuffers.apply(*tensors, options, buffers)
    y = _forward_into((*tensors, buffers.out), options)[0]
    return y if buffers.out is None else buffers.out


def around_composed(run: Callable[[Layer], Tensor], layer: Layer, buffers: Buffers) -> Tensor:
    """For a callable activation. Its ops make their own results, which are then copied or added."""
    for name, buffer in zip(_NAMES, buffers.weights, strict=True):
        if buffer is not None:
            hand_over = partial(_hand_over_whole, name, buffer)
            layer = layer._replace(**{name: _Intercept.apply(getattr(layer, name), hand_over)})
    if (target := buffers.input_grad) is not None:
        layer = layer._replace(x=_Intercept.apply(layer.x, lambda x: target.detach().copy_(x)))
    y = run(layer)
    return y if buffers.out is None else buffers.out.detach().copy_(y)


class _WithBuffers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.options, buffers = arguments
        results = _forward_into.keeping((*tensors, buffers.out), ctx.options)
        ctx.eager, ctx.buffers = True, buffers
        _layer.save(ctx, Call(tensors, ctx.options, True, None), results)
        # A new tensor in that memory, so that a buffer never holds an earlier step's graph.
        return results[0] if buffers.out is None else buffers.out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "create_graph is True, but grad_buffers, out and input_grad_out have no second "
                "derivative; expected a call without them"
            )
        saved, needs, target = ctx.saved_tensors, ctx.needs_input_grad, ctx.buffers.input_grad
        tokens = [saved[0], grad]
        for index, defers in enumerate(ctx.options.defers):
            if defers and target is not None and overlaps(target, tokens[index : index + 1]):
                tokens[index] = tokens[index].clone()
        with reserve_sms(ctx.options.reserved_sms or reserved.sms):
            *results, x_rows, grad_rows = _layer.run_backward(
                _backward_into, ctx, saved, grad, target
            )
        grads = [x if needed else None for x, needed in zip(results, needs, strict=False)]
        if needs[0] and target is not None:
            grads[0] = target.detach()
        for index, gathered in ((1, grad_rows), (0, x_rows)):
            if needs[index + 1] and ctx.options.defers[index]:
                operands = _operands(saved, tokens[index], gathered, results[index + 1])
                add = _adder(_NAMES[index], saved[index + 1].shape, operands, ctx.options)
                grads[index + 1] = _hand_over(ctx.buffers.weights[index], add)
        return *grads, *[None] * (len(needs) - len(grads))


def _operands(saved: Sequence[Any], tokens: Tensor, gathered: Any, ordered: Tensor) -> list[Any]:
    """OUTER's, less `out`. An absent result may have come as an empty vector."""
    layer, kept = Layer._make(saved[: len(Layer._fields)]), Kept(*saved[len(LAYER.inputs) :])
    if gathered is not None and gathered.dim() == 2:
        return [gathered, ordered, layer.sizes, None, None]
    return [tokens.detach(), ordered, layer.sizes, kept.slots, layer.ids]


def _adder(name: str, shape: torch.Size, operands: list[Any], options: Options) -> Any:
    versions = [x._version for x in operands if x is not None]

    def add(buffer: Tensor, *, accumulate: bool = True) -> None:
        check.grad_buffer(name, buffer, shape, operands[0])
        if versions != [x._version for x in operands if x is not None]:
            raise RuntimeError(
                f"{name}'s gradient needs tensors that were changed in place after the backward "
                "pass; expected x and the result's gradient to stay until then"
            )
        wanted = Options(
            backend=options.backend, accumulate=accumulate, reserved_sms=options.reserved_sms
        )
        out = buffer.detach()
        _outer((*operands, out.mT if name == "up" else out), wanted)

    return add


def _hand_over(buffer: Any, add: Callable[..., Any]) -> Tensor | None:
    return add(buffer) if isinstance(buffer, Tensor) else buffer(add)


def _hand_over_whole(name: str, given: GradBuffer, grad: Tensor) -> Tensor | None:
    def add(buffer: Tensor, *, accumulate: bool = True) -> None:
        check.grad_buffer(name, buffer, grad.shape, grad)
        (Tensor.add_ if accumulate else Tensor.copy_)(buffer.detach(), grad)

    return _hand_over(given, add)


class _Intercept(torch.autograd.Function):
    """The tensor, with a function of its gradient in the gradient's place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor | None]) -> Tensor:
        ctx.function = function
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.function(grad), None


def _fake_forward(call: Call) -> list[Any]:
    y, *kept = _layer.fake_forward(call)
    return [y if call.tensors[-1] is None else None, *kept]


def _fake_backward(call: Call) -> list[Any]:
    layer, grads = Layer.of(call.tensors, call.options), _layer.fake_backward(call)
    rows = layer.x.shape[:-1] if layer.ids is None else (layer.ids.numel(),)
    for place, width in ((1, layer.up.shape[-2]), (2, layer.down.shape[-1])):
        if grads[place] is not None and (call.options.defers or ())[place - 1]:
            grads[place] = layer.x.new_empty((*rows, width))
    return [grads[0] if call.tensors[-1] is None else None, *grads[1:], None, None]


def _outer_flops(call: Call) -> int:
    return 2 * call.tensors[0].shape[-1] * math.prod(call.tensors[1].shape)


_forward_into = Op(
    "layer_into", LAYER_INTO, 1 + len(Kept._fields), _fake_forward, None, _layer.flops, True
)
_backward_into = Op(
    "layer_backward_into",
    LAYER_BACKWARD_INTO,
    DIFFERENTIABLE + 2,
    _fake_backward,
    flops=_layer.flops,
    writes=True,
)
_outer = Op("outer", OUTER, 0, lambda call: [], flops=_outer_flops, writes=True)
