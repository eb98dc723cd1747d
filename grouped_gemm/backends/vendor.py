"""The vendor's matmul, cuBLASLt's or hipBLASLt's. See csrc/grouped_gemm/blaslt/blaslt.hpp."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm import runtime

NAME = "hipBLASLt" if torch.version.hip else "cuBLASLt"
NAMED = -2
_streams_with_a_handle: set[object] = set()


class Finish(NamedTuple):
    epilogue: str = "DEFAULT"
    alpha: float = 1
    beta: float = 1
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scale_out: Tensor | None = None
    scale_aux: Tensor | None = None
    aux_amax: Tensor | None = None

    def encode(self) -> tuple[object, ...]:
        scales = self.scale_a, self.scale_b, self.scale_out, self.scale_aux, self.aux_amax
        return epilogues()[self.epilogue], self.alpha, self.beta, *map(_raw, scales)


class Matmul(NamedTuple):
    """Aligned stacks of as many matrices each, or single matrices and a vector."""

    a: Tensor
    b: Tensor
    c: Tensor | None
    out: Tensor
    bias: Tensor | None
    aux: Tensor | None
    finish: Finish

    @property
    def tf32(self) -> bool:
        return runtime.allows_tf32(self.a.dtype)


def epilogues() -> Mapping[str, int]:
    return runtime.kernels().blaslt_epilogues


@functools.cache
def library() -> str:
    """Its name and version."""
    _refuse_a_new_handle_in_capture()
    return runtime.kernels().blaslt_library()


def run(matmul: Matmul, algorithm: int | None = None, name: str | None = None) -> None:
    """A name is a preference, unless `algorithm` is NAMED. A ValueError says what it lacks."""
    kernels = runtime.kernels()
    workspace = matmul.out.new_empty(kernels.blaslt_workspace_bytes, dtype=torch.uint8)
    _call(kernels.blaslt_matmul, matmul, algorithm, name, _raw(workspace))


def algorithms(matmul: Matmul) -> list[str]:
    return _call(runtime.kernels().blaslt_algorithms, matmul)


def _call(
    function: Any,
    matmul: Matmul,
    algorithm: int | None = None,
    name: str | None = None,
    *rest: object,
) -> Any:
    *tensors, finish = matmul
    index = -1 if algorithm is None else algorithm
    encoded = *map(_raw, tensors), finish.encode(), matmul.tf32, index, name or ""
    device = matmul.out.get_device()
    if not torch.version.hip:
        return runtime.call(function, device, encoded, *rest)
    if (stream := torch.cuda.current_stream(device)) not in _streams_with_a_handle:
        _refuse_a_new_handle_in_capture()
    result = runtime.call(function, device, encoded, *rest)
    _streams_with_a_handle.add(stream)
    return result


def _raw(x: Tensor | None) -> tuple[object, ...] | None:
    if x is None:
        return None
    missing, name = 3 - x.dim(), str(x.dtype).removeprefix("torch.")
    return x.data_ptr(), name, (1,) * missing + tuple(x.shape), (0,) * missing + x.stride()


def _refuse_a_new_handle_in_capture() -> None:
    if torch.version.hip and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "hipBLASLt would end the process if it made this stream's handle during graph capture; "
            "expected one call on the stream before the capture"
        )
