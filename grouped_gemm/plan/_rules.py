"""The chooser's preferences and thresholds, from measurements on an H100."""

import operator
from functools import partial

import torch

from grouped_gemm.backends import BACKENDS, hopper
from grouped_gemm.quant.formats import DEPTH_UNIT
from grouped_gemm.runtime import Machine
from grouped_gemm.runtime.constants import STRIP
from grouped_gemm.steps import Builder, Differentiate, Product, Quantized, Value

SLICE_BYTES = 2**28  # of dequantised weights in the backward pass


def forced_backend(argument: object, variable: str | None = None) -> str | None:
    """The back end that the argument or else GROUPED_GEMM_BACKEND names, if either does."""
    source, name = "backend", argument
    if argument is None:
        source, name = "GROUPED_GEMM_BACKEND", variable or None
    if name is None or (isinstance(name, str) and name in BACKENDS):
        return name
    raise ValueError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")


def unfitness(name: str, machine: Machine, dtype: torch.dtype) -> str | None:
    backend = BACKENDS[name]
    if reason := backend.unavailability(machine):
        return reason
    if dtype not in backend.DTYPES:
        return f"it takes {' and '.join(map(str, backend.DTYPES))}, and the inputs are {dtype}"
    return None


def against_16_bit_kernels(machine: Machine, dtype: torch.dtype) -> str | None:
    """Against what takes bf16 and fp16 from sm_80 on."""
    other = None if dtype.itemsize == 2 else f"they take 16 bits, and the inputs are {dtype}"
    return machine.nvidia_fault(80) or other


def against_fp32_cutlass(product: Product) -> str | None:
    on_gpu = product.sizes is not None and not product.sizes.on_host
    if product.a.dtype != torch.float32 or on_gpu:
        return None
    return "in fp32 the library is faster, and need not wait for these sizes"


def default_backends(machine: Machine, dtype: torch.dtype) -> dict[str, str | None]:
    """Each in order, with why it is not tried unasked. A faulty install is never a slow path."""
    if fault := machine.install_fault():
        raise RuntimeError(
            f"grouped_gemm cannot use {machine.device}, since {fault}. backend='torch' works."
        )
    reasons = {name: unfitness(name, machine, dtype) for name in BACKENDS}
    if machine.sm < 100:
        reasons["grouped_mm"] = reasons["grouped_mm"] or "it is the default only from sm_100 on"
    if not machine.is_nvidia:
        reasons["blaslt"] = reasons["blaslt"] or "it has never run on an AMD GPU, so it is opt-in"
    return reasons


def against_step_kernels(machine: Machine, forced: str | None) -> str | None:
    if forced == "torch":
        return "the back end is torch"
    if machine.is_gpu and not machine.is_nvidia and forced != "blaslt":
        return "they have never run on an AMD GPU, so they come only with blaslt"
    return None


def against_gathering(builder: Builder, product: Product, backend: str) -> str | None:
    """A pass costs the same for any weight, and a gathering load a share of the product.

    On hopper that is about a twentieth for a weight's gradient, and up to a tenth for the others.
    It is nothing while the weights' bytes set the pace.
    """
    if backend != "hopper" and isinstance(product.b, Quantized):  # the warp-level kernel
        return None
    tokens = product.a
    apart = max((*tokens.strides[:1], product.depth + 8)) * tokens.dtype.itemsize
    if backend == "hopper" and builder.rows_pass(
        lambda rows: rows * apart >= hopper.GATHERED_BYTES
    ):
        return "the tokens may span 64 GiB"
    widest = 1024 if not product.trans_a else 3072 if product.out.is_transposed else 1536
    if product.width <= widest or builder.rows_pass(lambda rows: rows // product.experts <= 128):
        return None
    return f"a pass is faster for a product over {widest} wide, with over 128 rows for each expert"


def against_quantized_hopper(builder: Builder, product: Product) -> str | None:
    """Its MMAs are faster, but a tile takes all of K."""
    if builder.deterministic:
        return None
    experts, columns = product.experts, -(-product.width // hopper.TILE_FEATURES)

    def fills_it(rows: int) -> bool:
        return rows > 24 * experts and max(experts, -(-rows // 128)) * columns >= 32

    return None if builder.rows_pass(fills_it) else "the warp-level kernel is faster for few rows"


def depth_splits(builder: Builder, product: Product) -> int:
    """For a dense quantised product on hopper: as many as give its 66 clusters a tile each.

    The warp-level kernel is faster for few rows, a short depth or few features.
    """
    columns = -(-product.width // hopper.TILE_FEATURES)
    if builder.deterministic or product.depth < 4096 or columns < 8:
        return 1
    for splits in range(min(product.depth // 1024, 8), 1, -1):
        if builder.rows_pass(partial(operator.ge, 66 // (columns * splits) * 128)):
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
    """They save the sort and the combine, but read an expert once for each of its slots."""
    if builder.deterministic:
        return "deterministic algorithms are on, and they sum in another order"
    most = max(top_k, up.shape[0] // (3 if isinstance(up, Quantized) else 8))
    return None if builder.rows_pass(lambda rows: rows <= most) else "slots would share experts"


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
