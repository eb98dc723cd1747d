"""Importing this registers experts_implementation="grouped_gemm" with transformers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface

from grouped_gemm.functional import Activation, moe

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


def _gated(experts: Any, limit: float | None = None) -> Activation | None:
    name = _GATED.get(_function(experts) or "")
    return Activation(name, limit=limit) if name else None


def _offset_swiglu(alpha: float, limit: float, order: str = "gate_first") -> Activation:
    return Activation("swiglu", order=order, alpha=alpha, limit=limit, up_offset=1)


# By the module that defines `_apply_gate`. The tests hold each to transformers' own.
_GATES: dict[str, Callable[[Any], Activation | None]] = {
    "moe": _gated,
    "modeling_deepseek_v4": lambda e: _gated(e, e.limit),
    "modeling_glm5_next": lambda e: Activation("swiglu", limit=e.swiglu_limit),
    "modeling_gpt_oss": lambda e: _offset_swiglu(e.alpha, e.limit, "interleaved"),
    "modeling_hy_v4": lambda e: Activation("swiglu", limit=e.swiglu_limit),
    "modeling_minimax_m3_vl": lambda e: _offset_swiglu(e.swiglu_alpha, e.swiglu_limit),
    "modeling_openai_privacy_filter": lambda e: _offset_swiglu(e.alpha, e.limit),
}


def _activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """A named activation, which can be fused, if the module's is known; or else its own."""
    if not experts.has_gate:
        name = _function(experts)
        return Activation(name) if name else experts.act_fn
    gate = experts._apply_gate
    if "_apply_gate" in experts.__dict__:
        return gate
    # Through the class, since torch.compile in 2.6 and 2.7 cannot ask a bound method.
    home = getattr(type(experts)._apply_gate, "__module__", None) or ""
    known = _GATES.get(home.rpartition(".")[2]) if home.startswith("transformers.") else None
    named = known(experts) if known else None
    return gate if named is None else named


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    name = "gate_up_proj" if self.has_gate else "up_proj"
    up, down = getattr(self, name), self.down_proj
    if self.is_transposed:
        up, down = up.mT, down.mT
    return moe(
        hidden_states,
        top_k_index,
        top_k_weights if top_k_weights.dtype == hidden_states.dtype else top_k_weights.float(),
        up,
        down,
        up_bias=getattr(self, f"{name}_bias") if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        activation=_activation(self),
    ).to(hidden_states.dtype)


ExpertsInterface.register("grouped_gemm", _forward)
