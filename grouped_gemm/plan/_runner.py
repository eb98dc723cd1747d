"""Runs a plan on a call's tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from grouped_gemm.backends import make_program
from grouped_gemm.plan._plan import Plan
from grouped_gemm.steps import ROWS, TOKENS, Count, Run, Value


class Runner:
    """It holds no tensor and no address, so threads, streams and graphs may share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.rows = plan, plan.rows
        self._blanks, self._nulls = [None] * len(plan.buffers), [0] * len(plan.buffers)
        self._stages: list[tuple[Any, ...]] = []
        for allocates, work, temporaries, frees in plan.stages:
            run = work if isinstance(work, Run) else None
            program = None
            if work and isinstance(work, list):
                program = make_program(work, temporaries, plan.spec.device)
            self._stages.append((list(map(_allocation, allocates)), program, run, frees))

    def __call__(
        self, inputs: Sequence[Any], addresses: list[int], leading: Any, tokens: int, rows: int
    ) -> list[Any]:
        """`leading` has the tokens' dimensions, which results get too."""
        first, tensors = inputs[0], [*inputs, *self._blanks]
        addresses += self._nulls
        for allocations, program, run, frees in self._stages:
            for buffer, dtype, count, shape, strides in allocations:
                if count is not None:
                    shape = (*leading, *shape) if count is TOKENS else (rows, *shape)
                if strides is None:
                    tensors[buffer] = first.new_empty(shape, dtype=dtype)
                else:
                    tensors[buffer] = first.new_empty_strided(shape, strides, dtype=dtype)
                addresses[buffer] = tensors[buffer].data_ptr()
            if program is not None:
                program(tokens, rows, addresses)
            elif run is not None:
                self._run(run, tensors, addresses, leading, {TOKENS: tokens, ROWS: rows})
            for buffer in frees:
                tensors[buffer] = None
        return [None if buffer is None else tensors[buffer] for buffer in self.plan.outputs]

    def _run(
        self, run: Run, tensors: list[Any], addresses: list[int], leading: Any, counts: Any
    ) -> None:
        def resolve(x: object) -> object:
            if isinstance(x, Value):
                return _view(tensors[x.buffer], x, counts)
            return counts[x] if isinstance(x, Count) else x

        result = run.function(*map(resolve, run.arguments))
        if run.result is None:
            return
        buffer, _, count, shape, strides = _allocation(self.plan.buffers[run.result.buffer])
        if strides is not None:
            result.as_strided_(shape, strides)
        elif count is TOKENS and len(leading) != 1:
            result.resize_((*leading, *shape))
        tensors[buffer], addresses[buffer] = result, result.data_ptr()


def _allocation(x: Value) -> tuple[Any, ...]:
    if x.shape and isinstance(x.shape[0], Count):
        return x.buffer, x.dtype, x.shape[0], x.shape[1:], None
    return x.buffer, x.dtype, None, x.shape, None if x.is_contiguous else x.strides


def _view(tensor: Tensor, x: Value, counts: dict[Any, int]) -> Tensor:
    shape = tuple([counts[size] if isinstance(size, Count) else size for size in x.shape])
    if not x.strides:
        return tensor.reshape(shape)
    if tensor.shape == shape and tensor.stride() == x.strides:
        return tensor
    return tensor.as_strided(shape, x.strides, tensor.storage_offset() + x.offset)
