"""The one way from a call to its launches: describe it, and look its plan up."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import runtime
from grouped_gemm.plan._runner import Runner
from grouped_gemm.plan._spec import FIXED, SLOTS, Schedule, Spec
from grouped_gemm.plan._steps import choose
from grouped_gemm.runtime import private
from grouped_gemm.runtime.layout import ALIGNMENT, overlaps
from grouped_gemm.steps import ROWS

MOST_SPECS = 1024
_OF_COPIES = (FIXED,) * 6
_PLAIN = (Tensor, torch.nn.Parameter)
# By Spec, with a runner for each range of row counts.
_runners: dict[tuple[object, ...], tuple[Runner, ...]] = {}
_lock = threading.Lock()


def find(
    schedule: Schedule,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    keep: bool | None = None,
    spare: bool = False,
    rows: int | None = None,
    check: functools.partial[None] | None = None,
    reserved_sms: int = 0,
) -> tuple[Any, ...] | None:
    """The call's runner, whether it keeps, and what else the runner takes besides the tensors.

    It runs on every call and before any check, so it is lean, and takes any arguments.

    Args:
        keep: None for a call that has not come through torch's dispatcher. That keeps if autograd
            will record it; and gets None if a tensor is special, and so needs the dispatcher.
        rows: only needed where no tensor has that many. Else there is one for each slot.
        check: may raise. It runs only before planning, so it must look at nothing but the Spec
            and the limit on rows: a hit then proves that it would pass again.
    """
    eager, trains, leading = keep is None, False, None
    operands: list[Any] = [None] * len(tensors)
    addresses, each_counts = [0] * len(tensors), schedule.counts(tensors, options) + _OF_COPIES
    for index, x in enumerate(tensors):
        if x is None:
            continue
        try:
            if eager and (type(x) not in _PLAIN or x.is_neg()):
                return None
            addresses[index], shape, counts = (address := x.data_ptr()), x.shape, each_counts[index]
        except RuntimeError:  # it has no storage
            return None
        if eager and not address:  # nor have meta tensors, or the zeros that autograd makes
            return None
        trains = trains or x.requires_grad
        if counts is FIXED:
            strides = x.stride()
        else:
            if leading is None:
                dims = len(leading := shape[:-1])
                shape = (shape[-1],) if shape else ()
            elif counts is ROWS:
                rows, shape = shape[0], shape[1:]
            else:
                shape = shape[dims:] if shape[:dims] == leading else None
            rows = x.numel() if counts is SLOTS and rows is None else rows
            strides = () if x.is_contiguous() else _line_strides(x, shape)
        operands[index] = x.dtype, x.device, not address % ALIGNMENT, counts, shape, strides
    if operands[0] is None or leading is None:
        return None

    out = tensors[last := len(schedule.inputs) - 1] if schedule.has_out else None
    key = (
        schedule,
        options,
        tuple(operands),
        dims,
        keep := trains and torch.is_grad_enabled() if eager else keep,
        spare,
        out is not None and overlaps(out, tensors[:last]),
        reserved_sms,
        operands[0][0] is torch.float32 and runtime.allows_tf32(torch.float32),
        private.is_deterministic(),
        private.variable(b"GROUPED_GEMM_BACKEND"),
        private.variable(b"CUDA_LAUNCH_BLOCKING") == b"1",
        check and check.func,
    )
    tokens = leading.numel()
    rows = tokens if rows is None else rows
    try:
        for runner in _runners[key]:
            if rows in runner.rows:
                return runner, keep, addresses, leading, tokens, rows
    except (KeyError, TypeError):  # the check will name an argument that cannot be hashed
        pass
    if check is not None:
        check()
    return _plan(key, rows), keep, addresses, leading, tokens, rows


def run(
    schedule: Schedule,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    keep: bool = False,
    rows: int | None = None,
    reserved_sms: int = 0,
) -> list[Any]:
    """A call whose tensors are plain, and checked already."""
    runner, _, *rest = find(schedule, tensors, options, keep, False, rows, None, reserved_sms) or ()
    return runner(tensors, *rest)


def clear() -> None:
    with _lock:
        _runners.clear()


def _plan(key: tuple[Any, ...], rows: int) -> Runner:
    spec = Spec(*key)
    plan = choose(spec, rows, runtime.machine(spec.device))
    for message in plan.warnings:
        _warn_once(message)
    if os.environ.get("GROUPED_GEMM_SHOW_PLANS") == "1":
        print(f"grouped_gemm plans {plan}", file=sys.stderr)
    runner = Runner(plan)
    with _lock:
        _runners[key] = (*_runners.pop(key, ()), runner)
        if len(_runners) > MOST_SPECS:
            del _runners[next(iter(_runners))]
    return runner


def _line_strides(x: Tensor, columns: Sequence[int] | None) -> tuple[int, ...] | None:
    return x.stride() if x.dim() == 2 and columns and len(columns) == x.stride(1) == 1 else None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
