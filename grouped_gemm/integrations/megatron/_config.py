"""What a TransformerConfig asks of the experts."""

import sys
from typing import Any

from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.functional import Activation, ActivationLike

# Each would be ignored, unless it has this value.
_UNSUPPORTED = {
    "activation_func_fp8_input_store": False,
    "activation_func_tanh_clamp_scale": None,
    "expert_gtp_weight_remat_size": 1,
    "fp4": None,
    "moe_combine_bwd_dtype": "bf16",
    "moe_megakernel_backend": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_paged_stash": False,
    "moe_virtual_expert_load_balance": False,
    "overlap_dispatch_backward_with_experts_wgrad": False,
}
_ELEMENTWISE = ("adam", "sgd", "lion")
_OFFLOADED = {"expert_fc1", "moe_act", "fused_group_mlp"}
_PLAIN = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", squared_relu: "relu2"}
_GATED = {F.silu: "swiglu", quick_gelu: "swiglu", F.gelu: "geglu", F.relu: "reglu"}


def check_config(config: Any, precision: str | None, tensor_ranks: int) -> None:
    for name, usual in _UNSUPPORTED.items():
        if (value := getattr(config, name, usual)) != usual:
            raise ValueError(f"{name} is {value!r}; expected {usual!r} with grouped_gemm's experts")
    if config.fine_grained_activation_offloading and (
        offloaded := _OFFLOADED.intersection(config.offload_modules)
    ):
        raise ValueError(f"offload_modules has {sorted(offloaded)}; expected none of the experts")
    if config.fp8 and precision is None:
        raise ValueError(
            f"fp8 is {config.fp8!r}, whose recipe grouped_gemm's experts do not follow; expected "
            "precision='fp8' for their own"
        )
    # Only Megatron's own training loop says which optimizer will come.
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if (optimizer := getattr(arguments, "optimizer", "adam")) not in _ELEMENTWISE:
        raise ValueError(
            f"optimizer is {optimizer!r}, which would skip grouped_gemm's stacked experts; "
            f"expected one of {', '.join(_ELEMENTWISE)}"
        )
    if config.add_bias_linear and tensor_ranks > 1:
        raise ValueError("add_bias_linear is True; expected an expert_tensor_parallel_size of 1")


def activation_of(config: Any) -> ActivationLike:
    function = config.activation_func
    if not config.gated_linear_unit:
        return _PLAIN.get(function, function)
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    if function in _GATED:
        alpha = 1.702 if function is quick_gelu else 1.0
        return Activation(_GATED[function], alpha=alpha, limit=limit, up_offset=offset)

    def gated(pre: Tensor) -> Tensor:
        gate, up = pre.chunk(2, -1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return function(gate) * (up + offset)

    return gated
