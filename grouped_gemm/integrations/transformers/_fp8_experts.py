"""experts_implementation="grouped_gemm" on the FP8Experts that transformers' FP8 quantiser makes.

The first call packs their weights. To a state dict and to other implementations they stay as they
were.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface

from grouped_gemm import quant
from grouped_gemm.integrations.transformers._experts import (
    NAME,
    PRECISION,
    run,
    unknown_parts,
    weight_names,
)

_E4M3 = torch.float8_e4m3fn


def _is_packed(experts: Any) -> bool:
    return "down_proj" in experts._modules


def _unknown(experts: Any) -> list[str]:
    """Activations are scaled as they come, so their stored scales are not needed."""
    ends = "_scale_inv", "_activation_scale"
    names = [name for name in unknown_parts(experts) if not name.endswith(ends)]
    if _is_packed(experts):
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
    tensors = {name: x.detach() for name, x in experts.named_parameters()}
    scheme = {"quant_method": "fp8", "weight_block_size": experts.block_size}
    packed = {key: quant.from_checkpoint(tensors, key, scheme) for key in weight_names(experts)}
    for key, weight in packed.items():
        del experts._parameters[key]
        setattr(experts, key, weight)
    if not hasattr(experts, PRECISION):
        setattr(experts, PRECISION, "fp8")
        experts.register_forward_pre_hook(_before_call)
        experts.register_load_state_dict_pre_hook(_unpack)
        experts.register_state_dict_post_hook(_after_state_dict)


def _values(weight: quant.QuantizedWeight, device: torch.device | str) -> Tensor:
    data, values = weight.packed(), torch.empty(weight.shape, dtype=torch.int8, device=device)
    for place in data.slices():
        values[place] = data.stored(place)[:, : data.n - place[1].start]
    return values.view(_E4M3)


@torch.inference_mode(False)
def _unpack(experts: Any, *_: object) -> None:
    for key in weight_names(experts) if _is_packed(experts) else ():
        values = _values(getattr(experts, key), getattr(experts, key).device)
        del experts._modules[key]
        experts.register_parameter(key, nn.Parameter(values, requires_grad=False))


def _before_call(experts: Any, _: object) -> None:
    if experts.config._experts_implementation != NAME:
        _unpack(experts)


def _after_state_dict(experts: Any, state: Any, prefix: str, _: object) -> None:
    """On the CPU, since the GPU may have no room for the experts twice."""
    for key in weight_names(experts) if _is_packed(experts) else ():
        for part in getattr(experts, key).state_dict():
            del state[f"{prefix}{key}.{part}"]
        state[prefix + key] = _values(getattr(experts, key), "cpu")


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    unknown = _unknown(self)
    if not (unknown or _is_packed(self)):
        _pack(self)
    return run(self, unknown, hidden_states, top_k_index, top_k_weights, {})


FP8ExpertsInterface.register(NAME, _forward)
