"""What save_pretrained writes of a quantised model: the most widely read format that is exact."""

import json
import re
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from grouped_gemm import quant
from grouped_gemm.integrations.transformers._config import NAME, Config, precision_of
from grouped_gemm.integrations.transformers._experts import is_experts
from grouped_gemm.integrations.transformers._sources import Names
from grouped_gemm.quant import QuantizedWeight, checkpoints
from grouped_gemm.runtime.checks import is_packed

# transformers refuses a config.json in which this names no implementation that it has. Where it
# cannot read the experts, it would otherwise go on with random ones.
GUARD = "experts_implementation"
_OUR_LOADER = "read this model with grouped_gemm.integrations.transformers.from_pretrained"


class _Layout(NamedTuple):
    """A weight as compressed-tensors' layers."""

    weight: QuantizedWeight  # [..., N, K]
    layers: list[list[str]]  # for each matrix, those that it joins
    rows: list[slice]  # of each of those
    scheme: Any  # None if it cannot be stored so
    owner: Any


def quantized_weights(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """The module and the attribute of each, by name."""
    found = {
        f"{path}.{key}".lstrip("."): (owner, key)
        for path, owner in model.named_modules(remove_duplicate=False)
        for key, x in owner._parameters.items()
        if is_packed(getattr(x, "_local_tensor", x))
    }
    for name, (owner, key) in found.items():
        if not is_packed(getattr(owner, key)):
            raise ValueError(f"{name} is sharded; expected a model that is whole on this rank")
    return found


def state_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """It also puts the quantization_config that describes them into the model's config."""
    places, names = quantized_weights(model), Names(model)
    state = {
        key: x for key, x in model.state_dict().items() if key.rpartition(".")[0] not in places
    }
    layouts = {name: _layout(name, *place, names) for name, place in places.items()}
    scheme: Any = None
    if _is_gpt_oss(model, layouts):
        scheme, guard = _gpt_oss(layouts, state), None
    elif layouts and all(layout.scheme for layout in layouts.values()):
        scheme = _compressed_tensors(model, layouts, state)
        guard = None if _transformers_reads(model, layouts, names) else _OUR_LOADER
    else:
        scheme, guard = Config(weights=list(layouts)), NAME
        for index, layout in enumerate(layouts.values()):
            layout.weight.state_dict(state, f"packed.{index}.")
    model.config.quantization_config = scheme
    vars(model.config).pop(GUARD, None)
    if guard:
        setattr(model.config, GUARD, guard)
    return state


def _layout(name: str, owner: Any, key: str, names: Names) -> _Layout:
    weight, path = quant.real(owner, key), name.rpartition(".")[0]
    weight = weight.mT if weight.transposed else weight
    if is_experts(owner):
        leaves = names.leaves(name)
        layers = [[f"{path}.{expert}.{leaf}" for leaf in leaves] for expert in range(len(weight))]
        size, count = weight.shape[1] // len(leaves), len(leaves)
        if getattr(owner, "is_concatenated", True):
            rows = [slice(part * size, (part + 1) * size) for part in range(count)]
        else:
            rows = [slice(part, None, count) for part in range(count)]
    else:
        layers, rows = [[path]], [slice(None)]
        if not isinstance(owner, nn.Linear) or names.converter_to(name):  # which would cut it
            return _Layout(weight, layers, rows, None, owner)
    return _Layout(weight, layers, rows, checkpoints.compressed_tensors_scheme(weight, rows), owner)


def _is_gpt_oss(model: PreTrainedModel, layouts: dict[str, _Layout]) -> bool:
    own = [
        is_experts(x.owner) and x.scheme and x.weight.format == "mxfp4" for x in layouts.values()
    ]
    return model.config.model_type == "gpt_oss" and all(own) and _has_all_experts(model, layouts)


def _has_all_experts(model: PreTrainedModel, layouts: dict[str, _Layout]) -> bool:
    own = sum(is_experts(layout.owner) for layout in layouts.values())
    return own == 2 * sum(map(is_experts, model.modules()))


def _gpt_oss(layouts: dict[str, _Layout], state: dict[str, Tensor]) -> dict[str, Any]:
    for name, layout in layouts.items():
        state |= checkpoints.gpt_oss(layout.weight, name)
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def _compressed_tensors(
    model: PreTrainedModel, layouts: dict[str, _Layout], state: dict[str, Tensor]
) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for name, (weight, layers, rows, scheme, owner) in layouts.items():
        state |= checkpoints.compressed_tensors(weight, layers, rows, scheme)
        if is_experts(owner) and state.pop(f"{name}_bias", None) is not None:
            biases = quant.real(owner, f"{name.rpartition('.')[2]}_bias").detach()
            for bias, own in zip(biases, layers, strict=True):
                state |= {f"{x}.bias": bias[r].clone() for x, r in zip(own, rows, strict=True)}
        if is_experts(owner) and weight.format == "fp8" and precision_of(owner.config) == "fp8":
            scheme = scheme | _fp8_activations(weight)
        group = groups.setdefault(json.dumps(scheme), scheme | {"targets": []})
        group["targets"] += _targets(model, layers[0], is_experts(owner))
    if len(groups) == 1:
        next(iter(groups.values()))["targets"] = ["Linear"]
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": x for index, x in enumerate(groups.values())},
        "ignore": _plain_layers(model),
    }


def _fp8_activations(weight: QuantizedWeight) -> dict[str, Any]:
    scaling = (
        {"strategy": "group", "group_size": 128} if weight.group_size else {"strategy": "token"}
    )
    activations = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True} | scaling
    return {"format": "float-quantized", "input_activations": activations}


def _targets(model: PreTrainedModel, layers: list[str], each_expert: bool) -> list[str]:
    """As the model names them, which transformers matches, and as they are stored, for others."""
    keys = [f"{layer}.weight" for layer in layers]
    stored = list(revert_weight_conversion(model, dict.fromkeys(keys, Tensor())))
    names = [key.removesuffix(".weight") for key in dict.fromkeys(keys + stored)]
    if each_expert:
        parts = (name.rsplit(".", 2) for name in names)
        return [rf"re:{re.escape(parent)}\.\d+\.{leaf}$" for parent, _, leaf in parts]
    return names


def _plain_layers(model: PreTrainedModel) -> list[str]:
    """Those that a reader may hold as a Linear, such as routers."""
    weights, stacks = {}, []
    for path, module in model.named_modules():
        own = module._parameters.get("weight")
        if own is not None and own.dim() == 2 and not is_packed(own):
            if not isinstance(module, nn.Embedding):
                weights[f"{path}.weight"] = own.detach().to("meta")
        elif is_experts(module) and not is_packed(module.down_proj):
            stacks += [x.rpartition(r"\.")[0] for x in _targets(model, [f"{path}.0.any"], True)]
    keys = dict.fromkeys([*weights, *revert_weight_conversion(model, weights)])
    return [key.removesuffix(".weight") for key in keys] + stacks


def _transformers_reads(model: PreTrainedModel, layouts: dict[str, _Layout], names: Names) -> bool:
    """It expands the experts, all by one scheme, if the family has a rule that stacks them."""
    stacks = {name: layout for name, layout in layouts.items() if is_experts(layout.owner)}
    if not stacks:
        return not any(map(is_experts, model.modules()))
    schemes = [layout.scheme for layout in stacks.values()]
    weights = schemes[0]["weights"]
    return (
        _has_all_experts(model, layouts)
        and all(scheme == schemes[0] for scheme in schemes)
        and all(
            names.target_of(f"{x.layers[0][0]}.weight")[0] == name for name, x in stacks.items()
        )
        and not any(layout.owner.has_bias for layout in stacks.values())
        and weights["symmetric"]
        and weights["strategy"] != "tensor_group"
        and (schemes[0]["format"] != "naive-quantized" or weights["strategy"] == "channel")
    )
