"""gmm: one grouped product."""

import torch
from torch import Tensor

from grouped_gemm import _checks as check
from grouped_gemm import dispatch
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional import _shortcut
from grouped_gemm.functional._activated import activated_product
from grouped_gemm.functional._activation import Activation, ActivationLike
from grouped_gemm.functional._product import product, product_into
from grouped_gemm.functional._quantized import Weight, quantized_product


def gmm(
    a: Tensor,
    b: Weight,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Multiplies each group of a's rows by its own matrix.

        plain    a [M, K], b [E, K, N] -> [M, N]
        trans_b  a [M, K], b [E, N, K] -> [M, N]
        trans_a  a [M, K], b [M, N]    -> [E, K, N]

    Args:
        b: with trans_b, it may be a QuantizedWeight.
        batch_sizes: [E] rows per group, int32 or int64, on the CPU or a's device. Rows past their
            sum are ignored, and give zeros.
        bias: [E, N], added to each group's rows. Not with trans_a.
        activation: applied after the bias. A gated one halves N. Not with trans_a.
        out_dtype: torch.float32 returns the unrounded sums of 16-bit inputs.
        out: receives the result and sets its type. As in torch, there is then no autograd and no
            autocast.
        accumulate: adds the result to `out`.
        backend: forces a back end, for the backward pass too.
    """
    plain = bias is None and activation is None and out_dtype is None and out is None
    if plain and backend is None and not accumulate:
        result = _shortcut.product(a, b, batch_sizes, trans_a, trans_b)
        if result is not None:
            return result

    dtype = check.operands(a, {"a": a, "b": b, "bias": bias}, autocast=out is None)
    if not isinstance(b, Tensor) and not trans_b:
        raise ValueError("b is a QuantizedWeight, which is [E, N, K]; expected trans_b=True")
    shape = _result_shape(a, b, batch_sizes, trans_a, trans_b, bias)
    allowed = check.result_types(dtype)
    result_dtype = check.out_dtype(out_dtype, allowed)
    function = None if activation is None else activations.resolve(activation)
    if function is not None and trans_a:
        raise ValueError("activation is given with trans_a; expected None")
    width = activations.width("b", function, shape[-1][1])
    if backend is not None:
        dispatch.forced(backend)
    if trans_b and isinstance(b, Tensor):
        b = b.transpose(1, 2)

    if out is not None:
        check.tensor("out", out, allowed if out_dtype is None else (out_dtype,))
        check.device("out", out, a.device)
        check.shape("out", out, [*shape[:-1], ("N", width)])
        check.detached({"a": a, "b": b, "bias": bias, "out": out}, "out=")
        _check_distinct(out)
        if function is None and isinstance(b, Tensor):
            product_into(a, b, batch_sizes, bias, bool(trans_a), backend, out, bool(accumulate))
            return out
        result_dtype = out.dtype
    elif accumulate:
        raise ValueError("accumulate is True, but out is None; expected a tensor to add to")

    a, b, bias = check.cast(dtype, a, b, bias)
    named = function if isinstance(function, Activation) and result_dtype == dtype else None
    if not isinstance(b, Tensor):
        result = quantized_product(a, b, batch_sizes, bias, named, backend, result_dtype)
    elif named is None:
        result = product(a, b, batch_sizes, bias, bool(trans_a), backend, result_dtype, None)
    else:
        options = backend, False, *activations.fields(named)
        result = activated_product(a, b, batch_sizes, bias, *options)[0]
    if function is not None and named is None:
        result = dispatch.sizes.zero_unused(function(result).to(result_dtype), batch_sizes)
    if out is None:
        return result
    check.shape("out", out, [shape[0], ("N", result.shape[-1])])
    return out.add_(result) if accumulate else out.copy_(result)


def _result_shape(
    a: Tensor, b: Weight, batch_sizes: Tensor, trans_a: bool, trans_b: bool, bias: Tensor | None
) -> list[tuple[str, int]]:
    if trans_a and trans_b:
        raise ValueError("trans_a and trans_b are both True; expected at most one")
    check.shape("a", a, [("M", None), ("K", None)])
    m, k = ("M", a.shape[0]), ("K", a.shape[1])
    if trans_a:
        if bias is not None:
            raise ValueError("bias is given with trans_a; expected None")
        check.shape("b", b, [m, ("N", None)])
        check.batch_sizes(batch_sizes, None, a.device)
        return [("E", batch_sizes.shape[0]), k, ("N", b.shape[1])]

    check.shape("b", b, [("E", None), ("N", None), k] if trans_b else [("E", None), k, ("N", None)])
    check.batch_sizes(batch_sizes, b.shape[0], a.device)
    n = ("N", b.shape[1 if trans_b else 2])
    if bias is not None:
        check.shape("bias", bias, [("E", b.shape[0]), n])
    return [m, n]


def _check_distinct(out: Tensor) -> None:
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if stride == 0 and size > 1 and out.numel() > 0:
            raise ValueError(f"out has strides {out.stride()}; expected no elements that overlap")
