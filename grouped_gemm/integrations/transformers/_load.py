"""from_pretrained: a transformers model whose quantised weights stay packed."""

import copy
from pathlib import Path
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from grouped_gemm.integrations.transformers._checkpoint import (
    Files,
    optional_file,
    read_json,
    weight_files,
)
from grouped_gemm.integrations.transformers._config import (
    NAME,
    Config,
    count_experts,
    precision_of,
    set_precision,
)
from grouped_gemm.integrations.transformers._experts import is_experts
from grouped_gemm.integrations.transformers._models import experts_weights, warn_if_none_are_ours
from grouped_gemm.quant import check_format
from grouped_gemm.quant.checkpoints import scheme_of
from grouped_gemm.runtime import checks as check

_SAME_MODELS = {"kimi_k2": "deepseek_v3"}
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
    precision: str | None = "saved",
    mesh: DeviceMesh | None = None,
    max_tokens: int | None = None,
    auto_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a transformers model with its experts on `moe`. Quantised weights stay packed.

    Args:
        name: on the Hugging Face Hub, or a folder.
        quantize: a format, as for `grouped_gemm.quantize`. Each of a plain checkpoint's experts'
            weights is quantised as it is loaded.
        group_size: for that format.
        symmetric: False gives integers zero points.
        precision: "fp8" runs the experts' products in FP8, and None does not. The default is what
            the model was saved with.
        mesh: shards the experts as `shard_experts` does. Each rank then keeps only its own.
        max_tokens: with `mesh`, the most that a rank gives in a call.
        auto_class: `AutoModelForCausalLM` by default.
        **options: for transformers' own `from_pretrained`, such as `dtype` and `device_map`.

    Returns:
        An ordinary transformers model.

    Raises:
        ValueError: if a tensor is missing, a file is truncated, or the quantisation is unknown.

    Examples:
        >>> from grouped_gemm.integrations.transformers import from_pretrained
        >>> logits = from_pretrained(name, quantize="int8")(tokens).logits
    """
    check.precision(None if precision == "saved" else precision, {})
    if quantize is not None:
        check_format(quantize, group_size, symmetric)
        if precision == "fp8" and quantize == "int8":
            raise ValueError(
                "precision is 'fp8', but quantize is 'int8'; expected 'fp8', four bits or None"
            )
    elif group_size is not None or not symmetric:
        raise ValueError(
            "group_size or symmetric is given, but quantize is None; expected a format"
        )
    if mesh is not None:
        from grouped_gemm import distributed  # which a torch without that package cannot import

        distributed.check_sharding(mesh, max_tokens)
    elif max_tokens is not None:
        raise ValueError("max_tokens is given, but mesh is None; expected a mesh to shard over")
    for key, own in (("experts_implementation", NAME), ("quantization_config", None)):
        if (given := options.pop(key, own)) != own:
            raise ValueError(f"{key} is {given!r}; expected none, since this function sets it")

    hub = {key: options[key] for key in _HUB if key in options}
    config, options = _config(name, hub, options)
    source = _take_scheme(config, name, hub)
    if source and quantize is not None:
        raise ValueError(f"quantize is {quantize!r}; expected None, since {name} is quantised")
    is_ours = isinstance(source, dict) and source.get("quant_method") == NAME
    loading: Any = {"key_mapping": options.get("key_mapping"), "offload_folder": None}
    if options.get("offload_folder") is not None:
        loading["offload_folder"] = str(options["offload_folder"])
    if mesh is not None:
        loading["share"] = [mesh.get_local_rank(), mesh.size()]
    if quantize is not None:
        arguments = {"format": quantize, "group_size": group_size, "symmetric": symmetric}
        options["quantization_config"] = Config(quantize=arguments, **loading)
    elif source:
        stored = source if is_ours else {"source": dict(scheme_of(source))}
        config.quantization_config = Config(**stored | loading).to_dict()
    elif mesh is not None:
        options["quantization_config"] = Config(**loading)
    if precision == "saved":
        precision = None if quantize == "int8" else precision_of(config.get_text_config())

    files = Files(weight_files(name, hub, options.get("variant")))
    if not source and (layers := files.layers()):
        raise ValueError(
            f"{min(layers)} is quantised, but {name} does not say how; expected a "
            "quantization_config in its config.json"
        )
    wants_info = options.pop("output_loading_info", False)
    try:
        model, info = (auto_class or AutoModelForCausalLM).from_pretrained(
            name, config=config, experts_implementation=NAME, output_loading_info=True, **options
        )
    except RuntimeError:  # which says only that some conversion failed
        _require_none(name, files.absent_experts(count_experts(config.get_text_config())))
        raise
    # transformers leaves what is missing random. Only a head that was asked for may be new.
    body = "" if model.base_model is model or auto_class is None else f"{model.base_model_prefix}."
    _require_none(name, [key for key in info["missing_keys"] if key.startswith(body)])
    warn_if_none_are_ours(model)
    _set_precision(model, precision)
    if mesh is not None:
        if not (source or quantize):  # the quantiser has only cut the experts
            model.hf_quantizer.remove_quantization_config(model)
        stacks = frozenset(getattr(experts, key) for _, experts, key in experts_weights(model))
        distributed.shard(model, mesh, max_tokens, stacks)
    return (model, info) if wants_info else model


def _set_precision(model: PreTrainedModel, precision: str | None) -> None:
    weights = list(experts_weights(model)) if precision else []
    if precision and not weights:
        raise ValueError(
            f"{type(model).__name__} has no experts; expected some, since precision is given"
        )
    for name, experts, key in weights:
        check.precision(precision, {name: getattr(experts, key)})
    for module in filter(is_experts, model.modules()):
        set_precision(module.config, precision)
    set_precision(model.config.get_text_config(), precision)


def _config(name: str | Path, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """With the options that are the config's, and the rest of them."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {key: options.pop(key) for key in _NOT_THE_CONFIGS if key in options}
    if "trust_remote_code" in options:
        kept["trust_remote_code"] = options["trust_remote_code"]
    stored, rest = PreTrainedConfig.get_config_dict(given or name, **options)
    kind = stored.get("model_type")
    if kind in _SAME_MODELS and kind not in CONFIG_MAPPING and not kept.get("trust_remote_code"):
        stored = {key: stored[key] for key in stored if key not in ("model_type", "auto_map")}
        make = CONFIG_MAPPING[_SAME_MODELS[kind]].from_dict
        config, rest = make(stored, return_unused_kwargs=True, **rest)
    else:
        config, rest = AutoConfig.from_pretrained(
            given or name, return_unused_kwargs=True, **options
        )
    return config, {key: rest[key] for key in rest if key in options} | hub | kept


def _take_scheme(config: PreTrainedConfig, name: str | Path, hub: dict[str, Any]) -> Any:
    """Removes it, so that transformers does not look for the package that wrote it."""
    found = [
        vars(part).pop(key, None)
        for key in ("quantization_config", "compression_config")
        for part in (config, config.get_text_config(decoder=True))
    ]
    scheme: Any = next(filter(None, found), None)
    scheme = scheme.to_dict() if hasattr(scheme, "to_dict") else scheme
    is_modelopt = isinstance(scheme, dict) and scheme.get("quant_method") == "modelopt"
    if (is_modelopt or not scheme) and (path := optional_file(name, "hf_quant_config.json", hub)):
        return scheme | read_json(path) if scheme else read_json(path)
    return scheme


def _require_none(name: str | Path, missing: list[str]) -> None:
    if absent := sorted(missing):
        more = f" and {len(absent) - 3} more" if len(absent) > 3 else ""
        raise ValueError(f"{name} lacks {', '.join(absent[:3])}{more}; expected every weight")
