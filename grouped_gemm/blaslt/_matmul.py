"""matmul and algorithms, and the custom op under them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import runtime
from grouped_gemm.autograd import define, is_watched
from grouped_gemm.backends import blaslt, tuning, vendor
from grouped_gemm.blaslt import _operands as operands
from grouped_gemm.blaslt import _scaled as scaled
from grouped_gemm.blaslt._call import SCHEMA, Arguments, checked


def matmul(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    epilogue: str | None = None,
    bias: Tensor | None = None,
    relu_aux: Tensor | None = None,
    gelu_aux: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    aux_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_aux: Tensor | None = None,
    aux_amax: bool = False,
    batch_sizes: Tensor | None = None,
    algorithm: int | str | None = None,
) -> Any:
    """Computes `epilogue(alpha * a @ b + beta * c)` by cuBLASLt or hipBLASLt, with no autograd.

    For FP8 or int8 operands it is `scale_out * (scale_a * scale_b * (a @ b) + bias)`. Each scale is
    an fp32 tensor of one value on the GPU, or with `batch_sizes` one for each expert.

    Args:
        a: [..., M, K], on a GPU.
        b: [..., K, N]; or, with `batch_sizes`, [E, K, N].
        c: broadcasts to the result, and is left unchanged.
        alpha: multiplies the product.
        beta: multiplies `c`. It is 1 by default, if there is one.
        epilogue: a key of `EPILOGUES`, which says what it takes and returns. A bias alone means
            "BIAS".
        bias: [N].
        relu_aux: the bitmask that a "RELU_AUX" epilogue returned, for "DRELU".
        gelu_aux: [M, N], what a "GELU_AUX" epilogue returned, for "DGELU".
        out_dtype: of the result. `torch.float32` gives the unrounded sums.
        aux_dtype: of a `gelu_aux` that is returned.
        scale_a: multiplies an 8-bit `a`.
        scale_b: multiplies an 8-bit `b`.
        scale_out: multiplies their result before it is rounded.
        scale_aux: multiplies an FP8 `gelu_aux` before it is rounded.
        aux_amax: also returns `gelu_aux_amax`, its largest magnitude before that.
        batch_sizes: [E] rows of `a` for each of `b`'s matrices, for 8-bit operands. The host reads
            it.
        algorithm: a name from `algorithms`, or its index. By default, the tuned one or the
            library's choice.

    Returns:
        The result [..., M, N]; and, if the epilogue returns more, a dict of that by name.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape is wrong, an input requires grad, or the library lacks that
            combination.

    Examples:
        >>> a, b = torch.randn(2, 128, 128, device="cuda", dtype=torch.bfloat16)
        >>> y, aux = grouped_gemm.blaslt.matmul(a, b, epilogue="GELU_AUX")
        >>> list(aux)
        ['gelu_aux']
    """
    call = checked(
        a,
        b,
        c,
        alpha=alpha,
        beta=beta,
        epilogue=epilogue,
        bias=bias,
        relu_aux=relu_aux,
        gelu_aux=gelu_aux,
        out_dtype=out_dtype,
        aux_dtype=aux_dtype,
        scale_a=scale_a,
        scale_b=scale_b,
        scale_out=scale_out,
        scale_aux=scale_aux,
        aux_amax=aux_amax,
        batch_sizes=batch_sizes,
        algorithm=algorithm,
    )
    direct = not is_watched() and all(_is_plain(x) for x in call if isinstance(x, Tensor))
    out, *more = (_run if direct else op)(*call)
    return (out, dict(zip(call.names(), more, strict=True))) if more else out


def algorithms(a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> list[str]:
    """Names the algorithms that the library offers for a call of `matmul`.

    Args:
        a: as for `matmul`.
        b: likewise.
        c: likewise.
        **options: `matmul`'s others.

    Returns:
        Up to 256 names for `matmul`'s `algorithm`, the library's own choice first.

    Examples:
        >>> a, b = torch.randn(2, 128, 128, device="cuda", dtype=torch.bfloat16)
        >>> name = grouped_gemm.blaslt.algorithms(a, b)[0]
        >>> y = grouped_gemm.blaslt.matmul(a, b, algorithm=name)
    """
    call = checked(a, b, c, **options)
    if call.sizes is not None:
        raise ValueError("batch_sizes is given; expected none, since each expert has its own list")
    _require_library(call)
    if _is_empty(call):
        return []
    with _naming(call):
        return vendor.algorithms(library_matmul(call))


def library_matmul(call: Arguments) -> vendor.Matmul:
    """What the library is asked, for a call without sizes."""
    return operands.arrange(scaled.for_library(call) if call.a.element_size() == 1 else call)[0]


def _run(*arguments: Any) -> list[Tensor]:
    call = Arguments(*arguments)
    _require_library(call)
    call = scaled.on_host(call)
    if _is_empty(call):
        return operands.without_a_product(call)
    is_scaled = call.a.element_size() == 1
    inner = scaled.for_library(call) if is_scaled else call
    if call.sizes is None:
        product, outputs = operands.arrange(inner)
        index = vendor.NAMED if call.algorithm_name else call.algorithm
        name = tuning.winner(product) if index is None else call.algorithm_name
        with _naming(call):
            vendor.run(product, index, name)
    else:
        with _naming(call):
            outputs = [scaled.run_experts(inner)]
    if is_scaled:
        outputs[0] = scaled.finish(call, outputs[0])
    return [output.contiguous() for output in outputs]


def _is_plain(x: Tensor) -> bool:
    """Whether it can do without torch's dispatcher."""
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_neg() and x.data_ptr() != 0


def _is_empty(call: Arguments) -> bool:
    return call.a.shape[-2] == 0 or 0 in (*call.a.shape[:-2], *call.b.shape[:-2], call.b.shape[-1])


def _require_library(call: Arguments) -> None:
    machine, dtypes = runtime.machine(call.a.device), (call.a.dtype, call.b.dtype, call.out_dtype)
    if reason := blaslt.unavailability(machine) or blaslt.against_fp8(machine, *dtypes):
        raise ValueError(f"blaslt.matmul cannot run: {reason}")
    if call.epilogue not in vendor.epilogues():
        raise ValueError(f"epilogue is {call.epilogue}, which {vendor.NAME} does not have")


@contextmanager
def _naming(call: Arguments) -> Iterator[None]:
    """Says which combination the library refused."""
    try:
        yield
    except ValueError as error:
        named = zip(Arguments._fields, call, strict=True)
        given = [f"{name} {x.dtype} {list(x.shape)}" for name, x in named if isinstance(x, Tensor)]
        given += [f"epilogue {call.epilogue}", f"out_dtype {call.out_dtype}"]
        given += [f"aux_dtype {call.aux_dtype}"] * ("GELU_AUX" in call.epilogue)
        given += [f"algorithm {call.algorithm}"] * (call.algorithm is not None)
        given += [f"algorithm {call.algorithm_name!r}"] * (call.algorithm_name is not None)
        raise ValueError(f"{vendor.NAME} cannot do {', '.join(given)}: {error}") from None


def _allocate(*arguments: Any) -> list[Tensor]:
    call = Arguments(*arguments)
    return [call.a.new_empty(shape, dtype=dtype) for shape, dtype in call.outputs()]


op = define(f"blaslt_matmul({SCHEMA}) -> Tensor[]", _run, _allocate)
