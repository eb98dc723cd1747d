"""from_pretrained: a transformers model whose quantised weights stay packed."""

import copy
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import cached_file

from grouped_gemm.integrations.transformers._checkpoint import open_file
from grouped_gemm.integrations.transformers._experts import NAME, PRECISION
from grouped_gemm.integrations.transformers._quantizer import Config, experts_weights
from grouped_gemm.quant import check_format
from grouped_gemm.quant.checkpoints import scheme_of
from grouped_gemm.runtime import checks as check

_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_NOT_THE_CONFIGS = ("dtype", "torch_dtype", "attn_implementation", "output_loading_info")


def from_pretrained(
    name: str | Path,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    precision: str | None = None,
    auto_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model with its experts on grouped_gemm.

    Args:
        name: on the Hugging Face Hub, or a folder.
        quantize, group_size, symmetric: as for grouped_gemm.quantize. Each of a plain checkpoint's
            experts' weights is quantised as it is loaded.
        precision: of the experts' products, as for grouped_gemm.moe.
        auto_class: AutoModelForCausalLM by default.
        options: for transformers' own from_pretrained, such as dtype and device_map.
    """
    check.precision(precision, {})
    if quantize is not None:
        check_format(quantize, group_size, symmetric)
        if precision not in (None, quantize):
            raise ValueError(
                f"precision is {precision!r}, but quantize is {quantize!r}; expected {precision!r} "
                "or None"
            )
    elif group_size is not None or not symmetric:
        raise ValueError(
            "group_size or symmetric is given, but quantize is None; expected a format"
        )
    for key, own in (("experts_implementation", NAME), ("quantization_config", None)):
        if (given := options.pop(key, own)) != own:
            raise ValueError(f"{key} is {given!r}; expected none, since this function sets it")

    hub = {key: options[key] for key in _HUB if key in options}
    config, options = _config(name, hub, options)
    source = _take_scheme(config) or _modelopt_scheme(name, hub)
    if source and quantize is not None:
        raise ValueError(f"quantize is {quantize!r}; expected None, since {name} is quantised")
    if quantize is not None:
        arguments = {"format": quantize, "group_size": group_size, "symmetric": symmetric}
        options["quantization_config"] = Config(quantize=arguments)
    elif isinstance(source, dict) and source.get("quant_method") == NAME:
        config.quantization_config = source
    elif source:
        loading: Any = {
            "source": dict(scheme_of(source)),
            "key_mapping": options.get("key_mapping"),
        }
        config.quantization_config = Config(**loading).to_dict()

    wants_info = options.pop("output_loading_info", False)
    try:
        model, info = (auto_class or AutoModelForCausalLM).from_pretrained(
            name, config=config, experts_implementation=NAME, output_loading_info=True, **options
        )
    except SafetensorError:
        for path in sorted(
            Path(cached_file(name, "config.json", **hub)).parent.glob("*.safetensors")
        ):
            open_file(path)
        raise
    _require_all(name, model, info["missing_keys"], new_head=auto_class is not None)
    if precision is not None:
        _set_precision(model, precision)
    return (model, info) if wants_info else model


def _set_precision(model: Any, precision: str) -> None:
    weights = list(experts_weights(model))
    if not weights:
        raise ValueError(
            f"{type(model).__name__} has no experts; expected some, since precision is given"
        )
    for name, experts, key in weights:
        check.precision(precision, {name: getattr(experts, key)})
        setattr(experts, PRECISION, precision)


def _config(name: str | Path, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """With the options that are the config's, and the rest of them."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {key: options.pop(key) for key in _NOT_THE_CONFIGS if key in options}
    if "trust_remote_code" in options:
        kept["trust_remote_code"] = options["trust_remote_code"]
    config, rest = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **options)
    return config, {key: rest[key] for key in rest if key in options} | hub | kept


def _take_scheme(config: Any) -> Any:
    """Removes it, so that transformers does not look for the package that wrote it."""
    found = [
        vars(part).pop("quantization_config", None)
        for part in (config, config.get_text_config(decoder=True))
    ]
    scheme = found[0] or found[1]
    return scheme.to_dict() if hasattr(scheme, "to_dict") else scheme


def _modelopt_scheme(name: str | Path, hub: dict[str, Any]) -> Any:
    path = cached_file(
        name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub
    )
    try:
        return path and json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is no JSON: {error}") from None


def _require_all(name: str | Path, model: Any, missing: Any, new_head: bool) -> None:
    """transformers would leave them random. Only a head that was asked for may be new."""
    body = "" if model.base_model is model or not new_head else f"{model.base_model_prefix}."
    if absent := sorted(key for key in missing if key.startswith(body)):
        more = f" and {len(absent) - 3} more" if len(absent) > 3 else ""
        raise ValueError(f"{name} lacks {', '.join(absent[:3])}{more}; expected every weight")
