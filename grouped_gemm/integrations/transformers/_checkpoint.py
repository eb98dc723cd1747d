"""A checkpoint's tensors, each read only when it is asked for."""

import bisect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files

from grouped_gemm.quant.checkpoints import MARKS

_MARKED = re.compile("(.+)(?:" + "|".join(m if m[0] == "_" else rf"\.{m}" for m in MARKS) + ")")
_OF_AN_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")


def optional_file(name: str | Path, file: str, hub: Mapping[str, Any]) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def read_json(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is no JSON: {error}") from None


def weight_files(name: str | Path, hub: Mapping[str, Any], variant: str | None = None) -> list[str]:
    """The safetensors that transformers would load."""
    end = f".{variant}" if variant else ""
    if whole := optional_file(name, f"model{end}.safetensors", hub):
        return [whole]
    if index := optional_file(name, f"model.safetensors.index{end}.json", hub):
        return cached_files(name, sorted(set(read_json(index)["weight_map"].values())), **hub) or []
    return []


def _open(path: str) -> Any:
    if not path.endswith(".safetensors"):
        raise ValueError(f"{path} is quantised; expected it as safetensors")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}); expected a whole file"
        ) from None


class Files(Mapping[str, Tensor]):
    """Reads onto `device`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._homes = {key: file for file in map(_open, paths) for key in file.keys()}  # noqa: SIM118
        self._keys, self.device = sorted(self._homes), torch.device("cpu")
        self._stacks: dict[str, Tensor] = {}
        self._transposed = False

    def __getitem__(self, key: str) -> Tensor:
        if key in self._stacks:
            return self._stacks[key]
        tensor = self._homes[key].get_tensor(key).to(self.device, copy=True)
        if tensor.dim() > 2:  # which is asked for once for each expert
            self._stacks[key] = tensor = tensor.mT if self._transposed else tensor
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def layers(self) -> set[str]:
        """The names of the quantised ones."""
        marked = {
            match[1]
            for match in map(_MARKED.fullmatch, self)
            if match and (not match[0].endswith("_blocks") or self._type_of(match[0]) == "U8")
        }
        return marked | {key.removesuffix(".weight") for key in self if self.is_bytes(key)}

    def is_bytes(self, key: str) -> bool:
        """Whether it holds weights of one byte, which lie as the plain ones would."""
        if key not in self or "scale" in key.rpartition(".")[2]:
            return False
        kind = self._type_of(key)
        return kind.startswith("F8") or (kind in ("I8", "U8") and key.endswith(".weight"))

    def shape_of(self, key: str) -> tuple[int, ...]:
        return tuple(self._homes[key].get_slice(key).get_shape())

    def outline(self, layer: str) -> tuple[Any, ...]:
        """The suffix, the type and the shape of each of its tensors."""
        start = layer.rstrip(".")
        first, last = (bisect.bisect_left(self._keys, start + end) for end in ("", "`"))
        return tuple(
            (key[len(start) :], self._type_of(key), self.shape_of(key))
            for key in self._keys[first:last]
            if key[len(start) : len(start) + 1] in "._"
        )

    def absent_experts(self, count: int) -> list[str]:
        """The keys that some of a layer's experts have, and others of that many lack."""
        kinds = {(m[1], m[3]) for m in map(_OF_AN_EXPERT.fullmatch, self) if m}
        keys = (f"{parent}.{e}.{end}" for parent, end in sorted(kinds) for e in range(count))
        return [key for key in keys if key not in self]

    def move_to(self, device: torch.device, transposed: bool) -> "Files":
        """For the next weight, whose stacks may be stored as [E, K, N]."""
        self.device, self._transposed, self._stacks = device, transposed, {}
        return self

    def _type_of(self, key: str) -> str:
        return self._homes[key].get_slice(key).get_dtype()
