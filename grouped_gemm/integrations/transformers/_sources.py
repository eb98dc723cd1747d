"""Which of a checkpoint's tensors make each of a model's parameters, and the reverse."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from grouped_gemm.integrations.transformers._checkpoint import Files
from grouped_gemm.integrations.transformers._experts import is_experts, weight_names

_JOINS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"], ["Concatenate"])
# As llm-compressor, AutoRound and ModelOpt store any family's experts.
_OF_AN_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.(weight|bias)")
_LEAVES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
# In our own format a weight goes by its number, since transformers would split or rename it.
_NUMBERED = re.compile(r"(?:.*\.)?packed\.(\d+)\.header")


class Origin(NamedTuple):
    names: str | list[list[str]]  # as quant.from_checkpoint takes them; or plain tensors' keys
    is_quantized: bool = True


class _Place(NamedTuple):
    """Of a stored layer, within a parameter."""

    target: str
    expert: int
    part: int
    parts: tuple[str, ...]  # their names, with * for the expert's number


class Names:
    """transformers' rules for a model's checkpoints."""

    def __init__(self, model: PreTrainedModel, key_mapping: Any = None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self.converters = [x for x in conversions if isinstance(x, WeightConverter)]
        self.model, self.state = model, dict(model.named_parameters(remove_duplicate=False))

    def target_of(self, key: str) -> tuple[str, Any, str | None]:
        """The model's name for it, and the converter and the pattern that took it."""
        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(
            key, self.renamings, self.converters, prefix, self.state
        )
        own = [x for x in self.converters if pattern in x.source_patterns]
        return target, own[-1] if own else None, pattern

    def aliases(self, layer: str) -> list[str]:
        """A tool's rules name modules as the model had them, and its tensors may be renamed."""
        renamed = rename_source_key(f"{layer}.weight", self.renamings, [])[0]
        return [renamed.removesuffix(".weight")] if renamed != f"{layer}.weight" else []

    def converter_to(self, name: str) -> Any:
        own = (x for x in self.converters if any(re.search(p, name) for p in x.target_patterns))
        return next(own, None)

    def leaves(self, name: str) -> Sequence[str]:
        """The family's usual names for the layers of one expert that make that stack."""
        patterns = getattr(self.converter_to(name), "source_patterns", ())
        own = tuple(p.replace("\\", "").removesuffix(".weight").split(".")[-1] for p in patterns)
        known = _LEAVES[name.rpartition(".")[2]]
        return own if own in known[:2] and "gate_up_proj" not in own else known[0]

    def place_of(self, key: str) -> _Place | None:
        """Of one expert's tensor, for which transformers has no rule."""
        if not (match := _OF_AN_EXPERT.fullmatch(key)):
            return None
        parent, expert, leaf, end = match.groups()
        prefix = self.model.base_model_prefix
        down = rename_source_key(f"{parent}.down_proj", self.renamings, [], prefix, self.state)[0]
        path = down.rpartition(".")[0]
        if down not in self.state or not is_experts(experts := self.model.get_submodule(path)):
            return None
        for stack in weight_names(experts):
            for leaves in (x for x in _LEAVES[stack] if leaf in x):
                target = f"{path}.{stack}" + ("_bias" if end == "bias" else "")
                parts = tuple(f"{parent}.*.{x}.{end}" for x in leaves)
                return _Place(target, int(expert), leaves.index(leaf), parts)
        return None


def find_sources(names: Names, files: Files) -> dict[str, Origin]:
    """For each parameter that is quantised, or that transformers would not stack."""
    found: dict[str, Origin] = {}
    joined: dict[str, dict[_Place, str]] = {}
    layers = files.layers()
    for layer in sorted(layers):
        place = _place_of_layer(names, files, layer)
        if isinstance(place, str):
            found[place] = Origin(layer)
        elif place is not None:  # or else another head's, or a layer's for speculative decoding
            joined.setdefault(place.target, {})[place] = layer
    quantized = set(joined)
    for key in files:
        is_plain = _OF_AN_EXPERT.fullmatch(key) and key.removesuffix(".weight") not in layers
        if is_plain and names.target_of(key)[0] not in names.state:
            place = names.place_of(key)
            if place and place.target in names.state and place.target not in quantized:
                joined.setdefault(place.target, {})[place] = key
    for target, places in joined.items():
        stack = names.state[target]
        each = _all_of(places, len(stack) if "*" in next(iter(places)).parts[0] else 1)
        found[target] = Origin(each, target in quantized)
    return found


def _place_of_layer(names: Names, files: Files, layer: str) -> str | _Place | None:
    for key in (f"{layer}.weight", layer):
        target, converter, pattern = names.target_of(key)
        if target in names.state:
            break
    else:
        return names.place_of(f"{layer}.weight")
    steps = [type(x).__name__ for x in converter.operations] if converter else []
    # A packed matrix is [N, K] in any case, and with check_dims the shape tells.
    if not steps or (
        steps == ["Transpose"] and (converter.operations[0].check_dims or not files.is_bytes(key))
    ):
        return target
    if steps not in _JOINS:
        raise ValueError(
            f"{layer} is quantised, and transformers makes {target} from it by "
            f"{' and '.join(steps)}; expected a weight that is at most stacked and joined"
        )
    numbers = re.findall(r"\.(\d+)(?=\.)", layer) if "MergeModulelist" in steps else [0]
    parts = tuple(x.replace("\\", "") for x in converter.source_patterns)
    return _Place(target, int(numbers[-1]), converter.source_patterns.index(pattern), parts)


def _all_of(places: dict[_Place, str], experts: int) -> list[list[str]]:
    first = next(iter(places))
    wanted = [
        [first._replace(expert=expert, part=part) for part in range(len(first.parts))]
        for expert in range(experts)
    ]
    for place in (x for parts in wanted for x in parts if x not in places):
        name = place.parts[place.part].replace("*", str(place.expert)).strip(".")
        kind = "" if places[first].endswith((".weight", ".bias")) else "a quantised "
        raise ValueError(
            f"{first.target} lacks {kind}{name.removesuffix('.weight')} among the tensors; "
            "expected all of its parts in one format"
        )
    if len(places) > experts * len(first.parts):
        raise ValueError(
            f"{first.target} has over {experts} experts stored; expected the config's count"
        )
    return [[places[place] for place in parts] for parts in wanted]


def numbered_sources(names: Names, files: Files, weights: list[str]) -> dict[str, Origin]:
    """In our own format. The model may have another head than the one that was saved, or none."""
    matches = filter(None, map(_NUMBERED.fullmatch, files))
    prefixes = {int(match[1]): match[0].removesuffix("header") for match in matches}
    base, found = f"{names.model.base_model_prefix}.", {}
    for index, name in enumerate(weights):
        for own in (x for x in (name, base + name, name.removeprefix(base)) if x in names.state):
            if index not in prefixes:
                raise ValueError(f"packed.{index}.header, of {name}, is not among the tensors")
            found[own] = Origin(prefixes[index])
            break
    return found
