"""A schedule as a custom op, which an eager call reaches without torch's dispatcher."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch.utils.flop_counter import register_flop_formula

from grouped_gemm import plan
from grouped_gemm.autograd._fp8_copies import scopes, with_copies
from grouped_gemm.autograd._library import define, is_watched, must_dispatch, undispatched
from grouped_gemm.autograd._sms import reserve_sms, reserved
from grouped_gemm.plan import Schedule
from grouped_gemm.runtime import private
from grouped_gemm.steps import Activation

# An option's type in an op's schema. An activation comes first, and is its five fields.
_ACTIVATION = "str? activation, str gate_order, float alpha, float? limit, float up_offset"
_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
    tuple[bool, ...]: "bool[]",
    tuple[int, ...] | None: "int[]?",
    tuple[float, ...] | None: "float[]?",
}
_NO_SCOPE = contextlib.nullcontext()


class Call(NamedTuple):
    tensors: Sequence[Any]
    options: Any  # of the schedule's type
    keep: bool  # set when autograd records the call, which no caller can know: vmap hides
    # requires_grad, and an exported program outlives it
    rows: Any  # where no tensor has that many
    reserved_sms: int


class Derivative(NamedTuple):
    save: Callable[[Any, Call, Sequence[Any]], None]  # of ctx, the call and its results
    backward: Callable[..., Sequence[Any]]  # of ctx and gradients; may stop after the last it has
    results: int = 1  # the others are only for `backward`


class Op:
    def __init__(
        self,
        name: str,
        schedule: Schedule,
        results: int,
        fake: Callable[[Call], Sequence[Any]],
        derivative: Derivative | None = None,
        flops: Callable[[Call], int] | None = None,
        writes: bool = False,
    ) -> None:
        """An absent result is None to `fake`. `writes` says that it writes to its last input."""
        self.schedule, self.results, self.derivative = schedule, results, derivative
        inputs = [f"Tensor? {each}" for each in schedule.inputs]
        if writes:
            inputs[-1] = f"Tensor(a!){'?' if results else ''} {schedule.inputs[-1]}"
        kinds = get_type_hints(schedule.options)
        self._activates = "activation" in kinds
        inputs += [_ACTIVATION if x == "activation" else f"{_TYPES[kinds[x]]} {x}" for x in kinds]
        inputs += ["bool keep", "SymInt? count", "int reserved_sms"]
        self.op = define(
            f"{name}({', '.join(inputs)}) -> ({', '.join(['Tensor'] * results)})",
            functools.partial(self._dispatched, self._run),
            functools.partial(self._dispatched, fake),
            derivative and self._record,
        )
        if derivative is not None:
            self._apply = _recorder(name, derivative)
        if flops is not None:
            register = register_flop_formula(self.op.overloadpacket, get_raw=True)
            register(lambda *arguments, **_: flops(self._decode(arguments)))

    def __call__(
        self,
        tensors: Sequence[Any],
        options: tuple[object, ...],
        check: functools.partial[None] | None = None,
        rows: Any = None,
        spare: bool = False,
    ) -> Sequence[Any]:
        """The last three are as for plan.find."""
        results = None
        if not is_watched():
            results = self._eager(tensors, options, check, rows, spare)
        elif not must_dispatch():
            with undispatched(self.op.name(), tensors):
                results = self._eager(tensors, options, check, rows, spare)
        if results is not None:
            return results
        if check is not None:
            check()
        results = self.op(*tensors, *self.encode(options), False, rows, reserved.sms)
        return [results] if self.results == 1 else results

    def keeping(
        self, tensors: Sequence[Any], options: tuple[object, ...], rows: int | None
    ) -> Sequence[Any]:
        """For a Function other than its own, which needs what the backward pass keeps."""
        return self.op(*tensors, *self.encode(options), True, rows, reserved.sms)

    def encode(self, options: tuple[Any, ...]) -> tuple[object, ...]:
        a, *rest = options
        if not self._activates:
            return a, *rest
        if a is None:
            return None, "", 1.0, None, 0.0, *rest
        return a.name, a.order, a.alpha, a.limit, a.up_offset, *rest

    def _eager(
        self, tensors: Sequence[Any], options: Any, check: Any, rows: Any, spare: bool
    ) -> Sequence[Any] | None:
        """The results, or None if the call needs the dispatcher after all."""
        inputs = with_copies(self.schedule, tensors, options) if scopes else tensors
        sms = reserved.sms
        found = plan.find(self.schedule, inputs, options, None, spare, rows, check, sms)
        if found is None:
            return None
        runner, keep, addresses, leading, tokens, count = found
        if not keep:
            return runner(inputs, addresses, leading, tokens, count)
        if self.derivative is None:
            return None
        run = functools.partial(runner, inputs, addresses, leading, tokens, count)
        return self._apply(*tensors, Call(tensors, options, True, rows, sms), run, True)

    def _run(self, call: Call) -> Sequence[Any]:
        tensors = with_copies(self.schedule, call.tensors, call.options)
        return plan.run(self.schedule, tensors, *call[1:])

    def _dispatched(self, function: Callable[[Call], Sequence[Any]], *arguments: Any) -> Any:
        """An op's result cannot be absent, so an empty tensor stands for it."""
        results = function(self._decode(arguments))[: self.results]
        filled = tuple([arguments[0].new_empty(0) if x is None else x for x in results])
        return filled[0] if self.results == 1 else filled or None

    def _record(self, op: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        def run() -> Sequence[Any]:
            results = op(*arguments[:-3], True, *arguments[-2:])
            return [results] if self.results == 1 else results

        call = self._decode(arguments)._replace(keep=True)
        results = self._apply(*call.tensors, call, run, False)
        return results[0] if self.results == 1 else results

    def _decode(self, arguments: Sequence[Any]) -> Call:
        count = len(self.schedule.inputs)
        fields = [tuple(x) if isinstance(x, list) else x for x in arguments[count:-3]]
        if self._activates:
            fields[:5] = [_activation(*fields[:5])]
        return Call(arguments[:count], self.schedule.options(*fields), *arguments[-3:])


@functools.lru_cache
def _activation(
    name: str | None, order: str, alpha: float, limit: float | None, up_offset: float
) -> Activation | None:
    if name is None:
        return None
    return Activation(name, order=order, alpha=alpha, limit=limit, up_offset=up_offset)


def _recorder(name: str, derivative: Derivative) -> Callable[..., Any]:
    """The `apply` of a Function of the tensors, the Call, what runs it, and whether it is eager."""
    save, differentiate, count = derivative

    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        call, run, ctx.eager = arguments[-3:]
        with private.below_autograd():
            results = run()
        ctx.options, ctx.reserved_sms = call.options, call.reserved_sms
        ctx.set_materialize_grads(False)
        save(ctx, call, results)
        if ctx.eager:
            return tuple(results[:count])
        ctx.mark_non_differentiable(*results[count:])
        return tuple(results)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        given = any(x is not None for x in grads[:count])
        sms = ctx.reserved_sms
        with reserve_sms(sms) if sms else _NO_SCOPE:
            results = differentiate(ctx, *grads[:count]) if given else ()
        return *results, *[None] * (len(ctx.needs_input_grad) - len(results))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    methods["_compiled_autograd_key"] = staticmethod(private.compiled_autograd_key)
    # A Function less what torch adds for torch.func, whose levels reach the op one at a time.
    function: Any = type(f"grouped_gemm_{name}", (private.SingleLevelFunction,), methods)
    return function.apply
