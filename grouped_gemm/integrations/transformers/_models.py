"""Finds a model's experts, and puts them on grouped_gemm."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from grouped_gemm.integrations.transformers._config import NAME, count_experts
from grouped_gemm.integrations.transformers._experts import is_experts, is_known, weight_names
from grouped_gemm.nn import follow_peft

_LLAMA4 = "transformers.models.llama4.modeling_llama4", "Llama4TextMoe"


def experts_weights(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The full name, the module and the attribute of each weight of an experts module."""
    for module in filter(_is_llama4, model.modules()):
        _adopt_llama4(module)
    for path, module in model.named_modules():
        if is_experts(module):
            if not is_known(module):
                raise ValueError(
                    f"{path} has parts that grouped_gemm does not know, so only transformers can "
                    "run it; expected plain weights there"
                )
            for key in weight_names(module):
                yield f"{path}.{key}".lstrip("."), module, key


def use_our_experts(model: PreTrainedModel) -> None:
    for module in filter(_is_llama4, model.modules()):
        _adopt_llama4(module)
    for module in (model, *filter(is_experts, model.modules())):
        if hasattr(module, "config"):
            module.config._experts_implementation = NAME
    for module in model.modules():
        follow_peft(module)


def warn_if_none_are_ours(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if count_experts(config) > 1 and not any(map(is_experts, model.modules())):
        warnings.warn(
            f"No experts of this {config.model_type} model run on grouped_gemm, since none use "
            "transformers' experts interface.",
            stacklevel=1,  # one place, so that Python shows it once
        )


def _is_llama4(module: nn.Module | None) -> bool:
    return (type(module).__module__, type(module).__name__) == _LLAMA4


def _adopt_llama4(block: nn.Module) -> None:
    from grouped_gemm.integrations.transformers import _llama4

    _llama4.adopt(block)


def _registering(parent: nn.Module, name: str, child: Any) -> None:
    """So transformers' own from_pretrained and from_config get there too."""
    if _is_llama4(child) and child.shared_expert.config._experts_implementation == NAME:
        _adopt_llama4(child)
    elif name == getattr(type(parent), "base_model_prefix", None):
        config = getattr(child, "config", None)
        if getattr(config, "_experts_implementation", None) == NAME:
            warn_if_none_are_ours(child)


register_module_module_registration_hook(_registering)
