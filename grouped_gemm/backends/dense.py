"""A product of one group by the libraries: torch's mm, or the vendor's matmul."""

from torch import Tensor

from grouped_gemm.backends import blaslt, torch_loop, tuning, vendor
from grouped_gemm.steps import Activate, Builder, Differentiate, Product, Value


def by_torch(builder: Builder, product: Product) -> None:
    a, b, out, bias = product.a, product.b, product.out, product.bias
    if product.trans_a:
        builder.run(_outer, a, b, out.first())
    else:
        builder.run(torch_loop.multiply, a, b.first(), bias and bias.first(), out, False)


def vendor_refusal(product: Product) -> str | None:
    """The library is called only on operands that suit it as they lie."""
    for x in (product.a, product.b, product.out, product.bias):
        if x is not None and not _suits(x.mT if len(x.shape) == 3 and x.is_transposed else x):
            return "an operand is not in aligned, whole vectors"
    return None if product.out.dtype == product.a.dtype else "the result has another type"


def training_refusal(product: Product) -> str | None:
    """Of the library's epilogues that write a GELU's input, or read it."""
    step = product.epilogue
    assert step is not None
    if step.activation.name != "gelu_tanh" or step.pre is None or step.row_weights is not None:
        return "they train only gelu_tanh, with no row weights"
    if isinstance(step, Differentiate) and (
        step.scaled or step.grad_weights or step.pre == product.out
    ):
        return "they give only the pre-activation's gradient, in memory of its own"
    return vendor_refusal(product)


def by_vendor(builder: Builder, product: Product) -> None:
    a, b, out, bias = product.a, product.b, product.out, product.bias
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
