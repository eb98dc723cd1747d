"""The `torch` back end: one torch.mm per expert, on any device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import runtime
from grouped_gemm.backends import fp8
from grouped_gemm.backends._kernel import Kernel
from grouped_gemm.runtime import private
from grouped_gemm.runtime.checks import FLOATS
from grouped_gemm.steps import Builder, Product, Quantized, Rows, Weights, dense_strides

_BLOCK = 64  # of the depth, in cuBLAS's 16-bit kernels


def _lower(builder: Builder, product: Product, in_fp8: bool = False) -> None:
    b, groups = product.b, product.groups
    sizes, starts, zeroes = groups.sizes, groups.starts, groups.zero_unused
    rest = product.a, sizes, starts, product.bias, product.out, product.accumulate, zeroes
    if product.fp8:
        _lower(builder, wide := fp8.widened(builder, product), in_fp8=True)
        rounded = (
            builder.contiguous(wide.out, product.out.dtype) if product.accumulate else wide.out
        )
        builder.copy(rounded, product.out, product.accumulate)
    elif _suits_torchs_loop(builder, product):
        builder.produce(product.out, _torchs_loop, product.a, b, sizes)
    elif product.trans_a:
        builder.run(_outer_loop, product.a, b, sizes, starts, product.out, product.accumulate)
    elif isinstance(b, Quantized) and product.accumulate:  # rounded first, as by the kernels
        result = builder.empty(product.out.shape, product.out.dtype)
        _lower(builder, product._replace(out=result, accumulate=False))
        builder.copy(result, product.out, accumulate=True)
    elif isinstance(b, Quantized):
        builder.run(_quantized_loop, *b.parts, b.packing, b.transposed, in_fp8, *rest)
    else:
        builder.run(_loop, b, *rest)


def may_lose_tail(like: Tensor, depth: int) -> bool:
    """Whether cuBLAS might leave out a sum's last terms. See loses_tail in blaslt/quirks.hpp.

    torch does not say into how many parts a product is cut, so this allows for any count.
    """
    at_risk = like.is_cuda and 0 < depth % _BLOCK < depth // _BLOCK
    return at_risk and like.element_size() == 2 and runtime.machine(like.device).sm >= 90


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """Autocast leaves these in-place and out= calls alone."""
    if a.dtype != out.dtype:  # widening is exact, so the output gets the unrounded sum
        a, b, bias = a.float(), b.float(), None if bias is None else bias.float()
    if may_lose_tail(a, depth := a.shape[1]):
        whole = depth - depth % _BLOCK
        rest = _unrounded(a[:, whole:], b[whole:])
        for addend in (bias, out if accumulate else None):
            rest = rest if addend is None else rest.add_(addend)
        torch.add(_unrounded(a[:, :whole], b[:whole]), rest, out=out)
    elif bias is not None:
        torch.addmm(out + bias if accumulate else bias, a, b, out=out)
    elif accumulate:
        out.addmm_(a, b)
    else:
        torch.mm(a, b, out=out)


def _unrounded(a: Tensor, b: Tensor) -> Tensor:
    """Of 16-bit matrices on a GPU, in fp32."""
    out = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    if torch.__version__ < "2.8":
        return torch.mm(a.float(), b.float(), out=out)
    return torch.mm(a, b, out_dtype=torch.float32, out=out)


def _suits_torchs_loop(builder: Builder, product: Product) -> bool:
    """On the CPU, torch's grouped op is the same loop in C++. It makes its own result."""
    a, b, out, machine = product.a, product.b, product.out, builder.machine
    if machine.device.type != "cpu" or machine.torch_version < (2, 9) or isinstance(b, Quantized):
        return False
    if product.bias or product.accumulate or product.groups.starts:
        return False
    if out.dtype != a.dtype or a.dtype == torch.float64:
        return False
    lines = a, b.mT if len(b.shape) == 3 and b.is_transposed else b, out
    return out == builder.buffers.get(out.buffer) and all(
        x.is_aligned(True)
        and x.strides == dense_strides(x.shape)
        and not (x.padding or builder.is_empty(x))
        for x in lines
    )


def _torchs_loop(a: Tensor, b: Tensor, sizes: Tensor) -> Tensor:
    ends = sizes.cumsum(0, dtype=torch.int32)
    if b.dim() == 2:
        return private.grouped_mm(a.T, b, ends)
    out = private.grouped_mm(a, b, ends)
    if (used := ends.tolist()[-1]) < a.shape[0]:
        out[used:].zero_()
    return out


def _loop(b: Tensor, *rest: Any) -> None:
    _each_expert(b.__getitem__, *rest)


def _quantized_loop(*arguments: Any) -> None:
    """Dequantises an expert at a time."""
    packing, transposed, in_fp8, a, *rest = arguments[4:]
    weight = packing.holding(*arguments[:4])

    def matrix(expert: int) -> Tensor:
        plain = weight.matrix(expert).dequantize(a.dtype, in_fp8)[0]
        return plain.T if transposed else plain

    _each_expert(matrix, a, *rest)


def _each_expert(
    matrix: Callable[[int], Tensor],
    a: Tensor,
    sizes: Tensor | None,
    starts: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    accumulate: bool,
    zero_unused: bool,
) -> None:
    counts = [len(a)] if sizes is None else sizes.tolist()
    if zero_unused and not accumulate:
        out[sum(counts) if starts is None else 0 :].zero_()
    groups = zip(_cut(a, counts, starts), _cut(out, counts, starts), strict=True)
    for expert, (rows, result) in enumerate(groups):
        if counts[expert]:
            multiply(
                rows, matrix(expert), None if bias is None else bias[expert], result, accumulate
            )


def _cut(x: Tensor, counts: list[int], starts: Tensor | None) -> Sequence[Tensor]:
    if starts is None:
        return x[: sum(counts)].split(counts)
    return [x.narrow(0, *span) for span in zip(starts.tolist(), counts, strict=True)]


def _outer_loop(
    a: Tensor, b: Tensor, sizes: Tensor, starts: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    counts = sizes.tolist()
    lefts = (rows.mT for rows in _cut(a, counts, starts))
    for left, right, result in zip(lefts, _cut(b, counts, starts), out, strict=True):
        if len(left) == 1 and left.is_cuda and left.element_size() == 2:
            # A bias's gradient. cuBLAS would cut so thin a sum, and round each part to 16 bits.
            total = _unrounded(left, right).to(result.dtype)
            result.add_(total) if accumulate else result.copy_(total)
        else:
            multiply(left, right, None, result, accumulate)


PLAIN = Kernel(
    name="torch",
    backend="torch",
    unavailability=lambda _: None,
    dtypes=dict.fromkeys(FLOATS, 0),
    lower=_lower,
    rows=Rows.PACKED | Rows.STARTS,
    reads_sizes_on_host=True,
)
_QUANTIZED = replace(
    PLAIN, weights=Weights.QUANTIZED, rows=Rows.DENSE | PLAIN.rows, sums_either_way=True
)
KERNELS = (
    PLAIN,
    _QUANTIZED,
    replace(
        _QUANTIZED,
        weights=Weights.FP8,
        rows=Rows.DENSE | Rows.PACKED,
        against_machine=lambda x: "it only imitates FP8, for the CPU" if x.is_gpu else None,
    ),
)
