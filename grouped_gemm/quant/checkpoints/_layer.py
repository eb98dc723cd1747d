"""What the readers share: a layer's tensors, its config's options, and their result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.quant.formats import FORMATS
from grouped_gemm.runtime import checks as check

Config = Mapping[str, Any]
INTEGER_BITS = [8, 4]
EXPONENTS = [torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8)]
# The keys under which the formats keep their values, and how many dimensions one matrix's has.
VALUES = {"qweight": 2, "weight_packed": 2, "_blocks": 3, "weight": 2, "": 2}
# Keys that only a quantised layer has.
MARKS = (
    "qweight",
    "weight_packed",
    "_blocks",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
)


class StoredLinear(NamedTuple):
    """One linear layer's tensors, under their common prefix."""

    tensors: Mapping[str, Tensor]
    name: str
    expert: int | None = None  # to take from tensors that hold a stack of them
    aliases: Sequence[str] = ()  # by which a config's rules may know it too

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    def key(self, suffix: str) -> str:
        """A stack's suffixes, such as _blocks or none at all, come with no dot."""
        return self.name + suffix if suffix[:1] in "_" else f"{self.name}.{suffix}"

    def has(self, key: str) -> bool:
        return self.key(key) in self.tensors

    def get(
        self, key: str, *shape: int | None, dtypes: Sequence[torch.dtype] = (torch.int32,)
    ) -> Tensor:
        full = self.key(key)
        if not self.has(key):
            weight = self.tensors.get(self.key("weight"))
            plain = isinstance(weight, Tensor) and weight.element_size() > 1
            why = ", since that layer is not quantised" if plain else ""
            raise ValueError(f"{full} is not among the tensors{why}")
        found = self.tensors[full]
        check.tensor(full, found, dtypes)
        if self.expert is not None and found.dim() == len(shape) + 1:
            if self.expert >= len(found):
                raise ValueError(f"{full} has {len(found)} experts; expected as many as the values")
            found = found[self.expert]
        check.shape(full, found, [("size", size) for size in shape])
        return found

    def of_any_shape(self, key: str, dtypes: Sequence[torch.dtype]) -> Tensor:
        dims = self.tensors[self.key(key)].dim() if self.has(key) else 0
        return self.get(key, *[None] * max(dims - (self.expert is not None), 0), dtypes=dtypes)

    def global_scale(self, key: str, rows: int) -> Tensor:
        """For each row. Two stand for the halves of a joined gate and up."""
        found = self.of_any_shape(key, check.FLOATS[:3])
        if found.numel() not in (1, 2) or rows % found.numel():
            raise ValueError(f"{self.key(key)} has shape {list(found.shape)}; expected one number")
        return found.float().flatten().repeat_interleave(rows // found.numel())

    def disagreement(self, config_says: str, tensors_say: str) -> ValueError:
        return ValueError(
            f"the checkpoint's config says {config_says}, but {self.name}.{tensors_say}; "
            "expected the config that was saved with these tensors"
        )

    def excluded(self, rule: str) -> ValueError:
        return ValueError(
            f"{self.name} is left out by the checkpoint's {rule}; expected a quantised layer"
        )


class Matrix(NamedTuple):
    values: Tensor  # [N, K]; integers are unsigned
    scales: Tensor  # [N, groups]
    zeros: Tensor | None
    group_index: Tensor | None
    format: str
    group_size: int | None
    global_scale: Tensor | None = None  # [N]
    global_divisor: Tensor | None = None


def option(config: Config, key: str, supported: Sequence[Any], default: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        expected = " or ".join(map(repr, supported))
        raise ValueError(f"the checkpoint's {key} is {value!r}; expected {expected}")
    return value


def group_size_of(config: Config, default: int) -> int | None:
    size = option(config, "group_size", [*filter(None, FORMATS["int4"].group_sizes), -1], default)
    return None if size == -1 else int(size)


def count_groups(k: int, group_size: int | None) -> int:
    return -(-k // group_size) if group_size else 1


def fields(words: Tensor, bits: int) -> Tensor:
    """Each word's values, the lowest bits first, along the last dimension."""
    values = words.contiguous().view(torch.uint8)
    return torch.stack([values & 15, values >> 4], -1).flatten(-2) if bits == 4 else values


def float4(layer: StoredLinear, format: str, values: str, scales: str) -> Matrix:
    """Two values to a byte, with the even column in the low half."""
    kind = FORMATS[format]
    codes = fields(layer.get(values, None, None, dtypes=[torch.uint8, torch.int8]), 4)
    shape = len(codes), count_groups(codes.shape[1], kind.group_sizes[0])
    if format == "mxfp4":
        found = layer.get(scales, *shape, dtypes=EXPONENTS).view(torch.uint8)
    else:
        found = layer.get(scales, *shape, dtypes=kind.scale_types)
    return Matrix(codes, found, None, None, format, kind.group_sizes[0])


def mapping(name: str, value: object) -> Config:
    if not isinstance(value, Mapping):
        kind = "null" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{name} is {kind}; expected a mapping, as config.json holds")
    return value


def section(config: Config, key: str) -> Config:
    """One that may be absent or null."""
    return mapping(f"the checkpoint's {key}", {} if config.get(key) is None else config[key])


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(
            f"the checkpoint's rule {text!r} is no regular expression: {error}"
        ) from None
