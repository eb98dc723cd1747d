"""A product of one group by the libraries: torch's mm, or the vendor's matmul."""

from torch import Tensor

from grouped_gemm.backends import blaslt, torch_loop, tuning, vendor
from grouped_gemm.steps import Builder, Product, Value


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


def by_vendor(builder: Builder, product: Product) -> None:
    a, b, out, bias = product.a, product.b, product.out, product.bias
    name = blaslt.epilogue(product)
    if product.epilogue is not None:
        return builder.run(_tuned_matmul, a, b.first(), bias and bias.first(), out, name)
    a, b, out = (a.mT, b, out.first()) if product.trans_a else (a, b.first(), out)
    if out.is_transposed:
        a, b, out = b.mT, a.mT, out.mT
    builder.launch("blaslt.matmul", a=a, b=b, bias=bias, out=out, epilogue=name)


def _suits(x: Value) -> bool:
    return x.is_aligned(True) and not x.padding


def _outer(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch_loop.multiply(a.T, b, None, out, False)


def _tuned_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, epilogue: str) -> None:
    """The tuning file's choice depends on the exact number of rows, so it is not in the plan."""
    matmul = vendor.Matmul(a, b, None, out, bias, None, vendor.Finish(epilogue))
    vendor.run(matmul, name=tuning.winner(matmul))
