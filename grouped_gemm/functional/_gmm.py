"""gmm: one grouped product."""

from functools import partial

import torch
from torch import Tensor

from grouped_gemm.autograd import note_autocast, product, product_into
from grouped_gemm.backends import spans
from grouped_gemm.functional import _activation as activations
from grouped_gemm.functional._activation import Activation, ActivationLike
from grouped_gemm.functional._scaled import check_scales, rows_dtype, stand_in
from grouped_gemm.plan import ProductOptions, forced_backend
from grouped_gemm.quant import as_arguments
from grouped_gemm.runtime import checks as check


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    starts: Tensor | None = None,
    zero_unused: bool = True,
    a_scales: Tensor | None = None,
    bias: Tensor | None = None,
    activation: ActivationLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    precision: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Multiplies each group of consecutive rows by its own matrix.

    | mode | `a` | `b` | result |
    | --- | --- | --- | --- |
    | plain | [M, K] | [E, K, N] | [M, N] |
    | `trans_b` | [M, K] | [E, N, K] | [M, N] |
    | `trans_a` | [M, K] | [M, N] | [E, K, N] |

    In place of M, the rows may have the dimensions [E, capacity]. Group g then starts at `a[g, 0]`.

    Args:
        a: the rows, in bf16, fp16, fp32 or fp64.
        b: the matrices, of the same type. With `trans_b` it may be a `QuantizedWeight`.
        batch_sizes: [E] rows for each group, int32 or int64, on the CPU or on `a`'s device. Rows
            past their sum are unused, and give zeros.
        trans_a: gives `a[rows].T @ b[rows]` for each group, as for a weight's gradient. It takes no
            `a_scales`, `bias`, `activation` or `precision`.
        trans_b: gives `a[rows] @ b[g].T`, for weights that lie as `nn.Linear`'s do.
        starts: [E] integers on the device of `batch_sizes`: each group's first row. Rows in the
            gaps are unused, and may hold anything.
        zero_unused: False leaves the unused rows of the result and of gradients unwritten.
        a_scales: if `a` is e4m3: one scale for each row, or ceil(K / 128) of them for each 128
            values, as floats or e8m0. There is then no autograd.
        bias: [E, N] of the inputs' type, added to each group's rows.
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable. It follows
            the bias, and a gated one halves N.
        out_dtype: `torch.float32` gives the unrounded sums of 16-bit inputs. The backward pass runs
            in the inputs' type.
        out: receives the result and sets its type. As in torch, there is then no autograd and no
            autocast. It may overlap an input, at the cost of a temporary.
        accumulate: adds the result to `out`, after rounding it to `out`'s type. Keep `out` in fp32
            to sum weight gradients.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.

    Returns:
        The products, or `out` if it is given.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape, a device or a value is wrong. The message names the argument.

    Examples:
        >>> rows, weights = torch.randn(10, 16), torch.randn(3, 16, 32)
        >>> grouped_gemm.gmm(rows, weights, torch.tensor([7, 0, 3])).shape
        torch.Size([10, 32])
    """
    check.capacity_rows("a", a, batch_sizes)
    if out is None:
        given, (a, b, bias) = b, check.autocast(a, b, bias)
        if precision is not None:
            note_autocast(b, given)
    elif isinstance(out, Tensor) and out.layout == torch.strided:
        check.distinct("out", out)
    function = named = None
    if activation is not None:
        function = activations.resolve(activation)
        named = function if type(function) is Activation else None
    (values, scales, zeros, order), packing = as_arguments(b)
    wide = None
    if a_scales is not None:  # an fp32 `out` takes the sums of 16-bit products
        wide = rows_dtype(b, bias, None if getattr(out, "dtype", None) is torch.float32 else out)
    options = ProductOptions(
        named,
        backend,
        packing,
        bool(trans_a),
        bool(trans_b),
        bool(accumulate),
        out_dtype,
        precision,
        bool(zero_unused),
        rows_dtype=wide,
    )
    checks = partial(_check, a, b, batch_sizes, starts, a_scales, bias, function, out, options)
    tensors = a, values, bias, batch_sizes, starts, scales, zeros, order, a_scales, out
    if function is named:
        if out is None:
            return product(tensors, options, checks)[0]
        product_into(tensors, options, checks)
        return out

    checks()
    dtype = out_dtype if out is None else out.dtype
    assert function is not None
    options = ProductOptions(
        None,
        backend,
        packing,
        trans_b=bool(trans_b),
        dtype=dtype,
        precision=precision,
        rows_dtype=wide,
    )
    pre = product((*tensors[:-1], None), options)[0]
    result = spans.zero_unused(function(pre).to(pre.dtype), batch_sizes, starts)
    if out is None:
        return result
    check.shape("out", out, [*_rows(a), ("N", result.shape[-1])])
    if accumulate:
        return out.add_(result)
    return out.copy_(result) if zero_unused else spans.copy_used(out, result, batch_sizes, starts)


def _rows(a: Tensor) -> list[tuple[str, int]]:
    return [(letter, a.shape[dim]) for dim, (letter, _) in enumerate(check.row_dimensions(a))]


def _check(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    starts: Tensor | None,
    a_scales: Tensor | None,
    bias: Tensor | None,
    activation: object,
    out: Tensor | None,
    options: ProductOptions,
) -> None:
    for name, value in (
        ("a_scales", a_scales),
        ("activation", activation),
        ("precision", options.precision),
    ):
        if value is not None and options.trans_a:
            raise ValueError(f"{name} is given with trans_a; expected None")
    check_scales("a", a, a_scales, {"b": b, "bias": bias})
    a = stand_in(a, options.rows_dtype)
    allowed = check.result_types(check.operands(a, {"a": a, "b": b, "bias": bias}))
    if check.is_packed(b) and not options.trans_b:
        raise ValueError("b is a QuantizedWeight, which is [E, N, K]; expected trans_b=True")
    shape = _result_shape(a, b, batch_sizes, options.trans_a, options.trans_b, bias)
    check.starts(starts, batch_sizes, "a", a)
    check.out_dtype(options.dtype, allowed)
    check.precision(options.precision, {"b": b})
    width = activations.width("b", activation, shape[-1][1])
    forced_backend(options.backend)
    if out is not None:
        check.tensor("out", out, allowed if options.dtype is None else (options.dtype,))
        check.device("out", out, a.device)
        check.shape("out", out, [*shape[:-1], ("N", width)])
        if a.dim() == 3 and not (options.trans_a or out.is_contiguous()):
            raise ValueError("out is strided; expected a matrix, or a contiguous tensor")
        check.detached({"a": a, "b": b, "bias": bias, "out": out}, "out=")
    elif options.accumulate:
        raise ValueError("accumulate is True, but out is None; expected a tensor to add to")


def _result_shape(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool, bias: Tensor | None
) -> list[tuple[str, int]]:
    if trans_a and trans_b:
        raise ValueError("trans_a and trans_b are both True; expected at most one")
    check.shape("a", a, [*check.row_dimensions(a), ("K", None)])
    rows, k = _rows(a), ("K", a.shape[-1])
    if trans_a:
        if bias is not None:
            raise ValueError("bias is given with trans_a; expected None")
        check.shape("b", b, [*rows, ("N", None)])
        check.batch_sizes(batch_sizes, None, a.device)
        return [("E", batch_sizes.shape[0]), k, ("N", b.shape[-1])]

    check.shape("b", b, [("E", None), ("N", None), k] if trans_b else [("E", None), k, ("N", None)])
    check.batch_sizes(batch_sizes, b.shape[0], a.device)
    n = ("N", b.shape[1 if trans_b else 2])
    if bias is not None:
        check.shape("bias", bias, [("E", b.shape[0]), n])
    return [*rows, n]
