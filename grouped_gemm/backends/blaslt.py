"""The `blaslt` back end: one cuBLASLt or hipBLASLt call per expert, in C++."""

import torch

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import torch_loop
from grouped_gemm.backends._kernel import Kernel, Request
from grouped_gemm.runtime import Machine
from grouped_gemm.runtime.checks import FNUZ, FP8
from grouped_gemm.steps import Activate, Builder, Fusion, Product

_ACTIVATIONS = {"relu": "RELU", "gelu_tanh": "GELU"}


def unavailability(machine: Machine) -> str | None:
    if not machine.is_gpu:
        return f"it needs a GPU, and the device is {machine.device}"
    return machine.build_fault()


def against_fp8(machine: Machine, *dtypes: torch.dtype) -> str | None:
    """AMD has two kinds, whose bits mean different numbers."""
    name = machine.amd_name
    own = FNUZ if name.startswith("gfx94") else FP8 if name.startswith(("gfx95", "gfx12")) else ()
    for dtype in dtypes if name else ():
        if dtype in (*FP8, *FNUZ) and dtype not in own:
            return f"{name} has {' and '.join(map(str, own)) or 'no FP8'}, and not {dtype}"
    return None


def _limits(request: Request, product: Product) -> str | None:
    step = product.epilogue
    if not request.machine.is_nvidia and product.a.dtype == torch.float64:
        return "hipBLASLt has no float64"
    if step is None:
        return None
    if not isinstance(step, Activate) or step.pre is not None or step.row_weights is not None:
        return "its epilogues serve only inference, with no row weights"
    # The library's GELU is only as precise as 16 bits need.
    name = step.activation.name
    if name not in _ACTIVATIONS or (name != "relu" and product.out.dtype.itemsize > 2):
        return f"the library has no epilogue for {name} in {product.out.dtype}"
    return None


def _lower(builder: Builder, product: Product) -> None:
    if product.depth == 0:  # nothing to multiply, and the libraries take no empty matrix
        return torch_loop.PLAIN.lower(builder, product)
    name, bias = epilogue(product), product.bias
    if bias is not None:
        bias = alignment.aligned(builder, bias, dtype=product.out.dtype)
    product = alignment.with_inputs(builder, product._replace(bias=bias, epilogue=None), True)
    with alignment.with_output(builder, product) as ready:
        named = arguments.of_product(ready)
        builder.launch("blaslt.product", **named, epilogue=name, tf32=builder.tf32)


def epilogue(product: Product) -> str:
    """The library's name for the bias and the activation."""
    names = [_ACTIVATIONS[product.epilogue.activation.name]] if product.epilogue else []
    return "_".join(names + ["BIAS"] * (product.bias is not None)) or "DEFAULT"


def _against_machine(machine: Machine) -> str | None:
    return None if machine.is_nvidia else "it has never run on an AMD GPU, so it is opt-in"


PLAIN = Kernel(
    name="blaslt",
    backend="blaslt",
    unavailability=unavailability,
    dtypes={**torch_loop.PLAIN.dtypes, torch.bfloat16: 80},
    lower=_lower,
    fusions=Fusion.ACTIVATE,
    reads_sizes_on_host=True,
    limits=_limits,
    against_machine=_against_machine,
)
KERNELS = (PLAIN,)
