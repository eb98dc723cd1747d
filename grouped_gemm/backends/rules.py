"""When each kernel is worth it: thresholds, from measurements on an H100."""

import math
import operator
from functools import partial

import torch

from grouped_gemm.backends._kernel import Request
from grouped_gemm.quant.formats import DEPTH_UNIT
from grouped_gemm.runtime import Machine
from grouped_gemm.runtime.constants import STRIP
from grouped_gemm.steps import Activate, Builder, Differentiate, Product, Quantized, Value

SLICE_BYTES = 2**28  # of dequantised weights in the backward pass
TILE_FEATURES = 256  # of a cluster of the Hopper kernel
HEAD_START = 1  # stages of a tile's weights that go into L2 before its rows are written


def against_16_bit_kernels(machine: Machine, dtype: torch.dtype) -> str | None:
    """Against what takes bf16 and fp16 from sm_80 on."""
    other = None if dtype.itemsize == 2 else f"they take 16 bits, and the inputs are {dtype}"
    return machine.nvidia_fault(80) or other


def against_fp32_cutlass(request: Request, product: Product) -> str | None:
    if product.a.dtype != torch.float32 or product.has_sizes_on_device or request.steady:
        return None
    return "in fp32 the library is faster, and need not wait for these sizes"


def against_gathering(builder: Builder, product: Product) -> str | None:
    """A pass costs the same for any weight, and a gathering load a share of the product.

    On hopper that is about a twentieth for a weight's gradient, and up to a tenth for the others.
    It is nothing while the weights' bytes set the pace.
    """
    if product.trans_a:
        widest = 3072 if product.out.is_transposed else 1536
    else:  # in FP8 the pass moves half the bytes, and in the backward pass two products share it
        widest = 2048 if isinstance(product.epilogue, Activate) and not product.fp8 else 1024
    if product.width <= widest or builder.rows_pass(lambda rows: rows // product.experts <= 128):
        return None
    return f"a pass is faster for a product over {widest} wide, with over 128 rows for each expert"


def against_listing_routed_rows(builder: Builder, experts: int) -> str | None:
    """With a list, a pass skips the rows of dropped slots: most of them, if experts are sharded.

    Without one it takes them as they lie, and nothing reads what it makes of them.
    """
    if experts > 1024:
        return "the list's time grows with the square of the experts"
    return None if builder.rows_pass(lambda rows: rows > 16384) else "the list takes a launch"


def against_quantized_hopper(request: Request, product: Product) -> str | None:
    """Its MMAs are faster, but a tile takes all of K."""
    if (builder := request.builder).deterministic:
        return None
    experts, columns = product.experts, -(-product.width // TILE_FEATURES)

    def fills_it(rows: int) -> bool:
        return rows > 12 * experts and max(experts, -(-rows // 128)) * columns >= 32

    return None if builder.rows_pass(fills_it) else "the warp-level kernel is faster for few rows"


def depth_splits(builder: Builder, product: Product) -> int:
    """For a dense quantised product on hopper: as many as give each cluster a tile.

    The warp-level kernel is faster for few rows, a short depth or few features. Reserved SMs count
    too, since they must not change a result's bits.
    """
    columns = -(-product.width // TILE_FEATURES)
    if builder.deterministic or product.depth < 4096 or columns < 8:
        return 1
    for splits in range(min(product.depth // 1024, 8), 1, -1):
        if builder.rows_pass(
            partial(operator.ge, builder.machine.sms // 2 // (columns * splits) * 128)
        ):
            return splits if builder.rows_pass(lambda rows: rows > 32) else 1
    return 1


def against_vendor_training(builder: Builder, product: Product) -> str | None:
    """Against the library's epilogues for a GELU's input and derivative, and a bias's gradient."""
    if builder.machine.sm == 90 and isinstance(product.epilogue, Differentiate):
        return "on Hopper the library runs it as a pass, which is slower than ours"
    if builder.rows_pass(lambda rows: rows < 16):
        return "the library may have none for so few rows"
    return None


def against_few_slots(builder: Builder, up: Quantized | Value, top_k: int) -> str | None:
    """They save the sort and the combine, but read an expert once for each of its slots.

    Of S slots over E experts, about S^2 / 2E repeat one. Those may read 32 MiB of `up`.
    """
    if builder.deterministic:
        return "deterministic algorithms are on, and they sum in another order"
    experts, n, k = up.shape
    bits, share = (up.bits, 2) if isinstance(up, Quantized) else (16, 8)
    most = max(top_k, min(experts // share, math.isqrt(2 * experts * 2**28 // (n * k * bits))))
    return None if builder.rows_pass(lambda rows: rows <= most) else "slots would share experts"


def against_adapters_by_slot(builder: Builder) -> str | None:
    """They save the casts of all experts' factors, but read one's for each of its slots."""
    if builder.deterministic:
        return "deterministic algorithms are on, and they round less than the products do"
    return None if builder.rows_pass(lambda rows: rows <= 2048) else "slots would share experts"


def against_small_dense(builder: Builder, product: Product) -> str | None:
    """Our kernel saves the activation's pass, or a gate's two. It loses a share of one tile's time,
    which grows with the depth, since the library fits its tiles to the shape. A plain product of
    that size is launched with those beside it, and a smaller one is left to torch."""
    step, features, depth = product.epilogue, product.width, product.depth
    if step is None:
        features, depth = max(features, depth), min(features, depth)
    else:
        features = step.pre.shape[1] if isinstance(step, Differentiate) else features
        features *= 1 + step.activation.gated
    large = builder.rows_pass(lambda rows: rows * features >= 8192 * max(depth, 2048))
    return None if large else "the library's own choice is faster for a small dense product"


def slice_depth(weight: Quantized) -> int:
    """How many of its columns to dequantise at a time."""
    count, n, _ = weight.shape
    return max(SLICE_BYTES // max(2 * count * (n + -n % STRIP) * DEPTH_UNIT, 1), 1) * DEPTH_UNIT
