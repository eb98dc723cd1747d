"""Notices when peft wraps one of our layers, by whichever of its functions."""

import importlib
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from grouped_gemm.nn._experts import Experts
from grouped_gemm.runtime.checks import is_packed


def follow_peft(module: Any) -> None:
    """Gives one of peft's LoRA modules our class, if anything in it is ours."""
    is_lora = type(module).__module__.startswith("peft.tuners.lora.")
    if is_lora and any(map(_is_ours, module.modules())):
        importlib.import_module("grouped_gemm.integrations.peft").adopt(module)


def _is_ours(module: nn.Module) -> bool:
    if isinstance(module, Experts) or any(map(is_packed, module._parameters.values())):
        return True
    return hasattr(module, "has_gate") and "grouped_gemm.integrations.transformers" in sys.modules


def _registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    follow_peft(child)


register_module_module_registration_hook(_registering)
