"""Runs a plan on a call's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from grouped_gemm import runtime
from grouped_gemm.backends import make_program
from grouped_gemm.plan._plan import Plan
from grouped_gemm.runtime import private
from grouped_gemm.steps import ROWS, TOKENS, Count, Run, Value, dense_strides

# Plain tuples, which unpack fastest. This one has a buffer, its type, what its first dimension
# counts, its other sizes and its strides.
_Allocation = tuple[int, torch.dtype, Count | None, tuple[int, ...], tuple[int, ...]]
_Prepared = tuple[
    Callable[..., Any],
    tuple[object, ...],
    list[tuple[int, Value, bool]],
    list[tuple[int, bool]],
    _Allocation | None,
]
_Stage = tuple[
    list[_Allocation], Callable[[int, int, list[int]], None] | None, _Prepared | None, list[int]
]


class Runner:
    """It holds no tensor and no address, so threads, streams and graphs may share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.rows = plan, plan.rows
        spec, device = plan.spec, plan.spec.device
        self._gpu = device.index if device.type == "cuda" else None
        self._allocate = runtime.allocator(device)
        last = len(spec.schedule.inputs) - 1
        self._out = last if spec.schedule.has_out and spec.operands[last] else None
        # The last blank stays, and stands for an absent result.
        self._blanks, self._nulls = [None] * (len(plan.buffers) + 1), [0] * len(plan.buffers)
        self._outputs = [-1 if buffer is None else buffer for buffer in plan.outputs]
        self._stages: list[_Stage] = []
        for allocates, work, temporaries, frees in plan.stages:
            run = _prepared(work, plan) if isinstance(work, Run) else None
            program = None
            if work and isinstance(work, list):
                program = make_program(work, temporaries, device, spec.reserved_sms)
            self._stages.append((list(map(_allocation, allocates)), program, run, frees))

    def __call__(
        self,
        inputs: Sequence[Any],
        addresses: list[int],
        leading: Sequence[int],
        tokens: int,
        rows: int,
    ) -> list[Any]:
        """`leading` has the tokens' dimensions, which results get too."""
        if self._gpu is not None and self._gpu != private.current_device():
            with torch.cuda.device(self._gpu):
                return self(inputs, addresses, leading, tokens, rows)
        tensors = [*inputs, *self._blanks]
        addresses += self._nulls
        for allocations, program, run, frees in self._stages:
            for buffer, dtype, count, shape, strides in allocations:
                if count is TOKENS and len(leading) != 1:
                    strides = dense_strides(shape := (*leading, *shape))
                elif count is not None:
                    shape = (tokens if count is TOKENS else rows, *shape)
                tensors[buffer] = made = self._allocate(shape, strides, dtype)
                addresses[buffer] = made.data_ptr()
            if program is not None:
                program(tokens, rows, addresses)
            elif run is not None:
                _run(run, tensors, addresses, leading, tokens, rows)
            for buffer in frees:
                tensors[buffer] = None
        if self._out is not None:
            increment_version(inputs[self._out])
        return list(map(tensors.__getitem__, self._outputs))


def _prepared(run: Run, plan: Plan) -> _Prepared:
    """With the places of the arguments that change from call to call, and the result's layout."""
    wholes = {*plan.spec.values(), *plan.buffers.values()}
    each = list(enumerate(run.arguments))
    views = [(i, x, x in wholes and bool(x.strides)) for i, x in each if isinstance(x, Value)]
    counts = [(i, x is TOKENS) for i, x in each if isinstance(x, Count)]
    result = None if run.result is None else _allocation(plan.buffers[run.result.buffer])
    return run.function, run.arguments, views, counts, result


def _run(
    run: _Prepared,
    tensors: list[Any],
    addresses: list[int],
    leading: Sequence[int],
    tokens: int,
    rows: int,
) -> None:
    function, (*arguments,), views, counts, allocation = run
    for place, x, is_whole in views:
        tensor = tensors[x.buffer]
        as_it_is = is_whole and tensor.stride() == x.strides and len(leading) == 1
        arguments[place] = tensor if as_it_is else _view(tensor, x, tokens, rows)
    for place, is_tokens in counts:
        arguments[place] = tokens if is_tokens else rows
    result = function(*arguments)
    if allocation is None:
        return
    buffer, _, count, shape, strides = allocation
    if count is None and result.stride() != strides:
        result.as_strided_(shape, strides)
    elif count is TOKENS and len(leading) != 1:
        result.resize_((*leading, *shape))
    tensors[buffer], addresses[buffer] = result, result.data_ptr()


def _allocation(x: Value) -> _Allocation:
    if x.shape and isinstance(x.shape[0], Count):
        return x.buffer, x.dtype, x.shape[0], x.shape[1:], x.strides
    return x.buffer, x.dtype, None, x.shape, x.strides


def _view(tensor: Tensor, x: Value, tokens: int, rows: int) -> Tensor:
    shape = tuple([tokens if n is TOKENS else rows if n is ROWS else n for n in x.shape])
    if not x.strides:
        return tensor.reshape(shape)
    if tensor.shape == shape and tensor.stride() == x.strides:
        return tensor
    return tensor.as_strided(shape, x.strides, tensor.storage_offset() + x.offset)
