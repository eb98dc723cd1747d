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
_ELEMENTWISE = ("adam", "sgd")
# The optimiser's formats that store its flat buffer, in the order of the model's parameters.
FLAT_FORMATS = ("dp_reshardable", "dp_zero_gather_scatter", "fully_sharded_bucket_space")
_OFFLOADED = {"expert_fc1", "moe_act", "fused_group_mlp"}
_PLAIN = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", squared_relu: "relu2"}
_GATED = {F.silu: "swiglu", quick_gelu: "swiglu", F.gelu: "geglu", F.relu: "reglu"}


def launch_option(name: str, default: Any = None) -> Any:
    """Of Megatron's own training scripts, which say early what a loop of the user's does not."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return getattr(arguments, name, default)


def flat_format_error(format: str) -> ValueError:
    return ValueError(
        f"the optimizer's checkpoint format is {format!r}, which would scramble its state between "
        "Megatron's experts and grouped_gemm's; expected 'fully_reshardable' "
        "(--dist-ckpt-optim-fully-reshardable). For a run that has only ever had grouped_gemm's "
        "experts, and will keep them, use_grouped_gemm takes portable=False."
    )


def optimizer_error(name: str) -> ValueError:
    return ValueError(
        f"the optimizer is {name}, which would leave grouped_gemm's stacked experts to Adam; "
        f"expected one of {', '.join(_ELEMENTWISE)}"
    )


def check_launch(portable: bool) -> None:
    if (optimizer := launch_option("optimizer", "adam")) not in _ELEMENTWISE:
        raise optimizer_error(repr(optimizer))
    saves = launch_option("save") and not launch_option("no_save_optim")
    is_flat = launch_option("use_distributed_optimizer") and not (
        launch_option("dist_ckpt_optim_fully_reshardable") or launch_option("use_megatron_fsdp")
    )
    if portable and saves and is_flat and launch_option("ckpt_format") == "torch_dist":
        raise flat_format_error(FLAT_FORMATS[0])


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
    if config.first_last_layers_bf16 and precision is not None:
        raise ValueError(
            "first_last_layers_bf16 is True, but Megatron does not tell experts their layer; "
            "expected False with precision='fp8'"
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
