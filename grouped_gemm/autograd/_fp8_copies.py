"""keep_fp8_weights: a scope in which each weight is cast to FP8 once.

A copy belongs to a tensor object, and never to an address, which FSDP2 gives to one layer after
another. It is looked up when an op runs, so compiled code finds it too.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from grouped_gemm import plan
from grouped_gemm.plan import CastOptions, Schedule
from grouped_gemm.runtime import private
from grouped_gemm.runtime.checks import FLOATS

scopes: list["_Scope"] = []  # of all threads, the innermost last


class _Scope:
    def __init__(self) -> None:
        self.thread, self.capturing = threading.get_ident(), _is_capturing()
        self.copies = WeakIdKeyDictionary()  # by owner, and then by use: a version and a copy
        self.origins = WeakIdKeyDictionary()  # owner and views, of tensors that stand for a weight

    def is_current(self) -> bool:
        """A graph may use only copies that it makes itself, on each replay."""
        return self.capturing == _is_capturing()

    def copy_of(self, weight: Tensor, x: Tensor, options: CastOptions) -> Sequence[Tensor | None]:
        owner, views = self.owner(weight)
        # Anything else might be a buffer that compiled code fills anew.
        if not (isinstance(owner, nn.Parameter) or weight.requires_grad):
            return None, None
        stream = private.current_stream(x.device.index) if x.is_cuda else None
        use, kept = (views, stream, options), self.copies.setdefault(owner, {})
        version = 0 if owner.is_inference() else private.version(owner)
        found = kept.get(use)
        if found is None or found[0] != version:
            with torch.no_grad():
                kept[use] = found = version, plan.run(plan.CAST, (x, weight), options)
        return found[1]

    @private.untraced
    def forget(self, *_: object) -> None:
        """After any optimiser's step. Neither a fused one nor FSDP2 leaves a mark on a weight."""
        for kept in list(self.copies.values()):
            kept.clear()

    def owner(self, weight: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The tensor that it comes from, and how."""
        if weight in self.origins:
            return self.origins[weight]
        base = weight if private.base(weight) is None else private.base(weight)
        view = weight.shape, weight.stride(), weight.storage_offset(), weight.dtype
        owner, views = self.origins.get(base, (base, ()))
        return owner, (*views, view)


@contextlib.contextmanager
def keep_fp8_weights() -> Iterator[None]:
    """Within it, `precision="fp8"` casts each weight once, and again after an optimiser's step.

    Put it around the forward and backward passes of a step's microbatches, or around the loop. The
    copies take two bytes for each weight, and are dropped on leaving.

    Examples:
        >>> layer = grouped_gemm.nn.MoE(16, 32, num_experts=4, top_k=2, precision="fp8")
        >>> with grouped_gemm.keep_fp8_weights():
        ...     for microbatch in torch.randn(3, 10, 16):
        ...         layer(microbatch).sum().backward()
    """
    if any(scope.is_current() and scope.thread == threading.get_ident() for scope in scopes[:]):
        yield
        return
    scopes.append(scope := _Scope())
    try:
        with register_optimizer_step_post_hook(scope.forget):
            yield
    finally:
        scopes.remove(scope)
        scope.copies.clear()
        scope.origins.clear()


def with_copies(schedule: Schedule, tensors: Sequence[Any], options: Any) -> Sequence[Any]:
    """An op's inputs, and then the scope's copies of its weights. They may not be checked yet."""
    x, is_fp8 = tensors[0], scopes and getattr(options, "precision", None) == "fp8"
    if is_fp8 and (dtype := getattr(options, "rows_dtype", None)) and isinstance(x, Tensor):
        x = x.new_empty(1, dtype=dtype)
    if not (is_fp8 and _is_plain(x) and x.dim() and isinstance(options.backend, str | None)):
        return tensors
    inputs = list(tensors)
    for place, transposed in schedule.weights(options):
        scope = _scope_of(weight := tensors[place])
        if (
            scope
            and weight.dim() in (2, 3)
            and (weight.dtype, weight.device) == (x.dtype, x.device)
        ):
            inputs += scope.copy_of(weight, x, CastOptions(options.backend, transposed))
        else:
            inputs += None, None
    return inputs


def note_autocast(made: Any, given: Any) -> None:
    """Autocast makes a new tensor on each call, which then shares the given weight's copies."""
    if made is not given and not torch.compiler.is_compiling() and (scope := _scope_of(given)):
        owner, views = scope.owner(given)
        scope.origins[made] = owner, (*views, made.dtype)


def note_saving(ctx: Any, *weights: Tensor) -> None:
    """Under checkpointing or offloading, the backward pass gets new tensors for these."""
    ctx.weight_owners = {}
    for index, weight in enumerate(weights):
        if scope := _scope_of(weight):
            owner, views = scope.owner(weight)
            ctx.weight_owners[index] = weakref.ref(owner), views


def note_restored(ctx: Any, *weights: Tensor) -> None:
    for index, (reference, views) in ctx.weight_owners.items():
        if (owner := reference()) is not weights[index] and (scope := _scope_of(owner)):
            scope.origins[weights[index]] = owner, views


def _scope_of(weight: Any) -> _Scope | None:
    """This thread's. Autograd's threads take one that has cast this weight already."""
    for scope in scopes[::-1] if _is_plain(weight) else ():
        if scope.is_current() and (
            scope.thread == threading.get_ident()
            or (private.backward_id() != -1 and scope.owner(weight)[0] in scope.copies)
        ):
            return scope
    return None


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_plain(x: Any) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_dense and x.dtype in FLOATS and not (x.is_meta or x.is_neg() or private.is_zeros(x))
