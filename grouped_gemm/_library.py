"""Defines our custom ops. Library.define costs the host far less than custom_op does."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("grouped_gemm", "FRAGMENT")


def needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """`autograd` is (setup_context, backward). Without it, differentiating the op is an error."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.grouped_gemm, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if "!" not in schema:  # an op that writes to an argument cannot have autograd
        _LIBRARY.impl(name, _autograd_kernel(name, op, autograd), "Autograd")
    return op


def _autograd_kernel(
    name: str,
    op: Callable[..., Any],
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None,
) -> Callable[..., Any]:
    """What torch.library.register_autograd makes, less its walks over the schema on every call."""

    def below_autograd(*arguments: Any) -> Any:
        # Below views too: a result that is a slice of a temporary must allow in-place changes.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return op(*arguments)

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

    def kernel(*arguments: Any) -> Any:
        if needs_gradient(*arguments):
            return function.apply(*arguments)
        return below_autograd(*arguments)

    return kernel
