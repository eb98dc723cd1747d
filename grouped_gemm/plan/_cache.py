"""The one way from a call to its launches: describe it, look its plan up, and run that."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from grouped_gemm import runtime
from grouped_gemm.backends.sizes import is_blocking
from grouped_gemm.plan._chooser import choose
from grouped_gemm.plan._runner import Runner
from grouped_gemm.plan._spec import FIXED, SLOTS, Options, Schedule, Spec
from grouped_gemm.runtime.layout import ALIGNMENT
from grouped_gemm.steps import ROWS

MOST_SPECS = 1024
Check = Any  # a functools.partial, or None

# By Spec and by the checks that it passed. A Spec has a runner for each range of row counts.
_runners: dict[tuple[Any, ...], tuple[Runner, ...]] = {}
_lock = threading.Lock()


def run(
    schedule: Schedule,
    tensors: Sequence[Any],
    options: Options,
    keep: bool = False,
    spare: bool = False,
    rows: int | None = None,
    check: Check = None,
) -> list[Any]:
    """The schedule's results. `rows` is needed only where no tensor has that many.

    `check` may raise, and runs only before planning. So it must look at nothing but the Spec and
    whether the rows are past the limit: the key then proves that it would pass again.
    """
    fields, addresses, leading, counted = describe(schedule, tensors, options, keep, spare)
    tokens = leading.numel()
    if rows is None:
        rows = tokens if counted is None else counted
    key = fields, check and check.func
    try:
        known = _runners.get(key, ())
    except TypeError:  # an argument that cannot be hashed, which the check will name
        known = ()
    for runner in known:
        if rows in runner.rows:
            break
    else:
        if check is not None:
            check()
        runner = _plan(key, rows)
    results = runner(tensors, addresses, leading, tokens, rows)
    if schedule.inputs[-1] == "out" and tensors[-1] is not None:
        increment_version(tensors[-1])
    return results


def describe(
    schedule: Schedule, tensors: Sequence[Any], options: Options, keep: bool, spare: bool
) -> tuple[tuple[Any, ...], list[int], Any, int | None]:
    """A Spec's fields, the addresses, the tokens' dimensions, and the rows if a tensor has them.

    It runs on every call and before any check, so it is lean, and takes tensors of any shape.
    """
    first = tensors[0]
    leading = first.shape[:-1]
    dims, rows = len(leading), None
    operands: list[Any] = []
    addresses = []
    for x, counts in zip(tensors, schedule.counts(tensors, options), strict=False):
        if x is None:
            operands.append(None)
            addresses.append(0)
            continue
        address, shape = x.data_ptr(), x.shape
        if counts is FIXED:
            strides = x.stride()
        else:
            if counts is ROWS:
                rows, shape = shape[0], shape[1:]
            else:
                shape = shape[dims:] if x is first or shape[:dims] == leading else None
                rows = x.numel() if counts is SLOTS else rows
            strides = () if x.is_contiguous() else _line_strides(x, shape)
        operands.append((x.dtype, x.device, not address % ALIGNMENT, counts, shape, strides))
        addresses.append(address)
    out = tensors[-1] if schedule.inputs[-1] == "out" else None
    fields = (
        schedule,
        options,
        tuple(operands),
        first.dim(),
        keep,
        spare,
        out is not None and any(x is not None and _may_overlap(out, x) for x in tensors[:-1]),
        runtime.allows_tf32(first.dtype),
        os.environ.get("GROUPED_GEMM_BACKEND"),
        is_blocking(),
    )
    return fields, addresses, leading, rows


def clear() -> None:
    with _lock:
        _runners.clear()


def _plan(key: tuple[Any, ...], rows: int) -> Runner:
    spec = Spec(*key[0])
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


def _may_overlap(x: Tensor, y: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    first, second = sorted((x, y), key=Tensor.data_ptr)
    return second.data_ptr() < end(first)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
