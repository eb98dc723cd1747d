"""The `hopper` back end: our persistent wgmma kernel for sm_90."""

from typing import Any

import torch

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import fp8, quantized
from grouped_gemm.runtime import Machine, layout
from grouped_gemm.steps import Builder, Differentiate, Product, Quantized, Value

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
TILE_FEATURES = 256  # of a cluster
GATHERED_BYTES = 2**36  # that a gathering load can address


def unavailability(machine: Machine) -> str | None:
    if fault := machine.nvidia_fault(90, 90):
        return fault
    return None if machine.has("hopper.product") else machine.not_built_for_it()


def refusal(product: Product, machine: Machine) -> str | None:
    step, dtype = product.epilogue, product.a.dtype
    if product.gather is not None:
        if step is None and not product.trans_a:
            return "a plain product has no gathering load"
        if (product.a.padding and not product.fp8) or product.depth == 0:
            return "a gathering load moves whole vectors of 8"
    if isinstance(product.b, Quantized) and (reason := quantized.refusal(product)):
        return reason
    if step is None and product.ending is None:
        return None
    if product.out.dtype != dtype:
        return "its epilogues give the inputs' type"
    if layout.padding(
        product.width if isinstance(step, Differentiate) else product.out.shape[1], dtype
    ):
        return "its epilogues need a width that is a multiple of 8"
    if (
        isinstance(step, Differentiate)
        and step.grad_bias is not None
        and not _sums_columns(product)
    ):
        return "only a dense 16-bit product with no gate sums its columns"
    return None


def lower(builder: Builder, product: Product) -> None:
    # A launcher would ignore what it cannot do. Rows that are cast already were asked about before.
    assert product.row_scales or not refusal(product, builder.machine)
    more: dict[str, Any] = {"of_b": alignment.exchanges(product)}
    if product.fp8:
        name, usable = f"fp8_{_kernel(product)}", not product.accumulate
        product = product if product.row_scales else fp8.cast_rows(builder, product)
        more["row_scales"] = product.row_scales
    elif isinstance(product.b, Quantized):
        name, usable = "quantized", not product.accumulate
        product = quantized.with_input(builder, product)
    else:
        name, usable = _kernel(product), True
        product = alignment.with_inputs(builder, product)
    with alignment.with_output(builder, product, usable) as ready:
        builder.launch(f"hopper.{name}", **arguments.of_product(ready), **more)


def lower_in_splits(builder: Builder, product: Product, splits: int) -> None:
    """A dense product by a quantised weight, with its depth cut into that many parts."""
    width = product.width + -product.width % TILE_FEATURES
    parts = builder.empty((product.out.shape[0], splits * width), torch.float32)
    bare = quantized.with_input(builder, product)._replace(out=parts, bias=None)
    builder.launch("hopper.quantized", **arguments.of_product(bare), splits=splits)
    builder.launch("hopper.add_splits", a=parts, splits=splits, bias=product.bias, out=product.out)


def can_split(product: Product) -> bool:
    out = product.out
    is_whole = out.is_contiguous and out.starts_aligned and not out.padding
    is_bare = product.sizes is None and not (product.accumulate or product.fp8)
    return (
        isinstance(product.b, Quantized) and is_bare and is_whole and out.dtype == product.a.dtype
    )


def column_sums(builder: Builder, matrix: Value, out: Value) -> None:
    """Of all rows, which are whole vectors."""
    builder.launch("hopper.column_sums", a=alignment.aligned(builder, matrix), out=out)


def _kernel(product: Product) -> str:
    if isinstance(product.epilogue, Differentiate):
        return "differentiate_dense" if _sums_columns(product) else "differentiate"
    return "product" if product.epilogue is None else "activate"


def _sums_columns(product: Product) -> bool:
    step = product.epilogue
    assert isinstance(step, Differentiate)
    bare = step.row_weights is None and step.scaled is None and not product.fp8
    return product.sizes is None and bare and not step.activation.gated
