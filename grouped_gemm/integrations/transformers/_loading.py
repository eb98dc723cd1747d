"""Makes the parameters that transformers cannot load, and puts each where its device_map says."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from grouped_gemm import quant
from grouped_gemm.functional import linear
from grouped_gemm.integrations.transformers._checkpoint import Files
from grouped_gemm.integrations.transformers._config import Config
from grouped_gemm.integrations.transformers._experts import is_experts, is_known
from grouped_gemm.integrations.transformers._models import experts_weights
from grouped_gemm.integrations.transformers._sources import (
    Names,
    Origin,
    find_sources,
    numbered_sources,
)
from grouped_gemm.quant import QuantizedWeight
from grouped_gemm.runtime.progress import progress

_READ_BY_US = (
    r"(^|\.)packed\.\d+\.",
    r"\.(qweight|qzeros|scales|g_idx|[kv]_scale|input_(global_)?scale|input_zero_point)$",
    r"\.weight_(packed|shape|zero_point|g_idx|scale|scale_2|scale_inv|global_scale)$",
    r"\.(scale|qscale_(weight|act)|activation_scale)$",
)
_OF_AN_EXPERT = r"experts\.\d+\.\w+\.(weight|bias)$"


class QuantizedLinear(nn.Linear):
    """A subclass, so that peft takes it."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Loading:
    """While transformers loads and places the rest, one number stands in for each of ours."""

    def __init__(self, model: PreTrainedModel, config: Config, paths: Any) -> None:
        self.model, self.config = model, config
        self.names = Names(model, config.key_mapping)
        self.plain = self.names.state  # on the meta device
        self.sources: dict[str, Origin] = {}
        self.to_convert: set[str] = set()  # once transformers has read them
        self.made: dict[str, Tensor] = {}
        self.stand_ins: dict[str, Any] = {}  # the handle of the hook that hides each
        self.sizes: dict[Any, int] = {}
        wants_experts = config.quantize or config.share
        stacks = {name for name, _, _ in experts_weights(model)} if wants_experts else set()
        if wants_experts and not stacks:
            purpose = "quantise" if config.quantize else "shard"
            raise ValueError(f"{type(model).__name__} has no experts; expected some to {purpose}")
        self.shares = {name: self._share(name) for name in stacks if config.share}
        if wants_experts and not (config.source or config.weights):
            self.to_convert = stacks
            return
        self.files = Files(paths)
        if config.source:
            self.sources = find_sources(self.names, self.files)
        else:
            self.sources = numbered_sources(self.names, self.files, config.weights)
        self.to_convert = stacks - set(self.sources)
        self.tied = set((getattr(model, "all_tied_weights_keys", None) or {}).values())
        for name in self.sources:
            self._stand_in(name)
        own = {*_READ_BY_US, _OF_AN_EXPERT, *map(re.escape, self.sources)}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *own,
        }

    def bytes_of(self, name: str) -> int | None:
        """What a parameter will take. It reads one expert of each kind to learn that."""
        size = self._whole_bytes(name)
        return size // self.config.share[1] if size and name in self.shares else size

    def _whole_bytes(self, name: str) -> int | None:
        if name in self.to_convert:
            return self._quantized(name, self.plain[name]).nbytes
        if name not in self.sources:
            return None
        if not self._stays_packed(name):
            return self.plain[name].nbytes
        names = self.sources[name].names
        first, count = (names, 1) if isinstance(names, str) else (names[:1], len(names))
        kind = tuple(map(self.files.outline, [first] if isinstance(first, str) else first[0]))
        if kind not in self.sizes:
            self.sizes[kind] = self._read(name, first, torch.device("cpu")).nbytes
        return count * self.sizes[kind]

    def convert(self, device_map: Any, name: str, value: Tensor) -> None:
        expected = self.plain[name]
        if value.shape != expected.shape:
            raise ValueError(
                f"{name} has shape {list(value.shape)}; expected {list(expected.shape)}"
            )
        weight = self._quantized(name, self._own(name, value).to(expected.dtype))
        self.made[name] = self._parked(name, weight, device_map)
        self._stand_in(name)

    def finish(self, device_map: Any) -> None:
        shown, made = logging.is_progress_bar_enabled(), {}
        for name in progress(list(self.stand_ins), "Packing quantised weights", shown):
            owner, key = owner_of(self.model, name)
            self.stand_ins[name].remove()
            if name not in self.made:
                place = _place_in(device_map, name)
                value = self._make(name, torch.device("cpu" if place == "disk" else place))
                self.made[name] = self._parked(name, value, device_map)
            quant.replace(owner, key, self.made.pop(name))
            if type(owner) is nn.Linear and isinstance(owner.weight, QuantizedWeight):
                owner.__class__ = QuantizedLinear
            made[name] = owner, key
        for name, source in (getattr(self.model, "all_tied_weights_keys", None) or {}).items():
            if source in made and name not in made:
                quant.replace(*owner_of(self.model, name), quant.real(*made[source]))

    def _quantized(self, name: str, weight: Tensor) -> Tensor:
        """If that is asked for."""
        if not self.config.quantize:
            return weight
        upright = quant.quantize(self._upright(name, weight), **self.config.quantize)
        return self._upright(name, upright)

    def _share(self, name: str) -> slice:
        from grouped_gemm import distributed  # which a torch without that package cannot import

        rank, ranks = self.config.share
        count = distributed.count_share(name, len(self.plain[name]), ranks)
        return slice(rank * count, (rank + 1) * count)

    def _own(self, name: str, stack: Tensor) -> Tensor:
        """A copy of this rank's experts, so that the others' memory is freed."""
        return stack[self.shares[name]].clone() if name in self.shares else stack

    def _stand_in(self, name: str) -> None:
        """No state dict has it, so transformers neither loads it nor misses it."""
        owner, key = owner_of(self.model, name)
        stand_in = nn.Parameter(torch.zeros(1, dtype=self.plain[name].dtype, device="cpu"), False)
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        owner._parameters[key] = stand_in
        owner._is_hf_initialized = True
        self.stand_ins[name] = owner._register_state_dict_hook(partial(_hide, key))

    def _stays_packed(self, name: str) -> bool:
        owner = owner_of(self.model, name)[0]
        has_kernel = is_known(owner) if is_experts(owner) else type(owner) is nn.Linear
        return self.sources[name].is_quantized and has_kernel and name not in self.tied

    def _make(self, name: str, device: torch.device) -> Tensor:
        source, plain = self.sources[name], self._upright(name, self.plain[name])
        is_by_expert = not isinstance(source.names, str) and len(source.names) == len(plain)
        reads_own = is_by_expert and name in self.shares
        if reads_own:
            source = source._replace(names=source.names[self.shares[name]])
            plain = plain[self.shares[name]]
        if source.is_quantized:
            value: Any = self._read(name, source.names, device)
        else:
            files = self.files.move_to(device, False)
            join = _interleaved if self._interleaves(name) else torch.cat
            value = torch.stack([join([files[key] for key in keys]) for keys in source.names])
        if value.shape not in (plain.shape, (1, *plain.shape)):
            raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(plain.shape)}")
        if source.is_quantized:
            value = quant.wrap(value.packed(), plain.shape, plain.dtype)
        value = self._upright(name, value if reads_own else self._own(name, value))
        if self._stays_packed(name):
            return value
        return (value.dequantize() if source.is_quantized else value.to(plain.dtype)).contiguous()

    def _read(self, name: str, names: Any, device: torch.device) -> QuantizedWeight:
        transposed = isinstance(names, str) and self.files.is_bytes(names)
        if transposed and not self._is_transposed(name):
            transposed = self.files.shape_of(names) != self.plain[name].shape
        files = self.files.move_to(device, transposed)
        if not self.config.source:
            return quant.from_state_dict(files, names)
        options: Any = {"interleave": self._interleaves(name), "aliases": self.names.aliases}
        return quant.from_checkpoint(files, names, self.config.source, **options)

    def _parked(self, name: str, value: Tensor, device_map: Any) -> Tensor:
        """If its place is the disk, the same in a file that is mapped into memory."""
        if _place_in(device_map, name) != "disk":
            return value
        path = Path(self.config.offload_folder) / f"{name}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # another model may have the old one mapped
        torch.save(value, path)
        return torch.load(path, mmap=True, weights_only=True)

    def _interleaves(self, name: str) -> bool:
        return not getattr(owner_of(self.model, name)[0], "is_concatenated", True)

    def _is_transposed(self, name: str) -> bool:
        owner = owner_of(self.model, name)[0]
        return getattr(owner, "is_transposed", False) and self.plain[name].dim() == 3

    def _upright(self, name: str, weight: Tensor) -> Tensor:
        """From the module's layout to [..., N, K], or back."""
        return weight.mT if self._is_transposed(name) else weight


def _hide(key: str, module: nn.Module, state: Any, prefix: str, metadata: object) -> None:
    del state[prefix + key]


def _interleaved(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts, 1).flatten(0, 1)


def owner_of(model: PreTrainedModel, name: str) -> tuple[Any, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _place_in(device_map: Any, name: str) -> Any:
    while device_map and name and name not in device_map:
        name = name.rpartition(".")[0]
    return (device_map or {}).get(name, "cpu")
