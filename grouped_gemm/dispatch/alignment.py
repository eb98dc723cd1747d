"""Gives kernels that move 16 bytes at a time operands that they can address."""

from collections.abc import Callable

from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

_ALIGNMENT = 16


def run_aligned(problem: Problem, run: Callable[[Problem], None]) -> None:
    """Calls `run` with aligned tensors, whose last dimension is contiguous.

    Only a stack of weights may come transposed instead. Whatever is not so is copied.
    """
    a, b, sizes, bias, out, trans_a, accumulate = problem
    if trans_a and _is_transposed(out):
        a, b, out = b, a, out.mT
    if not _is_aligned(a, -1):
        a = _padded_like(a).copy_(a)
    if not trans_a and _is_transposed(b):
        if not _is_aligned(b, -2):
            b = _padded_like(b.mT).mT.copy_(b)
    elif not _is_aligned(b, -1):
        b = _padded_like(b).copy_(b)

    # A store may write all of the 16 bytes in which a row ends.
    if _is_aligned(out, -1) and out.shape[-1] * out.element_size() % _ALIGNMENT == 0:
        run(Problem(a, b, sizes, bias, out, trans_a, accumulate))
        return
    result = _padded_like(out)
    run(Problem(a, b, sizes, bias, result, trans_a, False))
    (out.add_ if accumulate else out.copy_)(result)


def _is_transposed(stack: Tensor) -> bool:
    return stack.stride(-1) != 1 and stack.stride(-2) == 1


def _is_aligned(tensor: Tensor, contiguous: int) -> bool:
    """Whether dimension `contiguous` is so, and each line along it starts on 16 bytes."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    del sizes[contiguous]
    if strides.pop(contiguous) != 1 or tensor.data_ptr() % _ALIGNMENT:
        return False
    step = _ALIGNMENT // tensor.element_size()
    return all(size == 1 or stride % step == 0 for size, stride in zip(sizes, strides, strict=True))


def _padded_like(tensor: Tensor) -> Tensor:
    *leading, columns = tensor.shape
    padding = -columns % (_ALIGNMENT // tensor.element_size())
    return tensor.new_empty(*leading, columns + padding)[..., :columns]
