"""gmm: one grouped product."""

import torch
from torch import Tensor

from grouped_gemm import dispatch
from grouped_gemm.functional import _checks as check
from grouped_gemm.functional._product import product, product_into


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    bias: Tensor | None = None,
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
        batch_sizes: [E] rows per group, int32 or int64, on the CPU or a's device. Rows past their
            sum are ignored, and give zeros.
        bias: [E, N], added to each group's rows. Not with trans_a.
        out_dtype: torch.float32 returns the unrounded sums of 16-bit inputs.
        out: receives the result and sets its type. As in torch, there is then no autograd and no
            autocast.
        accumulate: adds the result to `out`.
        backend: forces a back end, for the backward pass too.
    """
    dtype = check.operands(a, {"a": a, "b": b, "bias": bias}, autocast=out is None)
    shape = _result_shape(a, b, batch_sizes, trans_a, trans_b, bias)
    allowed = (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)
    if out_dtype is not None and out_dtype not in allowed:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected {' or '.join(map(str, allowed))}")
    if backend is not None:
        dispatch.forced(backend)
    if trans_b:
        b = b.transpose(1, 2)

    if out is not None:
        check.tensor("out", out, allowed if out_dtype is None else (out_dtype,))
        check.device("out", out, a.device)
        check.shape("out", out, shape)
        _check_writable(out, {"a": a, "b": b, "bias": bias, "out": out})
        product_into(a, b, batch_sizes, bias, bool(trans_a), backend, out, bool(accumulate))
        return out
    if accumulate:
        raise ValueError("accumulate is True, but out is None; expected a tensor to add to")
    if bias is not None:
        bias = bias.to(dtype)
    return product(
        a.to(dtype),
        b.to(dtype),
        batch_sizes,
        bias,
        bool(trans_a),
        backend,
        out_dtype or dtype,
        None,
    )


def _result_shape(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool, bias: Tensor | None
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


def _check_writable(out: Tensor, named: dict[str, Tensor | None]) -> None:
    for name, value in named.items():
        if value is not None and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but out= has no autograd; expected detached tensors, or a "
                "call under torch.no_grad()"
            )
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if stride == 0 and size > 1 and out.numel() > 0:
            raise ValueError(f"out has strides {out.stride()}; expected no elements that overlap")
