"""The kernels for a product of one group by a plain weight: the libraries', and ours for Hopper."""

from dataclasses import replace

import torch
from torch import Tensor

from grouped_gemm.backends import blaslt, cutlass, hopper, rules, torch_loop, tuning, vendor
from grouped_gemm.backends._kernel import Request
from grouped_gemm.steps import Activate, Builder, Differentiate, Fusion, Product, Rows, Value


def _against_libraries(request: Request, product: Product) -> str | None:
    """It then runs as a grouped product."""
    if request.by_argument and request.forced != "torch":
        return f"the back end is {request.forced}"
    if product.accumulate or (product.trans_a and product.out.dtype != product.a.dtype):
        return "the result is added to, or has another type"
    wanted = request.steady and request.forced != "torch"
    is_steady = wanted and not cutlass.PLAIN.refusal(request, product)
    return "a row's bits must not depend on the others" if is_steady else None


def _against_launching(request: Request, product: Product) -> str | None:
    if any(map(request.builder.is_empty, (product.a, product.b, product.out))):
        return "there is nothing to multiply"
    return None if request.within_limit else "there are too many rows"


def _against_hopper(request: Request, product: Product) -> str | None:
    return (
        _against_launching(request, product)
        or hopper.against(request, product.a.dtype)
        or rules.against_small_dense(request.builder, product)
    )


def _against_epilogue(request: Request, product: Product) -> str | None:
    """The vendor's, for inference."""
    return (
        (None if product.epilogue else "there is no activation")
        or _against_launching(request, product)
        or ("the back end is torch" if request.forced == "torch" else None)
        or rules.against_16_bit_kernels(request.machine, product.a.dtype)
        or blaslt.PLAIN.limits(request, product)
        or _against_operands(product)
    )


def _against_training(request: Request, product: Product) -> str | None:
    """The vendor's epilogues that write a GELU's input or read it, or sum a bias's gradient."""
    step = product.epilogue
    if step is None and product.column_sums is None:
        return "there is no gradient to serve"
    if step and (step.activation.name != "gelu_tanh" or not step.pre or step.row_weights):
        return "they train only gelu_tanh, with no row weights"
    if isinstance(step, Differentiate) and (
        step.scaled or step.grad_weights or step.pre == product.out
    ):
        return "they give only the pre-activation's gradient, in memory of its own"
    return (
        ("an adapter comes first" if product.adapter else None)
        or request.against("blaslt")
        or _against_launching(request, product)
        or (None if _against_hopper(request, product) else "our kernel is faster")
        or rules.against_16_bit_kernels(request.machine, product.a.dtype)
        or _against_operands(product)
        or rules.against_vendor_training(request.builder, product)
    )


def _by_torch(builder: Builder, product: Product) -> None:
    a, b, out, bias = product.a, product.plain, product.out, product.bias
    if product.trans_a:
        builder.run(_outer, a, b, out.first())
    else:
        builder.run(torch_loop.multiply, a, b.first(), bias and bias.first(), out, False)


def _against_operands(product: Product) -> str | None:
    """The library is called only on operands that suit it as they lie."""
    for x in (product.a, product.plain, product.out, product.bias):
        if x is not None and not _suits(x.mT if len(x.shape) == 3 and x.is_transposed else x):
            return "an operand is not in aligned, whole vectors"
    return None if product.out.dtype == product.a.dtype else "the result has another type"


def _by_vendor(builder: Builder, product: Product) -> None:
    a, b, out, bias = product.a, product.plain, product.out, product.bias
    step, name = product.epilogue, blaslt.epilogue(product)
    if isinstance(step, Activate) and step.pre is None:
        return builder.run(_tuned_matmul, a, b.first(), bias and bias.first(), out, name)
    if isinstance(step, Differentiate):
        name, bias = "DGELU_BGRAD" if step.grad_bias else "DGELU", step.grad_bias
    elif step is not None:
        name = name.replace("GELU", "GELU_AUX")
    elif product.column_sums is not None:
        name, bias = "BGRADB" if out.is_transposed else "BGRADA", product.column_sums
    a, b, out = (a.mT, b, out.first()) if product.trans_a else (a, b.first(), out)
    if out.is_transposed:
        a, b, out = b.mT, a.mT, out.mT
    builder.launch(
        "blaslt.matmul", a=a, b=b, bias=bias, aux=step and step.pre, out=out, epilogue=name
    )


def _suits(x: Value) -> bool:
    return x.is_aligned(True) and not x.padding


def _outer(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch_loop.multiply(a.T, b, None, out, False)


def _tuned_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, epilogue: str) -> None:
    """The tuning file's choice depends on the exact number of rows, so it is not in the plan."""
    matmul = vendor.Matmul(a, b, None, out, bias, None, vendor.Finish(epilogue))
    vendor.run(matmul, name=tuning.winner(matmul))


_VENDOR = replace(
    blaslt.PLAIN,
    dtypes={torch.bfloat16: 80, torch.float16: 80},
    lower=_by_vendor,
    rows=Rows.DENSE,
    only_whole=True,
    against_product=_against_libraries,
)
KERNELS = (
    replace(
        _VENDOR,
        name="blaslt's epilogues for training",
        fusions=Fusion.ACTIVATE | Fusion.DIFFERENTIATE | Fusion.COLUMN_SUMS,
        in_place=False,
        limits=_against_training,
        against_product=blaslt.PLAIN.against_product,
    ),
    replace(_VENDOR, name="blaslt's epilogues", limits=_against_epilogue),
    replace(
        hopper.PLAIN,
        name="hopper's epilogues",
        rows=Rows.DENSE,
        fusions=Fusion.ACTIVATE | Fusion.DIFFERENTIATE,
        only_whole=True,
        against_product=lambda request, product: (
            (None if product.epilogue else "there is no activation")
            or _against_libraries(request, product)
            or _against_hopper(request, product)
        ),
    ),
    # It is launched together with our kernels beside it.
    replace(
        _VENDOR,
        name="blaslt's matmul",
        fusions=Fusion.NONE,
        limits=lambda request, x: _against_hopper(request, x) or _against_operands(x),
    ),
    replace(
        torch_loop.PLAIN,
        name="torch.mm",
        lower=_by_torch,
        rows=Rows.DENSE,
        against_product=_against_libraries,
    ),
)
