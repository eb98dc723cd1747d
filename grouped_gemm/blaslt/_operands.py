"""Lays a call's tensors out as the library needs them."""

import math

import torch
from torch import Tensor

from grouped_gemm.backends.vendor import Finish, Matmul
from grouped_gemm.blaslt import epilogues
from grouped_gemm.blaslt._call import Arguments
from grouped_gemm.runtime import layout


def arrange(call: Arguments) -> tuple[Matmul, list[Tensor]]:
    """The library's matmul for a call that is not empty, and the outputs that it will fill."""
    a, b, batch = call.a, call.b, call.batch()
    if a.shape[-1] < 2:  # the library takes no empty matrix, and its derivatives no K = 1
        a, b = layout.padded(a, 2), layout.padded(b, 0, 2)

    def stack(x: Tensor, transposed: bool = False) -> Tensor:
        if math.prod(x.shape[:-2]) > 1:
            x = x.expand(*batch, -1, -1)
        x = x.reshape(-1, *x.shape[-2:]) if batch else x
        x = layout.aligned(x.mT, True).mT if transposed else layout.aligned(x, True)
        return x.expand(math.prod(batch), -1, -1) if batch else x

    # It sums an operand for a bias gradient only if K is that operand's outer dimension.
    a = stack(a, call.epilogue == "BGRADA" or layout.is_transposed(a.stride()))
    b = stack(b, call.epilogue != "BGRADB" and layout.is_transposed(b.stride()))
    layouts, amax = list(call.outputs()), None
    if call.aux_amax:
        shape, dtype = layouts.pop()
        amax = a.new_zeros(shape, dtype=dtype)
    outputs = [layout.empty(a, *each) for each in layouts]
    out, c, bias, aux = outputs[0], call.c, call.bias, call.aux
    for name, output in zip(epilogues.find(call.epilogue).returns, outputs[1:], strict=True):
        aux, bias = (output, bias) if epilogues.is_matrix(name) else (aux, output)
    if out.element_size() > 1:  # beside an FP8 result, both keep their types
        c = None if c is None else c.to(out.dtype)
        if bias is not None and torch.promote_types(bias.dtype, out.dtype) == out.dtype:
            bias = bias.to(out.dtype)
    matmul = Matmul(
        a,
        b,
        None if c is None else stack(c.expand(*c.shape[:-2], *out.shape[-2:])),
        stack(out),
        None if bias is None else stack(bias.unsqueeze(-2)),
        None if aux is None else stack(aux),
        Finish(
            call.epilogue,
            call.alpha,
            call.beta,
            call.scale_a,
            call.scale_b,
            call.scale_out,
            call.scale_aux,
            amax,
        ),
    )
    return matmul, outputs if amax is None else [*outputs, amax]


def without_a_product(call: Arguments) -> list[Tensor]:
    """The outputs of a call whose result is empty."""
    outputs = [call.a.new_zeros(shape, dtype=dtype) for shape, dtype in call.outputs()]
    if call.epilogue == "BGRADA":
        outputs[1].copy_(call.a.sum(-1, dtype=call.out_dtype))
    if call.epilogue == "BGRADB":
        outputs[1].copy_(call.b.sum(-2, dtype=call.out_dtype))
    return outputs
