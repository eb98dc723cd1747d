"""The `hopper` back end: our persistent wgmma kernel for sm_90."""

from dataclasses import replace
from functools import partial

import torch

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import fp8, quantized, rules
from grouped_gemm.backends._kernel import Kernel, Request
from grouped_gemm.backends._overlap import sizes_are_ready
from grouped_gemm.runtime import Machine, layout
from grouped_gemm.steps import (
    Arguments,
    Builder,
    Differentiate,
    Fusion,
    Product,
    Quantized,
    Rows,
    Value,
    Weights,
)

_GATHERED_BYTES = 2**36  # that a gathering load can address
MOST_RANK = 64  # of an adapter, which takes one stage


def against(request: Request, dtype: torch.dtype) -> str | None:
    """Against any of its kernels."""
    return request.against("hopper") or PLAIN.unfitness(request.machine, dtype)


def _unavailability(machine: Machine) -> str | None:
    if fault := machine.nvidia_fault(90, 90):
        return fault
    return None if machine.has("hopper.product") else machine.not_built_for_it()


def _limits(request: Request, product: Product) -> str | None:
    step, dtype = product.epilogue, product.a.dtype
    if product.gather is not None:
        if product.adapter is not None:
            return "a gathering load takes no adapter"
        if step is None and not product.trans_a:
            return "a plain product has no gathering load"
        if (product.a.padding and not product.fp8) or product.depth == 0:
            return "a gathering load moves whole vectors of 8"
        if product.arrived and product.arrived.scales.shape[1] > 1:
            return "a gathering load takes one scale for each row"
    if product.adapter is not None and product.adapter[0].shape[1] > MOST_RANK:
        return f"it takes an adapter of rank {MOST_RANK} at most"
    if product.adapter and product.fp8 and product.packed.bits == 4:
        return "four-bit weights in FP8 leave no register for an adapter"
    if isinstance(product.b, Quantized) and (reason := quantized.limits(request, product)):
        return reason
    if step is None and product.ending is None:
        return None
    if product.out.dtype != dtype:
        return "its epilogues give the inputs' type"
    width = product.width if isinstance(step, Differentiate) else product.out.shape[1]
    if layout.padding(width, dtype):
        return "its epilogues need a width that is a multiple of 8"
    if product.step_name == "column sums" and not _sums_columns(product):
        return "only a dense 16-bit product with no gate sums its columns"
    return None


def _against_gathering(builder: Builder, product: Product) -> str | None:
    tokens = product.a
    apart = max((*tokens.strides[:1], product.depth + 8)) * tokens.dtype.itemsize
    if builder.rows_pass(lambda rows: rows * apart >= _GATHERED_BYTES):
        return "the tokens may span 64 GiB"
    return rules.against_gathering(builder, product)


def _lower(builder: Builder, product: Product) -> None:
    more: Arguments = {"of_b": alignment.gathers_b(product)}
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
    with alignment.with_output(builder, _with_adapter(builder, product), usable) as ready:
        if not ready.trans_a and sizes_are_ready(builder, ready.a):
            more["head_start"] = rules.HEAD_START
        builder.launch(f"hopper.{name}", **arguments.of_product(ready), **more)


def _with_adapter(builder: Builder, product: Product) -> Product:
    """Aligned, and with its factor laid out as the weight is."""
    if product.adapter is None:
        return product
    projected, factor = product.adapter
    if isinstance(product.b, Quantized) or product.b.strides[-1] != 1:
        factor = alignment.aligned(builder, factor.mT).mT
    else:
        factor = alignment.aligned(builder, factor)
    return product._replace(adapter=(alignment.aligned(builder, projected), factor))


def _lower_in_splits(builder: Builder, product: Product) -> None:
    splits = rules.depth_splits(builder, product)
    width = product.width + -product.width % rules.TILE_FEATURES
    parts = builder.empty((product.out.shape[0], splits * width), torch.float32)
    bare = quantized.with_input(builder, product)._replace(out=parts, bias=None)
    builder.launch("hopper.quantized", **arguments.of_product(bare), splits=splits)
    builder.launch("hopper.add_splits", a=parts, splits=splits, bias=product.bias, out=product.out)


def _against_splits(request: Request, product: Product) -> str | None:
    out, builder = product.out, request.builder
    is_whole = out.is_contiguous and out.starts_aligned and not out.padding
    if product.accumulate or not (is_whole and out.dtype == product.a.dtype):
        return "it writes whole, aligned rows of the inputs' type"
    if not product.packed.transposed or builder.is_void(product):
        return "it is for a forward product"
    gains = rules.depth_splits(builder, product) > 1
    return request.against("hopper") or (None if gains else "splitting the depth gains nothing")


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
    return product.groups.is_dense and bare and not step.activation.gated


PLAIN = Kernel(
    name="hopper",
    backend="hopper",
    unavailability=_unavailability,
    dtypes={torch.bfloat16: 90, torch.float16: 90},
    lower=_lower,
    rows=Rows.PACKED | Rows.STARTS,
    fusions=Fusion.GATHER | Fusion.ACTIVATE | Fusion.DIFFERENTIATE | Fusion.ADAPTER,
    limits=_limits,
    against_gathering=_against_gathering,
)
_QUANTIZED = replace(PLAIN, weights=Weights.QUANTIZED, rows=Rows.DENSE | PLAIN.rows)
KERNELS = (
    PLAIN,
    replace(
        _QUANTIZED,
        name="hopper in splits",
        rows=Rows.DENSE,
        fusions=Fusion.NONE,
        limits=_against_splits,
        lower=_lower_in_splits,
    ),
    replace(
        _QUANTIZED,
        fusions=Fusion.GATHER | Fusion.ACTIVATE | Fusion.ADAPTER | Fusion.ENDING,
        against_product=rules.against_quantized_hopper,
    ),
    replace(_QUANTIZED, weights=Weights.FP8, gather_in_pass=partial(fp8.cast_rows, gathers=True)),
)
