"""experts_implementation="grouped_gemm" on the FP8Experts that transformers' FP8 quantiser makes.

The first call packs their weights. To a state dict and to other implementations they stay as they
were.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface

from grouped_gemm import quant
from grouped_gemm.functional import Adapters
from grouped_gemm.integrations.transformers._config import NAME
from grouped_gemm.integrations.transformers._experts import (
    PRECISION,
    run,
    unknown_parts,
    weight_names,
)
from grouped_gemm.runtime.checks import is_packed

_E4M3 = torch.float8_e4m3fn


def is_their_fp8(experts: Any) -> bool:
    return "block_size" in experts.__dict__


def unknown_fp8_parts(experts: Any) -> list[str]:
    """Activations are scaled as they come, so their stored scales are not needed."""
    ends = "_scale_inv", "_activation_scale"
    names = [name for name in unknown_parts(experts) if not name.endswith(ends)]
    if is_packed(experts.down_proj):
        return names
    if not all(_is_own_fp8(experts._parameters.get(key)) for key in weight_names(experts)):
        return [*names, "the weights' type"]
    if getattr(getattr(experts, "_hf_hook", None), "offload", False):
        names.append("the offloading")
    rows, columns = experts.block_size or (1, 128)
    # Nothing says whether a gate's short block was cut before or after the up was joined to it.
    if columns % 128 or (experts.has_gate and experts.down_proj.shape[2] % rows):
        names.append(f"the block_size {list(experts.block_size)}")
    return names


def _is_own_fp8(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == _E4M3


@torch.compiler.disable
@torch.inference_mode(False)
def _pack(experts: Any) -> None:
    """The scales are put aside, since a change to them would no longer count."""
    tensors = {name: x.detach() for name, x in experts.named_parameters()}
    scheme = {"quant_method": "fp8", "weight_block_size": experts.block_size}
    packed = {key: quant.from_checkpoint(tensors, key, scheme) for key in weight_names(experts)}
    # A CUDA graph may hold the memory of those that were packed before a state dict was loaded.
    for key, old in vars(experts).pop("_packed_before", {}).items():
        packed[key] = old.copy_(packed[key]) if old.device == packed[key].device else packed[key]
    experts._scales = {x: experts._parameters.pop(x) for x in (f"{k}_scale_inv" for k in packed)}
    experts._parameters.update(packed)  # not registered, so that state dicts get no parts
    if not hasattr(experts, PRECISION):
        setattr(experts, PRECISION, "fp8")
        experts.register_forward_pre_hook(_before_call)
        experts.register_load_state_dict_pre_hook(_before_loading)
        experts.register_load_state_dict_post_hook(_after_loading)
        experts.register_state_dict_post_hook(_after_state_dict)


def _values(weight: quant.QuantizedWeight, device: torch.device | str) -> Tensor:
    data, values = weight.packed(), torch.empty(weight.shape, dtype=torch.int8, device=device)
    for place in data.slices():
        values[place] = data.stored(place)[:, : data.n - place[1].start]
    return values.view(_E4M3)


@torch.inference_mode(False)
def _unpack(experts: Any) -> dict[str, Any]:
    """Returns the packed weights."""
    packed = {key: x for key, x in experts._parameters.items() if is_packed(x)}
    for key, weight in packed.items():
        scales = experts._scales.pop(f"{key}_scale_inv")
        scales.data = scales.data.to(weight.device)
        experts._parameters[key] = nn.Parameter(_values(weight, weight.device), False)
        experts._parameters[f"{key}_scale_inv"] = scales
    return packed


def _before_call(experts: Any, _: object) -> None:
    if experts.config._experts_implementation != NAME:
        _unpack(experts)


def _before_loading(experts: Any, *_: object) -> None:
    experts._packed_before = _unpack(experts)


def _after_loading(experts: Any, _: object) -> None:
    if experts._packed_before and not unknown_fp8_parts(experts):
        _pack(experts)
    vars(experts).pop("_packed_before", None)


def _after_state_dict(experts: Any, state: Any, prefix: str, _: object) -> None:
    """On the CPU, since the GPU may have no room for the experts twice."""
    for key in weight_names(experts) if is_packed(experts.down_proj) else ():
        state[prefix + key] = _values(getattr(experts, key), "cpu")
        state[f"{prefix}{key}_scale_inv"] = experts._scales[f"{key}_scale_inv"].detach().clone()


def _forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    unknown = unknown_fp8_parts(self)
    if not (unknown or is_packed(self.down_proj)):
        _pack(self)
    return run(self, unknown, hidden_states, top_k_index, top_k_weights, adapters or {})


def obstacles(experts: Any) -> list[str]:
    """What keeps any experts module of transformers from running on grouped_gemm."""
    if experts.config._experts_implementation != NAME:
        return [f"the experts_implementation {experts.config._experts_implementation!r}"]
    return unknown_fp8_parts(experts) if is_their_fp8(experts) else unknown_parts(experts)


FP8ExpertsInterface.register(NAME, _forward)
