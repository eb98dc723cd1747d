"""peft's LoRA on experts, plain or quantised, with no merged weights; and merging when asked.

peft's modules get the classes here as it puts them into a model. It tells them by their names.
"""

import importlib
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from grouped_gemm import quant
from grouped_gemm.backends.adapters import ready
from grouped_gemm.nn import Experts
from grouped_gemm.runtime.checks import autocast_dtype, is_packed

__all__ = ["get_peft_model", "load_peft_model"]
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def get_peft_model(model: Any, config: Any, *arguments: Any, **options: Any) -> Any:
    """peft's `get_peft_model`, which first puts a transformers model's experts on `moe`.

    A model from our `from_pretrained` needs only peft's own.

    Args:
        model: to adapt.
        config: peft's.
        *arguments: for peft's function.
        **options: likewise.

    Returns:
        peft's model.

    Examples:
        >>> from grouped_gemm.integrations import peft as ours, transformers
        >>> import peft
        >>> config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        >>> model = ours.get_peft_model(transformers.from_pretrained(name), config)
    """
    _transformers().use_our_experts(model)
    return peft.get_peft_model(model, config, *arguments, **options)


def load_peft_model(model: Any, name: Any, *arguments: Any, **options: Any) -> Any:
    """`PeftModel.from_pretrained`, which first puts a transformers model's experts on `moe`.

    Args:
        model: the adapter's base.
        name: of an adapter on the Hub, or its folder.
        *arguments: for peft's function.
        **options: likewise.

    Returns:
        peft's model.

    Examples:
        >>> from grouped_gemm.integrations import peft as ours, transformers
        >>> import peft
        >>> config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        >>> model = ours.get_peft_model(transformers.from_pretrained(name), config)
        >>> model.save_pretrained(folder)
        >>> model = ours.load_peft_model(transformers.from_pretrained(name), folder)
    """
    _transformers().use_our_experts(model)
    return peft.PeftModel.from_pretrained(model, name, *arguments, **options)


class _Merging:
    """Into a quantised weight it lets peft merge a plain copy, and rounds that again."""

    parameter_name = "weight"
    unmerged: Any = None  # the weight as it was, on the CPU
    get_base_layer: Any
    merged_adapters: list[str]

    def merge(self: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
        self.check_merge(adapter_names)
        owner, key = self.get_base_layer(), self.parameter_name
        if not is_packed(weight := getattr(owner, key)):
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        stored, before = quant.real(owner, key), len(self.merged_adapters)
        owner._parameters[key] = plain = nn.Parameter(stored.dequantize(), False)
        try:
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        finally:
            plain, owner._parameters[key] = owner._parameters[key], weight
        if len(self.merged_adapters) > before:
            if not before:
                vars(self)["unmerged"] = stored.to("cpu", copy=True)
            _write(owner, key, quant.quantize_like(plain, stored))

    def unmerge(self: Any) -> None:
        owner, key = self.get_base_layer(), self.parameter_name
        if self.unmerged is None or not is_packed(weight := getattr(owner, key)):
            vars(self)["unmerged"] = None
            self.check_merge([])
            return super().unmerge()  # type: ignore[misc]
        # peft has biases and its variants' state to restore too.
        owner._parameters[key] = nn.Parameter(quant.real(owner, key).dequantize(), False)
        try:
            super().unmerge()  # type: ignore[misc]
        finally:
            owner._parameters[key] = weight
        _write(owner, key, vars(self).pop("unmerged"))

    def check_merge(self: Any, names: Any = None) -> None:
        owner, key = self.get_base_layer(), self.parameter_name
        weight = getattr(owner, key)
        if hasattr(owner, "has_gate") and _transformers().is_their_fp8(owner):
            raise ValueError(
                f"{key} is in transformers' FP8 experts; expected a model from "
                "grouped_gemm.integrations.transformers.from_pretrained to merge into"
            )
        if is_packed(getattr(weight, "_local_tensor", None)) or "sharding" in vars(owner):
            raise ValueError(f"{key} is sharded; expected a whole model to merge into")
        for name in (self.active_adapters if names is None else names) if is_packed(weight) else ():
            factors = [each[name].weight for each in (self.lora_A, self.lora_B) if name in each]
            if not all(x.is_meta or x.isfinite().all() for x in factors):
                raise ValueError(
                    f"the adapter {name!r} has NaN or infinity; expected finite numbers"
                )


class Linear(_Merging, lora.Linear):
    pass


class ParamWrapper(_Merging, lora.ParamWrapper):
    """Hands its factors to the experts."""

    obstacles: Any  # a function that says why they cannot take them

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.obstacles = _obstacles_of(self)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A._modules]
        if self.disable_adapters or self.merged or not names or "adapter_names" in options:
            return super().forward(x, *arguments, **options)
        # An outer wrapper that gives adapters has asked already.
        is_asked = "adapters" in options and self.parameter_name in _STACKS
        if not is_asked and (obstacles := self.obstacles(self.get_base_layer())):
            weight = self.get_param()
            if is_packed(weight) or weight.element_size() == 1:
                raise ValueError(
                    f"{self.parameter_name} is quantised and has a LoRA, but grouped_gemm cannot "
                    f"run it with {', '.join(obstacles)}; expected experts without that"
                )
            return super().forward(x, *arguments, **options)
        factors, *more = each = [self._factors(name, x.device) for name in names]
        if more:
            a, b = zip(*(ready(*one, autocast_dtype(x) or x.dtype) for one in each), strict=True)
            factors = torch.cat(a, 1), torch.cat(b, 2), 1.0
        adapters = options.pop("adapters", {}) | {self.parameter_name: factors}
        return self.base_layer(x, *arguments, adapters=adapters, **options)

    def _factors(self, name: str, device: torch.device) -> tuple[Tensor, Tensor, float]:
        """peft keeps the expert outermost in A, and innermost in B."""
        a, b = self.lora_A[name].weight, self.lora_B[name].weight
        if a.is_meta:  # offloaded
            a, b = (quant.real(x[name], "weight").to(device) for x in (self.lora_A, self.lora_B))
        a = a.reshape(self.num_experts, -1, a.shape[1])
        b = b.reshape(b.shape[0], -1, self.num_experts).permute(2, 0, 1)
        return a, b, float(self.scaling[name])


class LoraModel(lora.LoraModel):
    def _check_merge_allowed(self) -> None:
        """Before any layer is merged."""
        super()._check_merge_allowed()
        for module in self.modules():
            if isinstance(module, _Merging):
                module.check_merge()


def adopt(module: Any) -> None:
    ours = {lora.Linear: Linear, lora.ParamWrapper: ParamWrapper, lora.LoraModel: LoraModel}
    if type(module) is lora.ParamWrapper:
        module.obstacles = _obstacles_of(module)
    module.__class__ = ours.get(type(module), type(module))


def _obstacles_of(wrapper: Any) -> Any:
    base = wrapper.get_base_layer()
    if wrapper.parameter_name not in _STACKS:
        return _no_experts
    if hasattr(base, "has_gate"):
        return _transformers().obstacles
    return _none if type(base).forward is Experts.forward else _no_experts


def _none(module: nn.Module) -> list[str]:
    return []


def _no_experts(module: nn.Module) -> list[str]:
    return [f"the forward of a {type(module).__name__}"]


def _write(owner: nn.Module, key: str, value: Tensor) -> None:
    """In place, so that a CUDA graph follows."""
    weight = getattr(owner, key)
    quant.replace(owner, key, value if weight.is_meta else weight.copy_(value))


def _transformers() -> Any:
    """Our own layers need no particular release of transformers."""
    return importlib.import_module("grouped_gemm.integrations.transformers")
