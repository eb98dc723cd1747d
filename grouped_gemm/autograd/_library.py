"""Defines custom ops, and says when a call must pass through torch's dispatcher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from grouped_gemm.runtime import private

_LIBRARY = torch.library.Library("grouped_gemm", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    record: Callable[[Callable[..., Any], tuple[Any, ...]], Any] | None = None,
) -> Any:
    """Returns the op. It has no forward mode.

    If an input needs a gradient, `record` is called with the op below autograd, and the arguments.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.grouped_gemm, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)

    def below_autograd(*arguments: Any) -> Any:
        # Below views too: a result that is a slice of a temporary must allow in-place changes.
        with private.below_autograd():
            return op(*arguments)

    def under_transforms(*arguments: Any) -> Any:
        """A Function turns both modes off, but the transforms outside this one still need them."""
        with torch.enable_grad(), private.forward_mode(True):
            return below_autograd(*arguments)

    def kernel(*arguments: Any) -> Any:
        if private.in_forward_mode() and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"grouped_gemm::{name} has no forward-mode derivative, which jvp, jacfwd and "
                "forward_ad need; expected reverse mode"
            )
        trains = any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
        if not (trains and torch.is_grad_enabled()):
            return below_autograd(*arguments)
        if record is None:
            raise ValueError(
                f"an input requires grad, but {name} has no autograd; expected no_grad()"
            )
        # As torch's own ops do, it records itself for one of torch.func's levels at a time.
        transformed = private.has_transforms()
        with private.single_level() if transformed else nullcontext():
            return record(under_transforms if transformed else below_autograd, arguments)

    _LIBRARY.impl(name, kernel, "Autograd")
    return op


def is_watched() -> bool:
    """By a mode, a transform, a tracer or the profiler."""
    return _is_traced() or private.has_function_modes() or private.is_profiled()


def must_dispatch() -> bool:
    """Of those that watch, the profiler needs only a name, and a default device nothing."""
    return _is_traced() or not private.has_only_default_devices()


@contextmanager
def undispatched(name: str, tensors: Sequence[Any]) -> Iterator[None]:
    """Shows the profiler an op that does not pass through the dispatcher."""
    record = private.profiled(name, list(tensors))
    with private.without_function_modes(), record:
        yield


def _is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or private.dispatch_modes()
        or private.has_transforms()
        or private.in_forward_mode()
        or private.is_jit_tracing()
    )


def _has_tangent(x: object) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None
