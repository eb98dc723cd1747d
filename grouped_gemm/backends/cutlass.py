"""The `cutlass` back end, from sm_75 on: CUTLASS's grouped kernel, and our warp-level one."""

import torch

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import quantized, rules
from grouped_gemm.backends._kernel import Kernel, Request
from grouped_gemm.steps import Builder, Fusion, Product, Rows, Weights


def _limits(request: Request, product: Product) -> str | None:
    dtype = product.a.dtype
    if product.gather is None:
        return None
    if request.machine.sm < 80 or dtype == torch.float32:
        return "it gathers 16-bit tokens, from sm_80 on"
    if product.a.padding or product.out.dtype != dtype:
        return "a gathering load moves whole vectors of 8, for a result of their type"
    return None


def _lower(builder: Builder, product: Product) -> None:
    with alignment.with_whole_vectors(builder, product) as whole:
        of_b, bias = alignment.gathers_b(whole), whole.bias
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


PLAIN = Kernel(
    name="cutlass",
    backend="cutlass",
    unavailability=lambda machine: machine.nvidia_fault(75),
    dtypes={torch.bfloat16: 80, torch.float16: 75, torch.float32: 75},
    lower=_lower,
    rows=Rows.PACKED | Rows.STARTS,
    fusions=Fusion.GATHER,
    limits=_limits,
    against_product=rules.against_fp32_cutlass,
    against_gathering=rules.against_gathering,
)
KERNELS = (
    PLAIN,
    Kernel(
        name="cutlass",
        backend="cutlass",
        unavailability=PLAIN.unavailability,
        dtypes={torch.bfloat16: 80, torch.float16: 80},
        lower=_lower_quantized,
        weights=Weights.QUANTIZED,
        rows=Rows.DENSE | PLAIN.rows,
        fusions=Fusion.GATHER | Fusion.ACTIVATE | Fusion.ENDING,
        limits=quantized.limits,
    ),
)
