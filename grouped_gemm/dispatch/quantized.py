"""Products over quantised weights: on `hopper`, on `cutlass`'s warp-level kernel, or on `torch`."""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm import dispatch
from grouped_gemm.dispatch import _extension, alignment, choice, fused, hopper, torch_loop
from grouped_gemm.dispatch._extension import raw
from grouped_gemm.dispatch.dense import ONE_GROUP
from grouped_gemm.dispatch.hopper import Gather
from grouped_gemm.dispatch.packed import DEPTH_UNIT, STRIP, Packed
from grouped_gemm.dispatch.problem import Problem

_BACKENDS = ("hopper", "cutlass", "torch")
SLICE_BYTES = 2**28  # of dequantised weights in the backward pass


def choose(x: Tensor, rows: int, weight: Packed, sizes: Tensor | None, backend: str | None) -> str:
    """Without sizes the product is dense."""
    if name := choice.forced(backend):
        reason = choice.unfitness(name, x.device, x.dtype)
        if name not in _BACKENDS:
            reason = f"it takes no QuantizedWeight, as {', '.join(_BACKENDS)} do"
        if not reason:
            return name
        if backend is not None or sizes is not None:
            raise ValueError(f"backend {name!r} cannot run this: {reason}")
    names = [name for name in choice.defaults(x.device, x.dtype) if name in _BACKENDS]
    if names[0] == "torch" and sizes is not None and sizes.is_cuda:
        choice.warn_of_loop("torch", x.device, x.dtype)
    return names[names[0] == "hopper" and not prefers_hopper(rows, weight)]


def prefers_hopper(rows: int, weight: Packed) -> bool:
    """Its MMAs are faster, but it never splits K, and only one warpgroup unpacks at a time."""
    experts = len(weight.values)
    tiles = max(experts, -(-rows // 128)) * -(-weight.n // 256)
    return rows > 24 * experts and tiles >= 32


def fuses(name: str, weight: Packed, gate: str | None) -> bool:
    """Whether that kernel takes an activation with this order of gate and up."""
    unit = 1 if name == "cutlass" else fused.VECTOR * (2 if gate else 1)
    return name != "torch" and weight.n % (2 * STRIP if gate in fused.GATES[1:3] else unit) == 0


def gathers(name: str, rows: int, weight: Packed, activates: bool) -> bool:
    """Whether to gather in the load, which on `hopper` moves only whole vectors."""
    if name == "torch" or weight.order is not None:
        return False
    rule = fused.gathering(rows // max(len(weight.values), 1), weight.n, 0, True)
    return name == "cutlass" or (activates and rule.up and weight.k % fused.VECTOR == 0)


def run(
    name: str,
    x: Tensor,
    gather: Gather | None,
    weight: Packed,
    sizes: Tensor | None,
    bias: Tensor | None,
    activation: fused.Code | None,
    pre: Tensor | None,
    out: Tensor,
) -> None:
    """out = activation(x @ weight.T + bias), where out and pre are contiguous."""
    sizes = _prepared(sizes, out, name)
    if out.numel() == 0:
        return
    if name == "torch":
        return _loop(x, weight, sizes, bias, out, transposed=True)
    if weight.order is not None:
        x = x.gather(1, _order_by_row(weight.order, sizes, len(x)))
    problem = Problem(alignment.aligned(x), weight.values, sizes, bias, out, False, False)
    product = _encode(weight), activation, raw(pre)
    if name == "hopper":
        result = alignment.with_aligned_output(
            problem, lambda ready: hopper.launch("quantized", ready, gather, product)
        )
        problem.deliver(result)
    else:
        _extension.launch(_warp_kernels(x).gmm, problem, None, hopper.encode(gather), product)


def input_gradient(
    grad: Tensor, weight: Packed, sizes: Tensor | None, backend: str | None
) -> Tensor:
    """grad @ weight. It dequantises a slice of the depth at a time, so it needs no host sizes."""
    name = choose(grad, len(grad), weight, sizes, backend)
    out, ready = grad.new_empty(len(grad), weight.k), _prepared(sizes, grad, name)
    count, strips, _ = weight.values.shape
    if out.numel() == 0 or weight.values.numel() == 0:
        return out.zero_()
    if name == "torch":
        _loop(grad, weight, ready, None, out, transposed=False)
        return out

    step = max(SLICE_BYTES // (2 * count * strips * STRIP * DEPTH_UNIT), 1) * DEPTH_UNIT
    grad = alignment.aligned(grad)
    for start in range(0, weight.k, step):
        part = out[:, start : start + step]
        depth = part.shape[1]
        plain = grad.new_empty(count, strips * STRIP, depth + -depth % DEPTH_UNIT)
        unpack = _warp_kernels(grad).dequantize
        _extension.call(unpack, grad.get_device(), _encode(weight), start, raw(plain))
        plain = plain[:, : weight.n, :depth]
        if sizes is None:
            torch.mm(grad, plain[0], out=part)
        else:
            problem = Problem(grad, plain, ready, None, part, False, False)
            problem.deliver(dispatch.run(problem, backend))
            del problem
        del plain
    if weight.order is None:
        return out
    return torch.empty_like(out).scatter_(1, _order_by_row(weight.order, ready, len(out)), out)


def _prepared(sizes: Tensor | None, rows: Tensor, name: str) -> Tensor:
    if sizes is None:
        return ONE_GROUP
    return dispatch.sizes.prepare(sizes, rows, name if name == "torch" else None)


def _loop(
    x: Tensor, weight: Packed, sizes: Tensor, bias: Tensor | None, out: Tensor, transposed: bool
) -> None:
    """Dequantises an expert at a time."""
    start = 0
    for expert, size in enumerate([len(x)] if sizes is ONE_GROUP else sizes.tolist()):
        if size:
            rows, matrix = slice(start, start + size), weight.matrix(expert).dequantize(x.dtype)[0]
            own_bias = None if bias is None else bias[expert]
            torch_loop.product(
                x[rows], matrix.T if transposed else matrix, own_bias, out[rows], False
            )
        start += size
    out[start:].zero_()


def _order_by_row(order: Tensor, sizes: Tensor, rows: int) -> Tensor:
    if len(order) == 1:
        return order.expand(rows, -1)
    indices = torch.arange(rows, device=order.device)
    return order[torch.searchsorted(sizes.cumsum(0)[:-1], indices, right=True)]


def _warp_kernels(x: Tensor) -> Any:
    kernels = _extension.kernels()
    return kernels.quantized_bf16 if x.dtype == torch.bfloat16 else kernels.quantized_fp16


def _encode(weight: Packed) -> tuple[object, ...]:
    for tensor in weight[:3]:
        if isinstance(tensor, Tensor) and not alignment.is_flat(tensor):
            raise ValueError(
                "the QuantizedWeight has a buffer that is strided or does not start on 16 bytes; "
                "expected its own, or clones"
            )
    group_shift = (weight.group_size or 2**30).bit_length() - 1
    tensors = weight.values, weight.scale_bits, weight.zeros
    return *map(raw, tensors), weight.n, weight.k, weight.bits, group_shift
