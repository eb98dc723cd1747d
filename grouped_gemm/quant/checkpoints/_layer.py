"""What the readers share: a layer's tensors, its config's options, and their result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouped_gemm.quant._weight import GROUP_SIZES
from grouped_gemm.runtime import checks as check

Config = Mapping[str, Any]


class Layer(NamedTuple):
    """One linear layer's tensors, under their common prefix."""

    tensors: Mapping[str, Tensor]
    name: str

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.tensors

    def get(
        self, key: str, *shape: int | None, dtypes: Sequence[torch.dtype] = (torch.int32,)
    ) -> Tensor:
        full = f"{self.name}.{key}"
        if not self.has(key):
            plain = self.has("weight") and not (self.has("qweight") or self.has("weight_packed"))
            why = ", since that layer is not quantised" if plain else ""
            raise ValueError(f"{full} is not among the tensors{why}")
        check.tensor(full, self.tensors[full], dtypes)
        check.shape(full, self.tensors[full], [("size", size) for size in shape])
        return self.tensors[full]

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
    values: Tensor  # unsigned [N, K]
    scales: Tensor  # [N, groups]
    zeros: Tensor
    group_index: Tensor | None
    bits: int
    group_size: int | None


def option(config: Config, key: str, supported: Sequence[Any], default: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        expected = " or ".join(map(repr, supported))
        raise ValueError(f"the checkpoint's {key} is {value!r}; expected {expected}")
    return value


def group_size_of(config: Config, default: int) -> int | None:
    size = option(config, "group_size", [*GROUP_SIZES, -1], default)
    return None if size == -1 else int(size)


def count_groups(k: int, group_size: int | None) -> int:
    return -(-k // group_size) if group_size else 1


def fields(words: Tensor, bits: int) -> Tensor:
    """Each word's values, the lowest bits first, along the last dimension."""
    values = words.contiguous().view(torch.uint8)
    return torch.stack([values & 15, values >> 4], -1).flatten(-2) if bits == 4 else values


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
