"""keep_fp8_weights: a scope in which each weight is cast to FP8 once.

A copy belongs to a tensor object, and never to an address, which FSDP2 gives to one layer after
another. It is looked up when an op runs, so compiled code finds it too.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from grouped_gemm import plan
from grouped_gemm.plan import Options, Schedule
from grouped_gemm.runtime.checks import FLOATS

# In torch's own thread-local state, which follows a backward pass to the threads that run it.
_KEY = "grouped_gemm.keep_fp8_weights"


class _Scope:
    def __init__(self) -> None:
        self.capturing = _is_capturing()
        self.copies = WeakIdKeyDictionary()  # by owner, and then by use: a version and a copy
        self.origins = WeakIdKeyDictionary()  # owner and views, of tensors that stand for a weight

    def copy_of(self, weight: Tensor, x: Tensor, options: Options) -> Sequence[Tensor | None]:
        owner, views = self.owner(weight)
        # Anything else might be a buffer that compiled code fills anew.
        if not (isinstance(owner, nn.Parameter) or weight.requires_grad):
            return None, None
        stream = torch._C._cuda_getCurrentRawStream(x.device.index) if x.is_cuda else None
        use, kept = (views, stream, options), self.copies.setdefault(owner, {})
        version = 0 if owner.is_inference() else owner._version
        if use not in kept or kept[use][0] != version:
            with torch.no_grad():
                kept[use] = version, plan.run(plan.CAST, (x, weight), options)
        return kept[use][1]

    def owner(self, weight: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The tensor that it comes from, and how."""
        if weight in self.origins:
            return self.origins[weight]
        base = weight if weight._base is None else weight._base
        view = weight.shape, weight.stride(), weight.storage_offset(), weight.dtype
        owner, views = self.origins.get(base, (base, ()))
        return owner, (*views, view)


@contextlib.contextmanager
def keep_fp8_weights() -> Iterator[None]:
    """Within it, precision="fp8" casts each weight once, and the weights must not change.

    Put it around the forward and backward passes of one step's microbatches.
    """
    outer, scope = _current(), _current_for_calls() or _Scope()
    torch._C._stash_obj_in_tls(_KEY, scope)
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls(_KEY, outer)
        if scope is not outer:
            scope.copies.clear()
            scope.origins.clear()


def with_copies(schedule: Schedule, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
    """An op's inputs, with the scope's copies of its weights. They may not be checked yet."""
    scope, x = _current_for_calls(), tensors[0]
    if scope is None or options.precision != "fp8" or not _is_plain(x) or x.dim() == 0:
        return tensors
    inputs = list(tensors)
    for place, copy, transposed in schedule.weights(options):
        weight = inputs[place]
        if _is_plain(weight) and weight.dim() in (2, 3) and weight.dtype == x.dtype:
            wanted = Options(backend=options.backend, trans_b=transposed, precision="fp8")
            if weight.device == x.device and isinstance(options.backend, str | None):
                inputs[copy : copy + 2] = scope.copy_of(weight, x, wanted)
    return inputs


def note_autocast(made: Any, given: Any) -> None:
    """Autocast makes a new tensor on each call, which then shares the given weight's copies."""
    if made is not given and not torch.compiler.is_compiling() and (scope := _current()):
        owner, views = scope.owner(given)
        scope.origins[made] = owner, (*views, made.dtype)


def note_saving(ctx: Any, *weights: Tensor) -> None:
    """Under checkpointing or offloading, the backward pass gets new tensors for these."""
    scope = _current()
    found = map(scope.owner, weights) if scope and all(map(_is_plain, weights)) else ()
    ctx.weight_owners = [(weakref.ref(owner), views) for owner, views in found]


def note_restored(ctx: Any, *weights: Tensor) -> None:
    scope = _current()
    for weight, (reference, views) in zip(weights, ctx.weight_owners, strict=False):
        if scope and (owner := reference()) is not None and owner is not weight:
            scope.origins[weight] = owner, views


def _current() -> _Scope | None:
    return torch._C._get_obj_in_tls(_KEY) if torch._C._is_key_in_tls(_KEY) else None


def _current_for_calls() -> _Scope | None:
    """A graph may use only copies that it makes itself, on each replay."""
    scope = _current()
    return scope if scope and scope.capturing == _is_capturing() else None


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_plain(x: Any) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_dense and x.dtype in FLOATS and not (x.is_meta or x.is_neg() or x._is_zerotensor())
