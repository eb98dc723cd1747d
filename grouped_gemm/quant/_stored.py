"""A quantised weight's stored form: a header and its parts, all plain tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.quant import formats
from grouped_gemm.quant.formats import BY_CODE, PARTS, Format, Packed
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.layout import flat

FORMAT_VERSION = 2  # which added the floats. Integers are still stored as version 1.


def header_of(data: Packed, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It is a tensor, since safetensors holds nothing else."""
    fields = [_version(data.format), data.format.code, data.group_size]
    fields += [data.zeros is not None, data.order is not None, check.FLOATS.index(dtype), *shape]
    return torch.tensor(fields, device="cpu" if data.values.is_meta else data.values.device)


def names_of(data: Packed) -> list[str]:
    return [name for name in PARTS if getattr(data, name) is not None]


def read(state: Mapping[str, Tensor], prefix: str) -> tuple[Packed, list[int], torch.dtype]:
    """It shares the memory of the tensors whose keys start with `prefix`."""
    wanted, shape, dtype = read_header(state.get(f"{prefix}header"), prefix)
    parts: Any = {
        name: checked(state.get(prefix + name), name, wanted, prefix) for name in names_of(wanted)
    }
    return wanted._replace(**parts), shape, dtype


def _damaged(key: str, why: str) -> ValueError:
    return ValueError(f"{key} {why}; expected what a QuantizedWeight's state_dict holds")


def _version(kind: Format) -> int:
    return 1 if kind.name in ("int8", "int4") else 2


def read_header(header: Tensor | None, prefix: str) -> tuple[Packed, list[int], torch.dtype]:
    """The parts that it describes, on the meta device; the shape; and dequantize's type."""
    key = f"{prefix}header"
    if header is None or header.dtype != torch.int64 or header.dim() != 1 or len(header) == 0:
        raise _damaged(key, "is missing, or no int64 vector")
    version, *fields = header.tolist()
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(f"{key} has version {version}; this release reads 1 to {FORMAT_VERSION}")
    if len(fields) < 7 or min(fields) < 0:
        raise _damaged(key, f"is {header.tolist()}")
    code, group_size, zeros, order, dtype, *shape = fields
    kind = BY_CODE.get(code)
    if (
        kind is None
        or version != _version(kind)
        or (group_size or None) not in kind.group_sizes
        or (zeros and not kind.takes_zeros)
        or dtype >= len(check.FLOATS)
    ):
        raise _damaged(key, f"is {header.tolist()}")
    stack = math.prod(shape[:-2]), shape[-2], shape[-1]
    data = formats.allocate(stack, kind, group_size, zeros, order, torch.device("meta"))
    return data, shape, check.FLOATS[dtype]


def fits(found: Tensor | None, wanted: Tensor) -> bool:
    return found is not None and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


def checked(found: Tensor | None, name: str, described: Packed, prefix: str) -> Tensor:
    """A stored part, laid out as the kernels need it."""
    wanted = getattr(described, name)
    if found is None or not fits(found, wanted):
        raise _damaged(prefix + name, f"is missing, or not {wanted.dtype} {list(wanted.shape)}")
    return flat(found)
