"""Defines our custom ops. Library.define costs the host far less than custom_op does."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("grouped_gemm", "FRAGMENT")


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

    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"grouped_gemm::{name} has no derivative: only gmm has a second")

    if "!" not in schema:  # an op that writes to an argument cannot have autograd
        setup, backward = autograd or (None, refuse)
        torch.library.register_autograd(op, backward, setup_context=setup, lib=_LIBRARY)
    return op
