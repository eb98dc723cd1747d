"""Gives back ends that move 16 bytes at a time operands that they can address, by copies."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from grouped_gemm.runtime import layout
from grouped_gemm.steps import Builder, Product, Value


def aligned(
    builder: Builder, x: Value, distinct_lines: bool = False, dtype: torch.dtype | None = None
) -> Value:
    if x.is_aligned(distinct_lines) and dtype in (None, x.dtype):
        return x
    return builder.copy(x, builder.empty_aligned(x.shape, dtype or x.dtype))


def exchanges(product: Product) -> bool:
    """A transposed stack `out` becomes a plain one, by exchanging a and b."""
    return product.trans_a and product.out.is_transposed


def gathers_b(product: Product) -> bool:
    return product.gather is not None and exchanges(product)


def with_inputs(builder: Builder, product: Product, distinct_lines: bool = False) -> Product:
    """With a and b aligned. A stack b may stay transposed."""
    a, b, out = product.a, product.plain, product.out
    if exchanges(product):
        a, b, out = b, a, out.mT
    a = aligned(builder, a, distinct_lines)
    if product.trans_a or not b.is_transposed:
        return product._replace(a=a, b=aligned(builder, b, distinct_lines), out=out)
    return product._replace(a=a, b=aligned(builder, b.mT, distinct_lines).mT, out=out)


@contextmanager
def with_output(builder: Builder, product: Product, usable: bool = True) -> Iterator[Product]:
    """With `out` aligned. If it is not, or not `usable`, a temporary stands in for it."""
    out = product.out
    # A store may write all of the 16 bytes in which a row ends.
    if usable and out.is_aligned(True) and not out.padding:
        yield product
        return
    temporary = builder.empty_aligned(out.shape, out.dtype)
    yield product._replace(out=temporary, accumulate=False)
    builder.copy(temporary, out, product.accumulate)


@contextmanager
def with_whole_vectors(builder: Builder, product: Product) -> Iterator[Product]:
    """With K and N padded by zeros to multiples of 16 bytes."""
    k, n, out, bias = product.a.padding, product.plain.padding, product.out, product.bias
    if k == n == 0:
        yield product
        return

    def padded(x: Value, *amounts: int) -> Value:
        if not any(amounts):
            return x
        return builder.produce(grown(x, *amounts), layout.padded, x, *amounts)

    def grown(x: Value, *amounts: int) -> Value:
        shape = list(x.shape)
        for back, amount in enumerate(amounts, 1):
            shape[-back] += amount
        return builder.empty(shape, x.dtype)

    whole = grown(out, n, k) if product.trans_a else grown(out, n)
    yield product._replace(
        a=padded(product.a, k),
        b=padded(product.plain, n) if product.trans_a else padded(product.plain, n, k),
        bias=None if bias is None else padded(bias, n),
        out=whole,
        accumulate=False,
    )
    builder.copy(whole._replace(shape=out.shape), out, product.accumulate)
