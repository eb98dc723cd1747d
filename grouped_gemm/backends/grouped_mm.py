"""The `grouped_mm` back end: torch's own grouped op, which has kernels for sm_90 and sm_100.

That op checks no sizes, leaves unused rows unwritten, and on sm_100 gives an empty expert a weight
gradient of garbage (pytorch/pytorch#172439). Two small kernels around it mend all three.
"""

import torch
from torch import Tensor

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import torch_steps
from grouped_gemm.backends._kernel import Kernel, Request
from grouped_gemm.runtime import Machine, private
from grouped_gemm.steps import Builder, Product

_MAX_EXPERTS = 1023


def _unavailability(machine: Machine) -> str | None:
    if fault := machine.nvidia_fault(90, 103):
        return fault
    cuda, release = (".".join(map(str, x)) for x in (machine.torch_cuda, machine.torch_version))
    if machine.sm == 103 and machine.torch_cuda < (12, 9):
        return f"on sm_103 it needs a torch built with CUDA 12.9 or newer, not {cuda}"
    return (
        None if machine.torch_version >= (2, 9) else f"it needs torch 2.9 or newer, not {release}"
    )


def _limits(request: Request, product: Product) -> str | None:
    may_round = product.may_round or (product.trans_a and product.accumulate)
    if product.out.dtype != torch.bfloat16 and not may_round:
        return f"torch's op has no {product.out.dtype} output"
    if product.experts > _MAX_EXPERTS:
        return f"torch's op takes at most {_MAX_EXPERTS} experts, not {product.experts}"
    return None


def _lower(builder: Builder, product: Product) -> None:
    """A pass after torch's op adds the bias, or adds a weight's gradient to an fp32 buffer."""
    out = product.out
    if out.dtype == torch.bfloat16:
        _multiply(builder, product._replace(bias=None))
    else:
        part = builder.empty(out.shape, torch.bfloat16, (0, 2, 1) if out.is_transposed else None)
        _multiply(builder, product._replace(out=part, accumulate=False))
        builder.copy(part, out, product.accumulate)
    if product.bias is not None:
        builder.run(torch_steps.add_bias, out, product.bias, product.groups.sizes)


def _multiply(builder: Builder, product: Product) -> None:
    if builder.is_empty(product.a) or builder.is_empty(product.b):
        if not product.accumulate:
            builder.run(Tensor.zero_, product.out)
        return
    with alignment.with_whole_vectors(builder, product) as whole:
        whole = alignment.with_inputs(builder, whole, distinct_lines=True)
        usable = whole.out.is_contiguous and not whole.accumulate
        with alignment.with_output(builder, whole, usable) as ready:
            ends = builder.empty([product.experts], torch.int32)
            named = arguments.of_product(ready)
            builder.launch("grouped_mm.find_ends", **named | {"out": None}, ends=ends)
            builder.produce(ready.out, _grouped_mm, ready.a, ready.b, ends, ready.trans_a)
            builder.launch("grouped_mm.zero_gaps", **named, ends=ends)


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, trans_a: bool) -> Tensor:
    a, b = _with_checkable_strides(a), _with_checkable_strides(b)
    return private.grouped_mm(a.mT if trans_a else a, b, ends)


def _with_checkable_strides(x: Tensor) -> Tensor:
    """A dimension of size 1 may have any stride, but torch's op checks it like the others."""
    if x.shape[0] > 1:
        return x
    return x.as_strided(x.shape, (x.numel(), *x.stride()[1:]))


KERNEL = Kernel(
    name="grouped_mm",
    backend="grouped_mm",
    unavailability=_unavailability,
    dtypes={torch.bfloat16: 90},
    lower=_lower,
    limits=_limits,
    against_machine=lambda x: "it is the default only from sm_100 on" if x.sm < 100 else None,
)
KERNELS = (KERNEL,)
