"""Our quantiser for transformers. It reads a quantised checkpoint, or quantises while loading."""

import gc
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging

from grouped_gemm import quant
from grouped_gemm.integrations.transformers import _save
from grouped_gemm.integrations.transformers._config import NAME, Config
from grouped_gemm.integrations.transformers._experts import AS_ASKED, is_experts
from grouped_gemm.integrations.transformers._loading import Loading, QuantizedLinear, owner_of
from grouped_gemm.integrations.transformers._models import use_our_experts
from grouped_gemm.quant import QuantizedWeight
from grouped_gemm.runtime.progress import progress


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = is_compileable = True
    quantization_config: Config
    _loading: "Loading | None" = None
    _device_map: Any = None

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        self._device_map = device_map  # called again once "auto" is resolved
        on_disk = isinstance(device_map, dict) and "disk" in device_map.values()
        if on_disk and self.quantization_config.offload_folder is None:
            raise ValueError(
                "device_map puts a part of the model on the disk; expected an offload_folder too, "
                "given to grouped_gemm.integrations.transformers.from_pretrained"
            )

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Any = None, **_: object
    ) -> None:
        use_our_experts(model)
        # Up to 5.20, transformers would otherwise keep the stored type of each renamed tensor.
        self.pre_quantized = False
        self._loading = Loading(model, self.quantization_config, checkpoint_files)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> Any:
        assert self._loading is not None
        self._loading.finish(self._device_map)
        self._loading = None
        _mark(model)
        return model

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **_: object
    ) -> bool:
        return self._loading is not None and param_name in self._loading.to_convert

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        size = self._loading.bytes_of(param_name) if self._loading else None
        if size is None and isinstance(param, QuantizedWeight):
            size = param.nbytes
        return param.element_size() if size is None else size / max(param.numel(), 1)

    def get_quantize_ops(self) -> ConversionOps:
        assert self._loading is not None
        return _Quantize(partial(self._loading.convert, self._device_map))

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel, *_: object, **__: Any
    ) -> tuple[Any, Any]:
        is_adapter = getattr(model, "_hf_peft_config_loaded", False)  # which alone is saved then
        return None if is_adapter else _save.state_of(model), {}

    def dequantize(self, model: PreTrainedModel, dtype: Any = None) -> Any:
        weights = _save.quantized_weights(model)
        trains = all(x.requires_grad for x in model.parameters() if type(x) is nn.Parameter)
        for name in progress(list(weights), "Dequantising", logging.is_progress_bar_enabled()):
            owner, key = owner_of(model, name)
            plain = quant.real(owner, key).dequantize(dtype).contiguous()
            quant.replace(owner, key, nn.Parameter(plain, trains))
            if type(owner) is QuantizedLinear:
                owner.__class__ = nn.Linear  # type: ignore[assignment]
        for each in _holders(model):
            if not _save.quantized_weights(each):
                vars(each.config).pop(_save.GUARD, None)
                self.remove_quantization_config(each)
        return model


class _Quantize(ConversionOps):
    def __init__(self, take: Any) -> None:
        self.take = take

    def convert(self, input_dict: Any, missing_keys: Any = None, **_: object) -> Any:
        for name, value in input_dict.items():
            self.take(name, value[0] if isinstance(value, list) else value)
            missing_keys.discard(name)
        return {}


def mark_quantized(module: nn.Module) -> None:
    """Has its experts run on ours, and every model that holds them save them packed."""
    use_our_experts(module)
    for model in _holders(module):
        _mark(model)


def _mark(model: PreTrainedModel) -> None:
    use_our_experts(model)
    for experts in filter(is_experts, model.modules()):
        setattr(experts, AS_ASKED, True)
    model.hf_quantizer = Quantizer(Config())
    model.is_quantized, model.quantization_method = True, NAME
    if hasattr(model.config, "quantization_config"):
        model.config.quantization_config = Config()


def _holders(module: nn.Module) -> list[Any]:
    """The models that have any of its parts. A module does not know its parents."""
    parts = set(module.modules())
    models = [x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel)]
    return [x for x in models if "_modules" in vars(x) and not parts.isdisjoint(x.modules())]
