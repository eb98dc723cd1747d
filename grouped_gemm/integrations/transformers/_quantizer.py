"""Our quantiser for transformers. It reads a quantised checkpoint, or quantises while loading."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from grouped_gemm import quant
from grouped_gemm.functional import linear
from grouped_gemm.integrations.transformers._checkpoint import Files, Sources, find_sources
from grouped_gemm.integrations.transformers._experts import NAME, is_experts, is_known, weight_names
from grouped_gemm.quant import QuantizedWeight

FORMAT_VERSION = 1
# A saved weight goes by its number, since transformers would split or rename it by its own name.
_SAVED = re.compile(r"(?:.*\.)?packed\.(\d+)\.header")
_READ_BY_US = (
    r"(^|\.)packed\.\d+\.",
    r"\.(qweight|qzeros|scales|g_idx|[kv]_scale|input_(global_)?scale)$",
    r"\.weight_(packed|shape|zero_point|g_idx|scale|scale_2|scale_inv|global_scale)$",
    r"\.(scale|qscale_(weight|act)|activation_scale)$",
)


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):
    """A saved model's has only `weights`: the names of the quantised ones, in order."""

    def __init__(self, version: int = FORMAT_VERSION, weights: Any = (), **loading: Any) -> None:
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the quantization_config has version {version!r}; this release reads "
                f"{FORMAT_VERSION}"
            )
        self.quant_method, self.version, self.weights = NAME, version, list(weights)
        self.source = loading.get("source")  # another package's quantization_config
        self.quantize: Any = loading.get("quantize")  # quant.quantize's arguments
        self.key_mapping = loading.get("key_mapping")

    @classmethod
    def from_dict(cls, config_dict: Any, **_: Any) -> "Config":
        return cls(**config_dict)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


class QuantizedLinear(nn.Linear):
    """A subclass, so that peft takes it."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = is_compileable = True
    quantization_config: Config

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads to the CPU or the disk; expected GPUs that hold the whole "
                "quantised model, or the CPU alone"
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        config = self.quantization_config
        _use_our_experts(model)
        self._sources: dict[str, Sources] = {}
        if config.quantize:
            self._to_quantize = {name: owner for name, owner, _ in experts_weights(model)}
            if not self._to_quantize:
                raise ValueError(
                    f"{type(model).__name__} has no experts; expected some to quantise"
                )
            return
        self._files = Files(checkpoint_files)
        if config.source:
            self._sources = find_sources(model, self._files, config.key_mapping)
        else:
            self._sources = _saved_sources(model, self._files, config.weights)
        self._shapes = {
            name: _reserve(model, name, self._files.size_of(found))
            for name, found in self._sources.items()
        }
        own = [re.escape(name) for name in self._sources]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *_READ_BY_US, *own}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        source, quiet = self.quantization_config.source, not logging.is_progress_bar_enabled()
        options: Any = {"console": Console(stderr=True), "transient": True, "disable": quiet}
        for name in (
            track(self._sources, "Packing quantised weights", **options) if self._sources else ()
        ):
            owner, key = _place(model, name)
            found: Any = self._sources[name]
            transposed = self._is_transposed(name, owner)
            tensors = self._files.move_to(owner._buffers.pop(key).device, transposed)
            owner._non_persistent_buffers_set.discard(key)
            weight = (
                quant.from_checkpoint(tensors, found, source)
                if source
                else quant.from_state_dict(tensors, found)
            )
            _install(owner, key, _fitted(name, weight, self._shapes[name], model.dtype))
        mark_quantized(model)
        return model

    def _is_transposed(self, name: str, owner: Any) -> bool:
        found = self._sources[name]
        if not (isinstance(found, str) and self._files.is_fp8(found)):
            return False
        turned = self._files.shape_of(found) != self._shapes[name]
        return turned or getattr(owner, "is_transposed", False)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(self.quantization_config.quantize) and param_name in self._to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        return (
            quant.quantize(param.to("meta"), **self.quantization_config.quantize).nbytes
            / param.numel()
        )

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.quantization_config.quantize)

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        names = [name for name, x in model.named_modules() if isinstance(x, QuantizedWeight)]
        model.config.quantization_config = Config(weights=names)
        numbers, state = {name: f"packed.{index}" for index, name in enumerate(names)}, {}
        for key, value in model.state_dict().items():
            owner, _, part = key.rpartition(".")
            state[f"{numbers[owner]}.{part}" if owner in numbers else key] = value
        return state, {}


class _Quantize(ConversionOps):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments

    def convert(
        self, input_dict: Any, model: Any = None, missing_keys: Any = None, **_: Any
    ) -> Any:
        for name, value in input_dict.items():
            (owner, key), value = (
                _place(model, name),
                value[0] if isinstance(value, list) else value,
            )
            expected = getattr(owner, key)
            if value.shape != expected.shape:
                raise ValueError(
                    f"{name} has shape {list(value.shape)}; expected {list(expected.shape)}"
                )
            plain = (value.mT if owner.is_transposed else value).to(expected.dtype)
            _install(owner, key, quant.quantize(plain, **self.arguments))
            owner._is_hf_initialized = True
            missing_keys.discard(name)
        return {}


def experts_weights(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The full name, the module and the attribute of each weight of an experts module."""
    for path, module in model.named_modules():
        if is_experts(module):
            _require_known(path, module)
            for key in weight_names(module):
                yield f"{path}.{key}".lstrip("."), module, key


def mark_quantized(model: Any) -> None:
    """Has its experts run on ours, and has save_pretrained store them packed."""
    _use_our_experts(model)
    if hasattr(model, "save_pretrained"):
        model.config.quantization_config = config = Config()
        model.hf_quantizer = Quantizer(config)
        model.is_quantized, model.quantization_method = True, NAME


def _use_our_experts(model: Any) -> None:
    for module in (model, *filter(is_experts, model.modules())):
        if hasattr(module, "config"):
            module.config._experts_implementation = NAME


def _require_known(path: str, experts: Any) -> None:
    if not is_known(experts):
        raise ValueError(
            f"{path} has parts that grouped_gemm does not know, so only transformers can run it; "
            "expected plain weights there"
        )


def _place(model: Any, name: str) -> tuple[Any, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _saved_sources(model: Any, files: Files, names: list[str]) -> dict[str, Sources]:
    """The model may have another head than the one that was saved, or none."""
    prefixes = {int(m[1]): m[0].removesuffix("header") for m in map(_SAVED.fullmatch, files) if m}
    state, base = model.state_dict(), f"{model.base_model_prefix}."
    found: dict[str, Sources] = {}
    for index, name in enumerate(names):
        for own in (name, base + name, name.removeprefix(base)):
            if own in state:
                if index not in prefixes:
                    raise ValueError(f"packed.{index}.header, of {name}, is not among the tensors")
                found[own] = prefixes[index]
                break
    return found


def _reserve(model: Any, name: str, size: int) -> torch.Size:
    """Puts a buffer of that many bytes in the weight's place, and returns the weight's shape.

    transformers counts such a buffer for its device_map, and places it, but does not load it.
    """
    owner, key = _place(model, name)
    if is_experts(owner):
        _require_known(name, owner)
    elif type(owner) is not nn.Linear:
        raise ValueError(
            f"{name} is quantised, in a {type(owner).__name__}; expected experts or an nn.Linear"
        )
    plain = owner._parameters.pop(key)
    owner.register_buffer(key, plain.new_empty(-(-size // plain.element_size())), persistent=False)
    owner._is_hf_initialized = True
    return (plain.mT if getattr(owner, "is_transposed", False) else plain).shape


def _fitted(name: str, weight: QuantizedWeight, shape: torch.Size, dtype: Any) -> QuantizedWeight:
    if weight.shape not in (shape, (1, *shape)):
        raise ValueError(f"{name} has shape {list(weight.shape)}; expected {list(shape)}")
    return quant.wrap(weight.packed(), shape, dtype)


def _install(owner: Any, key: str, weight: QuantizedWeight) -> None:
    owner._parameters.pop(key, None)
    setattr(owner, key, weight)
    if type(owner) is nn.Linear:
        owner.__class__ = QuantizedLinear
