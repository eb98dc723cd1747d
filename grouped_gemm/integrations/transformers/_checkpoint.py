"""A quantised checkpoint's tensors, and which of them make each of a model's weights."""

import bisect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from grouped_gemm.quant.checkpoints import MARKS

_MARKED = re.compile("(.+)(?:" + "|".join(m if m[0] == "_" else rf"\.{m}" for m in MARKS) + ")")
_JOINS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"], ["Concatenate"])
Sources = str | list[list[str]]  # as quant.from_checkpoint takes its names


def open_file(path: str | Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}); expected a whole file"
        ) from None


class Files(Mapping[str, Tensor]):
    """Reads a tensor only when it is asked for, onto `device`."""

    def __init__(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not path.endswith(".safetensors"):
                raise ValueError(f"{path} is quantised; expected it as safetensors")
        self._homes = {key: file for file in map(open_file, paths) for key in file.keys()}  # noqa: SIM118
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
        marked = {match[1] for match in map(_MARKED.fullmatch, self) if match}
        return marked | {key.removesuffix(".weight") for key in self if self.is_fp8(key)}

    def is_fp8(self, key: str) -> bool:
        """Whether it holds FP8 weights, which unlike packed ones lie as the plain ones would."""
        is_weight = key in self and "scale" not in key.rpartition(".")[2]
        return is_weight and self._homes[key].get_slice(key).get_dtype().startswith("F8")

    def shape_of(self, key: str) -> tuple[int, ...]:
        return tuple(self._homes[key].get_slice(key).get_shape())

    def size_of(self, sources: Sources) -> int:
        """About the bytes of those layers, of which it takes the first to be like the others."""
        layers = [[sources]] if isinstance(sources, str) else sources
        start, size = layers[0][0].rstrip("."), 0
        for key in self._keys[bisect.bisect_left(self._keys, start) :]:
            if not key.startswith(start):
                break
            part = self._homes[key].get_slice(key)
            bits = re.search(r"\d+", part.get_dtype())
            if key[len(start) : len(start) + 1] in "._" and bits:
                size += math.prod(part.get_shape()) * int(bits[0]) // 8
        return size * len(layers) * len(layers[0])

    def move_to(self, device: torch.device, transposed: bool) -> "Files":
        """For the next weight, whose stacks may be stored as [E, K, N]."""
        self.device, self._transposed, self._stacks = device, transposed, {}
        return self


def find_sources(model: Any, files: Files, mapping: Any) -> dict[str, Sources]:
    """By the model's name for each quantised weight. It follows transformers' own renamings."""
    conversions = get_model_conversion_mapping(model, mapping)
    renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
    converters = [x for x in conversions if isinstance(x, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state = model.state_dict()
    found: dict[str, Sources] = {}
    joined: dict[str, tuple[Any, dict[tuple[int, int], str]]] = {}
    for layer in sorted(files.layers()):
        for key in (f"{layer}.weight", layer):
            target, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            if target in state:
                break
        else:
            continue  # such as another head's, or a layer for speculative decoding
        operations = by_pattern[pattern].operations if pattern else []
        steps = [type(x).__name__ for x in operations]
        # A packed matrix is [N, K] in any case, and with check_dims the shape tells.
        if not steps or (
            steps == ["Transpose"] and (operations[0].check_dims or not files.is_fp8(key))
        ):
            found[target] = layer
        elif steps in _JOINS:
            numbers = re.findall(r"\.(\d+)(?=\.)", layer) if "MergeModulelist" in steps else [0]
            place = int(numbers[-1]), by_pattern[pattern].source_patterns.index(pattern)
            joined.setdefault(target, (by_pattern[pattern], {}))[1][place] = layer
        else:
            raise ValueError(
                f"{layer} is quantised, and transformers makes {target} from it by "
                f"{' and '.join(steps)}; expected a weight that is at most stacked and joined"
            )
    for target, (converter, layers) in joined.items():
        stacks = type(converter.operations[0]).__name__ == "MergeModulelist"
        found[target] = _all_of(target, layers, len(state[target]) if stacks else 1, converter)
    return found


def _all_of(
    target: str, layers: dict[tuple[int, int], str], experts: int, converter: Any
) -> list[list[str]]:
    patterns = [pattern.replace("\\", "") for pattern in converter.source_patterns]
    for expert in range(experts):
        for part, pattern in enumerate(patterns):
            if (expert, part) not in layers:
                name = pattern.replace(".*.", f".{expert}.").removesuffix(".weight").strip(".")
                raise ValueError(
                    f"{target} lacks a quantised {name} among the tensors; expected all of its "
                    "parts in one format"
                )
    if len(layers) > experts * len(patterns):
        raise ValueError(f"{target} has over {experts} experts stored; expected the config's count")
    return [[layers[expert, part] for part in range(len(patterns))] for expert in range(experts)]
