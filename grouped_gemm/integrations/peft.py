"""peft's LoRA on a transformers model's experts, plain or quantised, with no merged weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from grouped_gemm.integrations.transformers import NAME, is_experts, is_known
from grouped_gemm.quant import QuantizedWeight
from grouped_gemm.runtime.checks import autocast_dtype

__all__ = ["get_peft_model", "load_peft_model"]
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def get_peft_model(model: Any, config: Any, *arguments: Any, **options: Any) -> Any:
    """peft's own, for a LoraConfig whose target_parameters name the experts' weights."""
    with _adapting(model):
        return peft.get_peft_model(model, config, *arguments, **options)


def load_peft_model(model: Any, name: Any, *arguments: Any, **options: Any) -> Any:
    """Likewise PeftModel.from_pretrained, for an adapter on the Hub or in a folder."""
    with _adapting(model):
        return peft.PeftModel.from_pretrained(model, name, *arguments, **options)


class ParamWrapper(lora.ParamWrapper):
    """Hands its factors to the experts. peft tells its wrappers by this name."""

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        experts = self.get_base_layer()
        names = [name for name in self.active_adapters if name in self.lora_A]
        idle = self.disable_adapters or self.merged or not names or "adapter_names" in options
        if idle or experts.config._experts_implementation != NAME:
            return super().forward(x, *arguments, **options)
        dtype = autocast_dtype(x) or x.dtype
        pairs = [self._factors(name, dtype) for name in names]
        a, b = zip(*pairs, strict=True)
        factors = pairs[0] if len(pairs) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        adapters = options.pop("adapters", {}) | {self.parameter_name: factors}
        return self.base_layer(x, *arguments, adapters=adapters, **options)

    def _factors(self, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """peft keeps the expert outermost in A, and innermost in B."""
        a = self.lora_A[name].weight.to(dtype).unflatten(0, (self.num_experts, -1))
        b = self.lora_B[name].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        return a * self.scaling[name], b.to(dtype, memory_format=torch.contiguous_format)

    def get_param(self) -> Any:
        weight = super().get_param()
        if isinstance(weight, QuantizedWeight):
            return _stand_in(self.get_base_layer(), weight)
        return weight

    def merge(self, *arguments: Any, **options: Any) -> None:
        if isinstance(super().get_param(), QuantizedWeight):
            raise ValueError(
                f"{self.parameter_name} is quantised; expected plain experts to merge into"
            )
        super().merge(*arguments, **options)


@contextmanager
def _adapting(model: Any) -> Iterator[None]:
    """peft finds only parameters, so for now one stands in for each quantised weight."""
    experts: list[Any] = [x for x in model.modules() if is_experts(x) and is_known(x)]
    hidden = [
        (x, key, x._modules.pop(key)) for x in experts for key in _WEIGHTS if key in x._modules
    ]
    for owner, key, weight in hidden:
        owner.register_parameter(key, _stand_in(owner, weight))
    try:
        yield
    finally:
        for owner, key, weight in hidden:
            del owner._parameters[key]
            setattr(owner, key, weight)
    for module in model.modules():
        wraps = type(module) is lora.ParamWrapper and module.parameter_name in _WEIGHTS
        if wraps and (base := module.get_base_layer()) in experts:
            module.__class__, base.config._experts_implementation = ParamWrapper, NAME


def _stand_in(experts: Any, weight: QuantizedWeight) -> nn.Parameter:
    """Of its shape as the module has it, in no memory."""
    zeros = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
    return nn.Parameter(zeros.mT if experts.is_transposed else zeros, requires_grad=False)
