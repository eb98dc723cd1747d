"""Defines our custom ops, so that an eager call costs the host little."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("grouped_gemm", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)
Autograd = tuple[Callable[..., None], Callable[..., Any]]  # setup_context and backward


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if getattr(argument, "requires_grad", False):
                return True
    return False


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], autograd: Autograd | None = None
) -> Callable[..., Any]:
    """Returns a function that calls the op, which is its `op`.

    The function goes straight to `run` when torch's dispatcher would do nothing else. Without
    `autograd`, differentiating it is an error, and forward mode always is.

    Pass False for an argument named `keep`. The op sets it when autograd records the call, which
    no caller can know: vmap hides requires_grad, and an exported program outlives it.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.grouped_gemm, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    _LIBRARY.impl(name, _with_autograd(op, op, autograd, eager=False), "Autograd")
    direct = _with_autograd(op, run, autograd, eager=True)
    tensors = [
        i for i, argument in enumerate(op._schema.arguments) if "Tensor" in str(argument.type)
    ]

    def call(*arguments: Any) -> Any:
        if needs_dispatcher([arguments[i] for i in tensors if arguments[i] is not None]):
            return op(*arguments)
        return direct(*arguments)

    call.op = op  # type: ignore[attr-defined]
    return call


def needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether a mode, a transform, a tracer or the profiler is watching, or a tensor is special."""
    c = torch._C
    if (
        torch.compiler.is_compiling()
        or c._len_torch_dispatch_stack()
        or c._is_torch_function_mode_enabled()
        or c._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or c._is_tracing()
        or c._autograd._profiler_enabled()
    ):
        return True
    for x in tensors:
        # Meta tensors, and the zeros that autograd keeps no memory for, have no address.
        if not (type(x) in _PLAIN and c._has_storage(x) and x.data_ptr() and not x.is_neg()):
            return True
    return False


def eager_apply(function: Any) -> Callable[..., Any]:
    """Its `apply`, less what torch adds for functorch: for calls that need no dispatcher."""
    return super(torch.autograd.Function, function).apply


def _with_autograd(
    op: Any, run: Callable[..., Any], autograd: Autograd | None, eager: bool
) -> Callable[..., Any]:
    """What torch.library.register_autograd makes, less its walks over the schema on every call."""
    name, names = op._opname, [argument.name for argument in op._schema.arguments]
    keep = names.index("keep") if "keep" in names else None

    def below_autograd(*arguments: Any) -> Any:
        # Below views too: a result that is a slice of a temporary must allow in-place changes.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return run(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = below_autograd(*arguments)
        if autograd:
            autograd[0](ctx, arguments, output)
        return tuple(output) if isinstance(output, list) else output

    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"grouped_gemm::{name} has no derivative: only gmm has a second")

    backward = autograd[1] if autograd else refuse
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"grouped_gemm_{name}", (torch.autograd.Function,), methods)
    apply = eager_apply(function) if eager else function.apply

    def kernel(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"grouped_gemm::{name} has no forward-mode derivative, which jvp, jacfwd and "
                "forward_ad need; expected reverse mode"
            )
        if not needs_gradient(*arguments):
            return below_autograd(*arguments)
        if op._schema.is_mutable:
            raise ValueError("an input requires grad, but out= has no autograd; expected no_grad()")
        if keep is not None:
            arguments = (*arguments[:keep], True, *arguments[keep + 1 :])
        return apply(*arguments)

    return kernel


def _has_tangent(x: object) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None
