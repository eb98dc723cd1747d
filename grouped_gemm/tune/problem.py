"""A shape's random inputs, and what torch makes of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.blaslt import Arguments, epilogues, unpack_relu_mask
from grouped_gemm.tune.shapes import Shape


def arguments(shape: Shape, device: torch.device) -> dict[str, Any]:
    """For blaslt.matmul."""
    narrow = shape.dtype.itemsize == 1
    out_dtype = shape.out_dtype or (torch.bfloat16 if narrow else shape.dtype)

    def random(sizes: list[int], dtype: torch.dtype, scale: float = 1) -> Tensor:
        values = torch.empty([shape.batch] * (shape.batch > 1) + sizes, device=device)
        return (values.random_(256) if dtype == torch.uint8 else values.normal_(0, scale)).to(dtype)

    def operand(rows: int, columns: int, transposed: bool) -> Tensor:
        scale = 1 if narrow else shape.k**-0.25
        x = random([columns, rows] if transposed else [rows, columns], shape.dtype, scale)
        return x.mT if transposed else x

    given: dict[str, Any] = {
        "a": operand(shape.m, shape.k, shape.trans_a),
        "b": operand(shape.k, shape.n, shape.trans_b),
        "epilogue": shape.epilogue,
        "out_dtype": out_dtype,
    }
    wide = out_dtype if out_dtype.is_floating_point and out_dtype.itemsize > 1 else torch.bfloat16
    for name in epilogues.find(shape.epilogue or epilogues.DEFAULT).takes:
        sizes = [size for _, size in epilogues.dimensions(name, shape.m, shape.n)]
        given[name] = random(sizes, torch.uint8 if name == "relu_aux" else wide)
    if narrow and out_dtype != torch.int32:
        given["scale_a"] = given["scale_b"] = torch.full((), shape.k**-0.25, device=device)
    return given


def expected(call: Arguments) -> list[Tensor]:
    """The outputs in fp32, where a ReLU's mask is the value that it tests."""
    a, b, name = call.a.float(), call.b.float(), call.epilogue
    pre = a @ b
    for scale in (call.scale_a, call.scale_b):
        pre = pre if scale is None else pre * scale
    out = pre = pre if call.bias is None else pre + call.bias.unsqueeze(-2)
    if name.startswith("RELU"):
        out = F.relu(pre)
    elif name.startswith("GELU"):
        out = F.gelu(pre, approximate="tanh")
    elif call.aux is not None and name.startswith("DRELU"):
        out = pre * unpack_relu_mask(call.aux, pre.shape[-1])
    elif call.aux is not None:
        out = torch.ops.aten.gelu_backward(pre, call.aux.float(), approximate="tanh")
    more = {"relu_aux": pre, "gelu_aux": pre, "bgrada": a.sum(-1), "bgradb": b.sum(-2)}
    return [out, *(more.get(key, out.sum(-2)) for key in epilogues.find(name).returns)]


def is_right(outputs: list[Tensor], references: list[Tensor]) -> bool:
    for output, right in zip(outputs, references, strict=True):
        tolerance = max(right.abs().max().item(), 1) / (4 if output.element_size() == 1 else 32)
        if output.dtype == torch.uint8:
            error = right * (unpack_relu_mask(output, right.shape[-1]) != (right > 0))
        else:
            error = output.float() - right
        if not error.abs().max().item() <= tolerance:
            return False
    return True
