"""What we keep in a model's config."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

NAME = "grouped_gemm"  # of the experts' implementation, the quantiser, and our settings' key
FORMAT_VERSION = 1  # of a model in our own format, and of our settings
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):
    """A saved model's has only `weights`: the names of the quantised ones, in order."""

    def __init__(self, version: int = FORMAT_VERSION, weights: Any = (), **loading: Any) -> None:
        _check_version("quantization_config", version)
        self.quant_method, self.version, self.weights = NAME, version, list(weights)
        self.source = loading.get("source")  # another package's quantization_config
        self.quantize: Any = loading.get("quantize")  # quant.quantize's arguments
        self.share: Any = loading.get("share")  # this rank and the ranks, if they share the experts
        self.key_mapping = loading.get("key_mapping")
        self.offload_folder: Any = loading.get("offload_folder")

    @classmethod
    def from_dict(cls, config_dict: Any, **_: object) -> "Config":
        return cls(**config_dict)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


def precision_of(config: PreTrainedConfig) -> str | None:
    if NAME not in config.__dict__:
        return None
    settings = getattr(config, NAME)
    _check_version(f"config's {NAME}", settings.get("version") if type(settings) is dict else None)
    return settings.get("precision")


def set_precision(config: PreTrainedConfig, precision: str | None) -> None:
    vars(config).pop(NAME, None)
    if precision is not None:
        setattr(config, NAME, {"version": FORMAT_VERSION, "precision": precision})


def count_experts(config: PreTrainedConfig) -> int:
    """In each layer, or 0."""
    parts = config, getattr(config, "ffn_config", None)
    counts = [getattr(part, key, None) for part in parts for key in _COUNTS]
    return max([count for count in counts if isinstance(count, int)], default=0)


def _check_version(name: str, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(f"the {name} has version {version!r}; this release reads {FORMAT_VERSION}")
