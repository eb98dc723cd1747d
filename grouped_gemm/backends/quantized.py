"""What the two kernels for quantised weights share, and the unpacking for an input gradient."""

import torch
from torch import Tensor

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends._kernel import Request
from grouped_gemm.quant.formats import DEPTH_UNIT
from grouped_gemm.runtime.constants import STRIP
from grouped_gemm.steps import Activate, Builder, Product, Quantized, Value


def limits(request: Request, product: Product) -> str | None:
    if product.gather is not None and product.packed.packing.has_order:
        return "the weight's columns are out of order"
    if product.epilogue is None:
        return None
    activation = product.epilogue.activation
    if product.out.dtype != product.a.dtype:
        return "its epilogue gives the inputs' type"
    paired = activation.gated and activation.order != "interleaved"
    if paired and isinstance(product.epilogue, Activate) and product.width % (2 * STRIP):
        return f"the halves of a gate must be multiples of {STRIP}"
    return None


def with_input(builder: Builder, product: Product) -> Product:
    """With `a` aligned, and with its columns in the weight's order."""
    a, order = product.a, product.packed.parts[3]
    if order is not None:
        sizes = product.groups.sizes
        a = builder.produce(builder.empty(a.shape, a.dtype), _reorder, a, order, sizes)
    return product._replace(a=alignment.aligned(builder, a))


def dequantize(
    builder: Builder, weight: Quantized, start: int, depth: int, dtype: torch.dtype
) -> Value:
    """[E, N, depth] from column `start` on, in the weight's order. DEPTH_UNIT divides `start`."""
    count, n, _ = weight.shape
    plain = builder.empty((count, n + -n % STRIP, depth + -depth % DEPTH_UNIT), dtype)
    if not builder.is_empty(plain):
        builder.launch("dequantize", **arguments.of_weight(weight), start=start, out=plain)
    return plain._replace(shape=(count, n, depth))


def restore_order(x: Tensor, order: Tensor, sizes: Tensor | None, out: Tensor) -> None:
    out.scatter_(1, _order_by_row(order, sizes, len(x)), x)


def _reorder(x: Tensor, order: Tensor, sizes: Tensor | None) -> Tensor:
    return x.gather(1, _order_by_row(order, sizes, len(x))).contiguous()


def _order_by_row(order: Tensor, sizes: Tensor | None, rows: int) -> Tensor:
    if sizes is None or len(order) == 1:
        return order.expand(rows, -1)
    indices = torch.arange(rows, device=order.device)
    return order[torch.searchsorted(sizes.cumsum(0)[:-1], indices, right=True)]
