"""Gives back ends that move 16 bytes at a time operands that they can address.

A tensor is aligned if its last dimension is contiguous and each line along it starts on 16 bytes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grouped_gemm.dispatch.problem import Problem

_ALIGNMENT = 16
Run = Callable[[Problem], Tensor | None]


def with_aligned_inputs(
    problem: Problem, run: Run, *, distinct_lines: bool = False
) -> Tensor | None:
    """Calls `run` with a and b aligned, if need be by a copy. A stack b may come transposed.

    A transposed stack `out` becomes a plain one, by exchanging a and b.
    """
    a, b, sizes, bias, out, trans_a, accumulate = problem
    if not trans_a and are_packed(a, b):
        return run(problem)
    if exchange := exchanges(problem):
        a, b, out = b, a, out.mT
    a = aligned(a, distinct_lines)
    b = (aligned if trans_a else aligned_either_way)(b, distinct_lines)
    result = run(Problem(a, b, sizes, bias, out, trans_a, accumulate))
    return result.mT if exchange and result is not None else result


def exchanges(problem: Problem) -> bool:
    return problem.trans_a and is_transposed(problem.out)


def with_aligned_output(problem: Problem, fill: Run) -> Tensor | None:
    """Has `fill` write to `out` if that is aligned, and otherwise to a tensor that it returns."""
    out = problem.out
    # A store may write all of the 16 bytes in which a row ends.
    if is_packed(out) or (_is_aligned(out, -1, True) and _padding(out) == 0):
        return fill(problem)
    return in_temporary(problem, fill)


def in_temporary(problem: Problem, fill: Run) -> Tensor:
    result = _aligned_like(problem.out)
    fill(problem._replace(out=result, accumulate=False))
    return result


def with_whole_vectors(problem: Problem, run: Run) -> Tensor | None:
    """Calls `run` with K and N padded by zeros to multiples of 16 bytes."""
    a, b, sizes, bias, out, trans_a, _ = problem
    k, n = _padding(a), _padding(b)
    if k == n == 0:
        return run(problem)

    *leading, rows, columns = out.shape
    whole = Problem(
        padded(a, k),
        padded(b, n) if trans_a else padded(b, n, k),
        sizes,
        None if bias is None else padded(bias, n),
        out.new_empty(*leading, rows + k * trans_a, columns + n),
        trans_a,
        False,
    )
    result = run(whole)
    return (whole.out if result is None else result)[..., :rows, :columns]


def aligned(tensor: Tensor, distinct_lines: bool = False) -> Tensor:
    """The tensor, or an aligned copy. With distinct_lines, broadcast lines are copied too."""
    if is_packed(tensor) or _is_aligned(tensor, -1, distinct_lines):
        return tensor
    return _aligned_like(tensor).copy_(tensor)


def aligned_either_way(stack: Tensor, distinct_lines: bool) -> Tensor:
    """Likewise, but a transposed stack stays so."""
    if is_transposed(stack):
        return aligned(stack.mT, distinct_lines).mT
    return aligned(stack, distinct_lines)


def flat(x: Tensor) -> Tensor:
    """Contiguous and on 16 bytes. A tensor saved so may come back from a hook in any layout."""
    return x if is_flat(x) else x.clone(memory_format=torch.contiguous_format)


def is_flat(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0


def is_packed(x: Tensor) -> bool:
    """The usual way to be aligned, and the quickest to check: contiguous, in whole vectors."""
    line = x.shape[-1] * x.element_size()
    return x.is_contiguous() and (x.data_ptr() | line) % _ALIGNMENT == 0 and x.numel() > 0


def are_packed(a: Tensor, b: Tensor) -> bool:
    """Likewise for a product's operands, of which b may be transposed."""
    return is_packed(a) and is_packed(b if b.stride(-1) == 1 else b.mT)


def is_transposed(stack: Tensor) -> bool:
    return stack.stride(-1) != 1 and stack.stride(-2) == 1


def _is_aligned(tensor: Tensor, along: int, distinct_lines: bool) -> bool:
    shape, strides = tensor.shape, tensor.stride()
    if strides[along] != 1 or tensor.data_ptr() % _ALIGNMENT:
        return False
    step = _ALIGNMENT // tensor.element_size()
    least = shape[along] if distinct_lines else 0
    for dim in range(-len(shape), 0):
        if dim != along and (strides[dim] % step or strides[dim] < least) and shape[dim] != 1:
            return False
    return True


def _padding(tensor: Tensor) -> int:
    return -tensor.shape[-1] % (_ALIGNMENT // tensor.element_size())


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An aligned tensor on the device of `like`."""
    *leading, columns = shape
    padding = -columns % (_ALIGNMENT // dtype.itemsize)
    whole = like.new_empty(*leading, columns + padding, dtype=dtype)
    return whole[..., :columns] if padding else whole


def _aligned_like(tensor: Tensor) -> Tensor:
    return empty(tensor, tensor.shape, tensor.dtype)


def padded(x: Tensor, *amounts: int) -> Tensor:
    """With that many zeros at the end of the last dimension, of the one before it, and so on."""
    if not any(amounts):
        return x
    # F.pad has no FP8, and in torch 2.6 and 2.7 refuses to leave a dimension empty.
    ends = (0,) * (x.dim() - len(amounts)) + amounts[::-1]
    result = x.new_zeros([size + end for size, end in zip(x.shape, ends, strict=True)])
    result[tuple(slice(size) for size in x.shape)] = x
    return result
