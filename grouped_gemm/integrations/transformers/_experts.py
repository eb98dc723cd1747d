"""experts_implementation="grouped_gemm": runs an experts module on moe."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from grouped_gemm.functional import Activation, adapted_moe, resolve
from grouped_gemm.plan import Layer
from grouped_gemm.quant.checkpoints import METHODS
from grouped_gemm.runtime.checks import autocast_dtype, cast

NAME = "grouped_gemm"
PRECISION = "_grouped_gemm_precision"  # an attribute of an experts module
Adapters = dict[str, tuple[Tensor, Tensor]]  # by parameter: a [E, r, K] and b [E, N, r]
# What we know of an experts module. Anything else might change its result.
_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_PARTS = (
    *("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj"),
    *("down_proj_bias", "act_fn", "parametrizations"),
)
_NEWER_FLAGS = {
    name: option.default
    for name, option in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*_FLAGS, "experts_class", "experts_interface")
}

# By the exact class of `act_fn`, since a subclass may compute anything.
_FUNCTIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
}
_GATED = {"relu": "reglu", "silu": "swiglu", "gelu": "geglu"}


def _function(experts: Any) -> str | None:
    if experts.act_fn is F.silu:
        return "silu"
    kind = type(experts.act_fn)
    return _FUNCTIONS.get(f"{kind.__module__}.{kind.__name__}")


def _gated(experts: Any, limit: float | None = None) -> Callable[[Tensor], Tensor] | None:
    name = _GATED.get(_function(experts) or "")
    if name is None:
        return None
    return resolve(name) if limit is None else Activation(name, limit=limit)


def _offset_swiglu(alpha: float, limit: float, order: str = "gate_first") -> Activation:
    return Activation("swiglu", order=order, alpha=alpha, limit=limit, up_offset=1)


def _fp8_gate(experts: Any) -> Callable[[Tensor], Tensor] | None:
    if getattr(experts, "gate_softcap", None) or getattr(experts, "limit_after_act", False):
        return None
    if experts.swiglu_alpha is not None:
        return _offset_swiglu(experts.swiglu_alpha, experts.limit)
    return _gated(experts, experts.limit)


# By the module that defines `_apply_gate`. The tests hold each to transformers' own.
_GATES: dict[str, Callable[[Any], Callable[[Tensor], Tensor] | None]] = {
    "moe": _gated,
    "finegrained_fp8": _fp8_gate,
    "modeling_beam": _gated,
    "modeling_deepseek_v4": lambda e: _gated(e, e.limit),
    "modeling_glm5_next": lambda e: Activation("swiglu", limit=e.swiglu_limit),
    "modeling_gpt_oss": lambda e: _offset_swiglu(e.alpha, e.limit, "interleaved"),
    "modeling_hy_v4": lambda e: Activation("swiglu", limit=e.swiglu_limit),
    "modeling_hy_v4_vl": lambda e: Activation("swiglu", limit=e.swiglu_limit),
    "modeling_minimax_m3_vl": lambda e: _offset_swiglu(e.swiglu_alpha, e.swiglu_limit),
    "modeling_openai_privacy_filter": lambda e: _offset_swiglu(e.alpha, e.limit),
}


def _activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """A named activation, which can be fused, if the module's is known; or else its own."""
    if not experts.has_gate:
        name = _function(experts)
        return resolve(name or experts.act_fn)
    gate = experts._apply_gate
    if "_apply_gate" in experts.__dict__:
        return gate
    # Through the class, since torch.compile in 2.6 and 2.7 cannot ask a bound method.
    home = getattr(type(experts)._apply_gate, "__module__", None) or ""
    known = _GATES.get(home.rpartition(".")[2]) if home.startswith("transformers.") else None
    named = known(experts) if known else None
    return gate if named is None else named


def is_experts(module: object) -> bool:
    """Whether it uses transformers' experts interface."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "config"))


def is_known(experts: Any) -> bool:
    return not unknown_parts(experts)


def _is_normed(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)  # a flag from transformers 5.20 on


def unknown_parts(experts: Any) -> list[str]:
    """The module's flags, parameters, buffers and sub-modules that we would ignore."""
    names = [name for name in _NEWER_FLAGS if getattr(experts, name, None) != _NEWER_FLAGS[name]]
    for name, value in experts.__dict__.items():
        if value is True and name.startswith(("has_", "is_")) and name not in (*_FLAGS, *names):
            names.append(name)
    known = (*_PARTS, "post_expert_norm") if _is_normed(experts) else _PARTS
    for parts in (experts._modules, experts._parameters, experts._buffers):
        names += [name for name in parts if name not in known and parts[name] is not None]
    return names


def _eager(experts: Any, unknown: list[str]) -> Callable[..., Tensor]:
    """The forward that the module's class defines."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"grouped_gemm does not know {', '.join(unknown)} of {type(experts).__name__}, so "
            "that module runs transformers' eager experts.",
            stacklevel=1,  # one place, so that Python shows it once
        )
    forwards: list[Any] = [kind.__dict__.get("forward") for kind in type(experts).__mro__]
    forward = next(forward for forward in forwards if hasattr(forward, "__wrapped__"))
    while hasattr(forward, "__wrapped__"):  # transformers wraps FP8Experts once for each layer
        forward = forward.__wrapped__
    return forward


@functools.cache
def _warn_if_expanded(name_or_path: str) -> None:
    """transformers may have dropped the quantization_config, so this reads the stored one."""
    if not name_or_path:
        return
    try:
        stored = PreTrainedConfig.get_config_dict(name_or_path, local_files_only=True)[0]
    except (OSError, ValueError):
        return
    parts = stored, stored.get("text_config") or {}
    schemes = [part["quantization_config"] for part in parts if part.get("quantization_config")]
    if schemes and schemes[0].get("quant_method") in METHODS:
        warnings.warn(
            f"transformers has expanded the quantised experts of {name_or_path} while loading. "
            "grouped_gemm.integrations.transformers.from_pretrained keeps them packed.",
            stacklevel=1,
        )


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _moe(experts: Any, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters) -> Tensor:
    name, _ = weight_names(experts)
    up, down = getattr(experts, name), experts.down_proj
    if experts.is_transposed:  # a QuantizedWeight never is
        up, down = (w.mT if isinstance(w, Tensor) else w for w in (up, down))
    up_bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    down_bias = experts.down_proj_bias if experts.has_bias else None
    dtype = autocast_dtype(x)
    if dtype is None:  # as transformers' default does
        dtype = down.dtype if isinstance(down, Tensor) else x.dtype
        x, up_bias, down_bias = cast(dtype, x, up_bias, down_bias)
    weights = weights if weights.dtype == x.dtype else weights.float()
    factors = (*adapters.get(name, (None, None)), *adapters.get("down_proj", (None, None)))
    layer = Layer._make(
        (x, up, down, up_bias, down_bias, weights, *cast(dtype, *factors), ids, None)
    )
    return adapted_moe(layer, _activation(experts), getattr(experts, PRECISION, None))


def _normed_moe(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters
) -> Tensor:
    """The norm comes before the weighted sum, so each slot goes through as a token of its own."""
    slots, last = ids.reshape(-1, 1), experts.down_proj.shape[0] - 1
    ones = torch.ones_like(slots, dtype=torch.float32)
    y = _moe(experts, x.repeat_interleave(ids.shape[1], 0), slots, ones, adapters)
    y = experts._apply_post_expert_norm(y, slots[:, 0].clamp(0, last))
    weights = torch.where((ids >= 0) & (ids <= last), weights, 0)
    return (y.unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(1)


def run(
    experts: Any, unknown: list[str], x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters
) -> Tensor:
    if unknown:
        y = _eager(experts, unknown)(experts, x, ids, weights)
    else:
        y = (_normed_moe if _is_normed(experts) else _moe)(experts, x, ids, weights, adapters)
    return cast(x.dtype, y)[0]


def _forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    if not torch.compiler.is_compiling() and "down_proj" in self._parameters:
        _warn_if_expanded(getattr(self.config, "name_or_path", ""))
    return run(self, unknown_parts(self), hidden_states, top_k_index, top_k_weights, adapters or {})


ExpertsInterface.register(NAME, _forward)
