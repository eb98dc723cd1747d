"""experts_implementation="grouped_gemm": runs an experts module on moe."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from grouped_gemm.functional import Activation, Adapters, adapted_moe, factors_of, resolve
from grouped_gemm.integrations.transformers._checkpoint import Files, weight_files
from grouped_gemm.integrations.transformers._config import NAME, precision_of
from grouped_gemm.quant import transpose
from grouped_gemm.runtime.checks import autocast_dtype, cast, is_packed
from grouped_gemm.steps import Layer

# Attributes of an experts module: a precision other than its config's, and that we loaded it.
PRECISION, AS_ASKED = "_grouped_gemm_precision", "_grouped_gemm_loaded"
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

_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # older torch.compile cannot walk a __dict__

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
    function, kind = experts.act_fn, type(experts.act_fn)
    if function is F.silu:
        return "silu"
    name = _FUNCTIONS.get(f"{kind.__module__}.{kind.__name__}")
    if name is None or function._forward_hooks or function._forward_pre_hooks:
        return None
    # accelerate and the Hub's kernels also put a forward on it, which computes the same.
    if "forward" in function.__dict__ and not hasattr(function, "_hf_hook"):
        return name if isinstance(function.forward, types.MethodType) else None
    return name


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


@torch.compiler.assume_constant_result
def _named_in_init(kind: type) -> tuple[str, ...]:
    names: list[str] = []
    function: Any
    for function in (vars(each).get("__init__") for each in kind.__mro__):
        while hasattr(function, "__code__"):
            names += [x for x in function.__code__.co_names if x.startswith(("has_", "is_"))]
            function = getattr(function, "__wrapped__", None)
    return tuple(dict.fromkeys(names))


def unknown_parts(experts: Any) -> list[str]:
    """The module's flags, parameters, buffers and sub-modules that we would ignore."""
    names = [name for name in _NEWER_FLAGS if getattr(experts, name, None) != _NEWER_FLAGS[name]]
    if _LISTS_ATTRIBUTES or not torch.compiler.is_compiling():
        flags = [name for name, value in experts.__dict__.items() if value is True]
    else:
        flags = [x for x in _named_in_init(type(experts)) if getattr(experts, x, None) is True]
    names += [x for x in flags if x not in (*_FLAGS, *names) and x.startswith(("has_", "is_"))]
    known = (*_PARTS, "post_expert_norm") if _is_normed(experts) else _PARTS
    for parts in (experts._modules, experts._parameters, experts._buffers):
        names += [name for name in parts if name not in known and parts[name] is not None]
    return names


def warn_of(experts: Any, unknown: list[str]) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"grouped_gemm does not know {', '.join(unknown)} of {type(experts).__name__}, so "
            "that module runs transformers' eager experts.",
            stacklevel=1,  # one place, so that Python shows it once
        )


def _eager(experts: Any) -> Callable[..., Tensor]:
    """The forward that the module's class defines."""
    forwards: list[Any] = [kind.__dict__.get("forward") for kind in type(experts).__mro__]
    forward = next(forward for forward in forwards if hasattr(forward, "__wrapped__"))
    while hasattr(forward, "__wrapped__"):  # transformers wraps FP8Experts once for each layer
        forward = forward.__wrapped__
    return forward


@functools.cache
def _warn_if_expanded(name_or_path: str) -> None:
    """transformers may have dropped the quantization_config, so this reads the stored tensors."""
    if not name_or_path:
        return
    try:
        layers = Files(weight_files(name_or_path, {"local_files_only": True})).layers()
    except (OSError, ValueError):
        return
    if any(".experts." in layer for layer in layers):
        warnings.warn(
            f"transformers has expanded the quantised experts of {name_or_path} while loading. "
            "grouped_gemm.integrations.transformers.from_pretrained keeps them packed.",
            stacklevel=1,
        )


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _moe(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters, rows_per_token: int
) -> Tensor:
    name, _ = weight_names(experts)
    up, down = getattr(experts, name), experts.down_proj
    up_bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    down_bias = experts.down_proj_bias if experts.has_bias else None
    moe: Any = adapted_moe
    if "sharding" in experts.__dict__:
        up, down, up_bias, down_bias = map(experts.sharding.local, (up, down, up_bias, down_bias))
        moe = functools.partial(experts.sharding.moe, rows_per_token=rows_per_token)
    if experts.is_transposed:
        up, down = transpose(up), transpose(down)
    dtype = autocast_dtype(x)
    if dtype is None:  # as transformers' default does
        dtype = x.dtype if is_packed(down) else down.dtype
        x, up_bias, down_bias = cast(dtype, x, up_bias, down_bias)
    weights = weights if weights.dtype == x.dtype else weights.float()
    factors, scales = factors_of(adapters, (name, "down_proj"))
    layer = Layer(*(x, up, down, up_bias, down_bias, weights, *factors, ids))
    precision = getattr(experts, PRECISION) if PRECISION in experts.__dict__ else None
    return moe(
        layer,
        _activation(experts),
        precision or precision_of(experts.config),
        adapter_scales=scales,
    )


def _normed_moe(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters
) -> Tensor:
    """The norm comes before the weighted sum, so each slot goes through as a token of its own."""
    slots, last = ids.reshape(-1, 1), experts.down_proj.shape[0] - 1
    ones = torch.ones_like(slots, dtype=torch.float32)
    y = _moe(experts, x.repeat_interleave(ids.shape[1], 0), slots, ones, adapters, ids.shape[1])
    y = experts._apply_post_expert_norm(y, slots[:, 0].clamp(0, last))
    weights = torch.where((ids >= 0) & (ids <= last), weights, 0)
    return (y.unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(1)


def run(
    experts: Any, unknown: list[str], x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters
) -> Tensor:
    if unknown and adapters:
        raise ValueError(f"the experts have a LoRA and {', '.join(unknown)}; expected only one")
    if unknown:
        warn_of(experts, unknown)
        y = _eager(experts)(experts, x, ids, weights)
    elif _is_normed(experts):
        y = _normed_moe(experts, x, ids, weights, adapters)
    else:
        y = _moe(
            experts,
            x,
            ids,
            weights,
            adapters,
            experts.rows_per_token if "rows_per_token" in experts.__dict__ else 1,
        )
    return cast(x.dtype, y)[0]


def _forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    if not torch.compiler.is_compiling() and AS_ASKED not in self.__dict__:
        _warn_if_expanded(getattr(self.config, "name_or_path", ""))
    return run(self, unknown_parts(self), hidden_states, top_k_index, top_k_weights, adapters or {})


ExpertsInterface.register(NAME, _forward)
