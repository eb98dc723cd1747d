"""Argument checks and autocast, shared by the ops. An error names what was given and expected."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)  # the FP8 of AMD's gfx94x
INTEGERS = (torch.int32, torch.int64)
_WEIGHTS = ("b", "weight", "up", "down")
MAX_EXPERTS = 65_536
MAX_DIMENSION = 2**30


def is_packed(value: object) -> bool:
    """Whether it is a QuantizedWeight, whose class lies above this layer."""
    return getattr(type(value), "is_packed", False)


def tensor(name: str, value: object, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{name} is {value.dtype}; expected {expected}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; expected a dense tensor")


def shape(name: str, value: Tensor, expected: Sequence[tuple[str, int | None]]) -> None:
    """`expected` has each dimension's letter, and its size unless that is free."""
    actual = value.shape
    if len(actual) == len(expected):
        for dim, (letter, size) in enumerate(expected):
            if size is None:
                limit = MAX_EXPERTS if letter == "E" else MAX_DIMENSION
                if actual[dim] > limit:
                    raise ValueError(
                        f"{name} has {letter} = {actual[dim]}; expected at most {limit}"
                    )
            elif actual[dim] != size:
                break
        else:
            return
    wanted = ", ".join(letter if size is None else f"{letter}={size}" for letter, size in expected)
    raise ValueError(f"{name} has shape {list(actual)}; expected [{wanted}]")


def device(name: str, value: Tensor, expected: torch.device) -> None:
    if value.device != expected:
        raise ValueError(f"{name} is on {value.device}; expected {expected}, like the first input")


def distinct(name: str, out: Tensor) -> None:
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if stride == 0 and size > 1 and out.numel() > 0:
            raise ValueError(
                f"{name} has strides {out.stride()}; expected no elements that overlap"
            )


def buffer(
    name: str, value: Tensor, sizes: Sequence[int], dtypes: Sequence[torch.dtype], on: torch.device
) -> None:
    tensor(name, value, dtypes)
    device(name, value, on)
    if value.shape != tuple(sizes):
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(sizes)}")
    distinct(name, value)


def grad_buffer(name: str, value: Tensor, sizes: Sequence[int], x: Tensor) -> None:
    buffer(f"{name}'s buffer", value, sizes, result_types(x.dtype), x.device)


def batch_sizes(value: Tensor, experts: int | None, on: torch.device) -> None:
    tensor("batch_sizes", value, INTEGERS)
    shape("batch_sizes", value, [("E", experts)])
    if value.device != on and value.device.type != "cpu":
        raise ValueError(f"batch_sizes is on {value.device}; expected the CPU or {on}")


def row_dimensions(rows: Tensor) -> list[tuple[str, int | None]]:
    return [("E", None), ("capacity", None)] if rows.dim() == 3 else [("M", None)]


def capacity_rows(name: str, rows: object, sizes: object) -> None:
    """It runs on every call, since a plan does not know how its rows are shared out."""
    if (
        isinstance(rows, Tensor)
        and rows.ndim == 3
        and isinstance(sizes, Tensor)
        and sizes.ndim == 1
    ):
        shape(name, rows, [("E", sizes.shape[0]), ("capacity", None), ("width", None)])


def starts(value: Tensor | None, sizes: Tensor | None, name: str, rows: Tensor) -> None:
    if value is None:
        return
    if sizes is None:
        raise ValueError("starts is given, but batch_sizes is None; expected both")
    if rows.dim() == 3:
        raise ValueError(f"starts is given, but {name} is [E, capacity, width]; expected None")
    tensor("starts", value, INTEGERS)
    shape("starts", value, [("E", sizes.shape[0])])
    if value.device != sizes.device:
        raise ValueError(f"starts is on {value.device}; expected {sizes.device}, like batch_sizes")


def routing(x: Tensor, ids: Tensor, weights: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """`dtypes` are the weights'."""
    leading = [("tokens", n) for n in x.shape[:-1]]
    tensor("expert_ids", ids, INTEGERS)
    device("expert_ids", ids, x.device)
    shape("expert_ids", ids, [*leading, ("top_k", None)])
    tensor("expert_weights", weights, dtypes)
    device("expert_weights", weights, x.device)
    shape("expert_weights", weights, [*leading, ("top_k", ids.shape[-1])])
    if (count := ids.numel()) > MAX_DIMENSION:
        raise ValueError(f"expert_ids has {count} slots; expected at most {MAX_DIMENSION}")


def operands(first: Tensor, named: dict[str, Any]) -> torch.dtype:
    """Checks tensors that must share a device and a float type. Returns that type.

    `named` starts with `first`. Only biases and the residual may be None. A QuantizedWeight
    suits any type.
    """
    for name, value in named.items():
        if value is None and name.endswith(("bias", "residual")):
            continue
        quantized = is_packed(value)
        if hasattr(value, "placements"):
            raise TypeError(
                f"{name} is a DTensor; expected this rank's part of it, from to_local()"
            )
        if quantized and name not in _WEIGHTS:
            raise TypeError(f"{name} is a QuantizedWeight; expected a plain tensor")
        tensor(name, value, FLOATS)
        device(name, value, first.device)
        if not quantized and value.dtype != first.dtype:
            raise TypeError(
                f"{name} is {value.dtype}; expected {first.dtype}, like the first input"
            )
    return first.dtype


def precision(value: object, weights: Mapping[str, Any]) -> None:
    if value is None:
        return
    if value != "fp8":
        raise ValueError(f"precision is {value!r}; expected 'fp8' or None")
    for name, weight in weights.items():
        if is_packed(weight) and weight.format == "int8":
            raise ValueError(
                f"precision is 'fp8', but {name} is int8, whose values FP8 cannot hold; expected "
                "fp8, four-bit or plain weights"
            )
        if is_packed(weight) and weight.order is not None:
            raise ValueError(
                f"precision is 'fp8', but {name}'s columns are out of order, as GPTQ's desc_act "
                "leaves them; expected precision=None"
            )


def autocast(*values: Any) -> Sequence[Any]:
    """As torch.mm would take them. What is no tensor, or no float, is left for the checks."""
    low = autocast_dtype(values[0]) if isinstance(values[0], Tensor) else None
    if low is None:
        return values
    return [x.to(low) if _is_plain(x) and x.dtype in FLOATS[:3] else x for x in values]


def cast(dtype: torch.dtype, *values: Any) -> list[Any]:
    """The tensors among them in that type. Tensor.to costs the host more, even to do nothing."""
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype else x for x in values]


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not is_packed(value)


def result_types(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """That a product of `dtype` may have."""
    return (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)


def weight_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the routing weights, and of the sums, for data of that type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def out_dtype(value: torch.dtype | None, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """The type that was asked for, or else the first."""
    if value is not None and value not in allowed:
        raise TypeError(f"out_dtype is {value!r}; expected {' or '.join(map(str, allowed))}")
    return value or allowed[0]


def detached(named: Mapping[str, object], feature: str) -> None:
    for name, value in named.items():
        if torch.is_grad_enabled() and getattr(value, "requires_grad", False):
            raise ValueError(
                f"{name} requires grad, but {feature} has no autograd; expected detached tensors, "
                "or a call under torch.no_grad()"
            )


def autocast_dtype(value: Tensor) -> torch.dtype | None:
    kind = "cuda" if value.is_cuda else value.device.type  # which is slow
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None
