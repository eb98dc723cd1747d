"""Hands launches to C++. See csrc/grouped_gemm/runtime/program.hpp."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm import runtime
from grouped_gemm.runtime import private
from grouped_gemm.steps import ROWS, TOKENS, Count, Launch, Value

# Of the tokens, the rows and the addresses. Its device must be the current one.
Program = Callable[[int, int, list[int]], None]


def make_program(
    launches: Sequence[Launch],
    temporaries: Mapping[Value, int],
    device: torch.device,
    reserved_sms: int = 0,
) -> Program:
    """`temporaries` gives each its region of the scratch."""
    encoded = [
        (name, {key: _encode(value) for key, value in arguments.items()})
        for name, arguments in launches
    ]
    places = [
        (value.buffer, region, _size(*value.shape, value.dtype.itemsize))
        for value, region in temporaries.items()
    ]
    run, index = runtime.kernels().Program(encoded, places).run, device.index
    allocate = runtime.allocator(device)

    def scratch(size: int) -> Tensor:
        return allocate((size,), (1,), torch.uint8)

    def program(tokens: int, rows: int, addresses: list[int]) -> None:
        stream = private.current_stream(index)
        run(index, stream, reserved_sms, tokens, rows, addresses, scratch)

    return program


def launch_now(name: str, device: torch.device, **arguments: Tensor | str | None) -> None:
    """One launch with no plan, on tensors that suit it as they lie."""
    given: dict[str, Any] = {key: value for key, value in arguments.items() if value is not None}
    tensors = {key: x for key, x in given.items() if isinstance(x, Tensor)}
    for index, (key, x) in enumerate(tensors.items()):
        given[key] = Value(index, x.dtype, tuple(x.shape), x.stride())
    program = make_program([Launch(name, given)], {}, device)
    with torch.cuda.device(device):
        program(0, 0, [x.data_ptr() for x in tensors.values()])


def _encode(value: Value | float | str) -> object:
    if not isinstance(value, Value):
        return value if isinstance(value, str) else float(value)
    missing, name = 3 - len(value.shape), str(value.dtype).removeprefix("torch.")
    shape = [_size(size) for size in (1,) * missing + value.shape]
    return value.buffer, name, value.offset, shape, (0,) * missing + value.strides


def _size(*factors: int | Count) -> tuple[int, int, int]:
    """Their product: what is fixed, what is for each token, and what is for each row."""
    number = math.prod(x for x in factors if isinstance(x, int))
    if TOKENS in factors:
        return 0, number, 0
    return (0, 0, number) if ROWS in factors else (number, 0, 0)
