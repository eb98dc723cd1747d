"""The `cutlass` back end, from sm_75 on: CUTLASS's grouped kernel, and our warp-level one."""

import torch

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import quantized
from grouped_gemm.runtime import Machine
from grouped_gemm.steps import Builder, Product, Quantized

READS_SIZES_ON_HOST = False
DTYPES: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)


def unavailability(machine: Machine) -> str | None:
    return machine.nvidia_fault(75)


def refusal(product: Product, machine: Machine) -> str | None:
    dtype = product.a.dtype
    is_basic = machine.sm < 80 or dtype == torch.float32
    if machine.sm < 80 and dtype == torch.bfloat16:
        return f"it takes bfloat16 from sm_80 on, and this GPU is sm_{machine.sm}"
    if isinstance(product.b, Quantized) and is_basic:
        return "it takes a QuantizedWeight with 16-bit inputs, from sm_80 on"
    if isinstance(product.b, Quantized):
        return quantized.refusal(product)
    if product.gather is not None and is_basic:
        return "it gathers 16-bit tokens, from sm_80 on"
    if product.epilogue is not None:
        return "CUTLASS's kernel has none"
    if product.gather is not None and (product.a.padding or product.out.dtype != dtype):
        return "a gathering load moves whole vectors of 8, for a result of their type"
    return None


def lower(builder: Builder, product: Product) -> None:
    if isinstance(product.b, Quantized):
        return _lower_quantized(builder, product)
    with alignment.with_whole_vectors(builder, product) as whole:
        of_b, bias = alignment.exchanges(whole), whole.bias
        whole = alignment.with_inputs(builder, whole)
        # The epilogue adds one matrix, of the output's type: the bias, or else the old output.
        if bias is not None:
            whole = whole._replace(bias=alignment.aligned(builder, bias, dtype=whole.out.dtype))
        with alignment.with_output(builder, whole, bias is None or not whole.accumulate) as ready:
            kernel = _kernel(builder, product.a.dtype)
            builder.launch(
                "cutlass.product", **arguments.of_product(ready), of_b=of_b, kernel=kernel
            )


def _kernel(builder: Builder, dtype: torch.dtype) -> str:
    if builder.machine.sm < 80:
        return "fp32" if dtype == torch.float32 else "turing"
    if dtype == torch.float32:
        return "tf32" if builder.tf32 else "fp32"
    return "bf16" if dtype == torch.bfloat16 else "fp16"


def _lower_quantized(builder: Builder, product: Product) -> None:
    out = target = product.out
    if product.accumulate or not out.is_contiguous:
        target = builder.empty(out.shape, out.dtype)
    ready = quantized.with_input(builder, product)._replace(out=target, accumulate=False)
    builder.launch(
        "cutlass.quantized", **arguments.of_product(ready), may_split=not builder.deterministic
    )
    if target is not out:
        builder.copy(target, out, product.accumulate)
