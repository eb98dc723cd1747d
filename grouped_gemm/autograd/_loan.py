"""Lends `input_grad_out` to autograd, for one gradient at a time.

Autograd takes a gradient's memory for its own. A leaf keeps it as its `.grad`, which the buffer's
next use would overwrite. So a loan follows the memory from node to node, and gives a leaf a copy.
"""

from typing import Any

from torch import Tensor

from grouped_gemm.autograd import _engine
from grouped_gemm.runtime import private
from grouped_gemm.runtime.layout import overlaps

_loans: dict[int, "_Loan"] = {}  # by address


def require_free(buffer: Tensor) -> None:
    loan = _loans.get(buffer.data_ptr())
    if loan is not None and loan.task == private.backward_id():
        raise RuntimeError(
            "input_grad_out still holds another call's gradient, which this backward pass has not "
            "used yet; expected a buffer for each of those calls"
        )


def lend(buffer: Tensor, node: Any) -> Tensor:
    """The gradient that lies in `buffer`, for that node."""
    grad = buffer.detach()
    return _Loan(grad).follow(node, grad) if grad.data_ptr() else grad


class _Loan:
    def __init__(self, buffer: Tensor) -> None:
        self.buffer, self.task = buffer, private.backward_id()
        self.holders = 0  # nodes that have been given the memory, and have not run

    def follow(self, node: Any, grad: Any) -> Any:
        if node is None or not _engine.has_memory(grad) or not overlaps(self.buffer, [grad]):
            return grad
        if _engine.accumulates(node):
            return grad.clone()
        self.holders += 1
        _loans[self.buffer.data_ptr()] = self
        following = [each for each, _ in node.next_functions]

        def pass_on(results: tuple[Any, ...], _: object) -> tuple[Any, ...]:
            handle.remove()
            results = tuple(map(self.follow, following, results))
            self.holders -= 1
            if not self.holders:
                _loans.pop(self.buffer.data_ptr(), None)
            return results

        def forget() -> None:
            """The node has not run if `autograd.grad` returns its gradient."""
            handle.remove()
            _loans.pop(self.buffer.data_ptr(), None)

        handle = node.register_hook(pass_on)
        private.after_backward(forget)
        return grad
