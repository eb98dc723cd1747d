"""Importing this registers experts_implementation="grouped_gemm" with transformers."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from grouped_gemm.functional import Activation, moe, resolve
from grouped_gemm.runtime.checks import autocast_dtype, cast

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


# By the module that defines `_apply_gate`. The tests hold each to transformers' own.
_GATES: dict[str, Callable[[Any], Callable[[Tensor], Tensor] | None]] = {
    "moe": _gated,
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


def _is_normed(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)  # a flag from transformers 5.20 on


def _unknown(experts: Any) -> list[str]:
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
    return next(forward.__wrapped__ for forward in forwards if hasattr(forward, "__wrapped__"))


def _moe(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, name), experts.down_proj
    if experts.is_transposed:
        up, down = up.mT, down.mT
    up_bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    down_bias = experts.down_proj_bias if experts.has_bias else None
    if isinstance(down, Tensor) and autocast_dtype(x) is None:  # as transformers' default does
        x, up_bias, down_bias = cast(down.dtype, x, up_bias, down_bias)
    return moe(
        x,
        ids,
        weights if weights.dtype == x.dtype else weights.float(),
        up,
        down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=_activation(experts),
    )


def _normed_moe(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The norm comes before the weighted sum, so each slot goes through as a token of its own."""
    slots, last = ids.reshape(-1, 1), experts.down_proj.shape[0] - 1
    ones = torch.ones_like(slots, dtype=torch.float32)
    y = _moe(experts, x.repeat_interleave(ids.shape[1], 0), slots, ones)
    y = experts._apply_post_expert_norm(y, slots[:, 0].clamp(0, last))
    weights = torch.where((ids >= 0) & (ids <= last), weights, 0)
    return (y.unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(1)


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    run: Callable[..., Tensor] = _moe
    if unknown := _unknown(self):
        run = _eager(self, unknown)
    elif _is_normed(self):
        run = _normed_moe
    return cast(hidden_states.dtype, run(self, hidden_states, top_k_index, top_k_weights))[0]


ExpertsInterface.register("grouped_gemm", _forward)
