import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.functional import Activation, ActivationLike, Aux, Balance, linear
from grouped_gemm.nn._experts import Experts, SharedExperts
from grouped_gemm.nn._router import Router
from grouped_gemm.runtime.checks import weight_dtype


class SharedGate(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)  # whose weight gradient loses no row


class MoE(nn.Module):
    """A mixture-of-experts layer: `gate`, a `Router`, and `experts`, an `Experts`.

    Its names and shapes are those of transformers 5, so a Qwen3-MoE block's state dict loads into
    it. `gate` may be replaced by any module that returns a `Routing`.

    Args:
        hidden: H, the width of a token.
        intermediate: I, the width of an expert.
        num_experts: E.
        top_k: how many experts each token chooses.
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable.
        gated: whether a callable activation halves the width. A named one says so itself.
        bias: gives both of each expert's products a bias.
        score: "softmax", "sigmoid" or "sqrt_softplus", of the fp32 logits.
        renormalize: scales each token's weights to sum to 1. By default it does unless `top_k` is
            1, where the weight would always be 1, and the router would get no gradient.
        selection_bias: gives the router an fp32 buffer [E] of that name, which is added to the
            scores for the choice of experts and not for their weights. It starts at zero.
        scale: multiplies the weights, after `renormalize`.
        num_groups: cuts the experts into that many equal runs.
        top_groups: lets a token choose only from that many of those runs, its best.
        group_top_k: a run counts as the sum of that many of its best scores.
        shared_intermediate: adds `shared_experts`, an MLP of that width for every token.
        shared_gate: weighs that by the sigmoid of `shared_expert_gate`, a Linear of one output.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.
        device: of the parameters.
        dtype: of the parameters.

    Raises:
        ValueError: if a size or an option is out of range.

    Examples:
        >>> layer = grouped_gemm.nn.MoE(16, 32, num_experts=4, top_k=2)
        >>> y, aux = layer(torch.randn(10, 16), return_aux=True)
        >>> (y.square().mean() + 0.01 * aux.load_balancing_loss).backward()
        >>> int(aux.tokens_per_expert.sum())
        20
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        score: str = "softmax",
        renormalize: bool | None = None,
        selection_bias: bool = False,
        scale: float = 1.0,
        num_groups: int | None = None,
        top_groups: int | None = None,
        group_top_k: int = 2,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        precision: str | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if shared_gate and not shared_intermediate:
            raise ValueError("shared_gate is True; expected a shared_intermediate with it")
        place: Any = {"device": device, "dtype": dtype}
        self.gate: nn.Module = Router(
            hidden,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            selection_bias=selection_bias,
            scale=scale,
            num_groups=num_groups,
            top_groups=top_groups,
            group_top_k=group_top_k,
            **place,
        )
        options: Any = {"activation": activation, "gated": gated, "bias": bias}
        options |= {"precision": precision, "backend": backend, **place}
        self.experts = Experts(hidden, intermediate, num_experts, **options)
        if shared_intermediate:
            self.shared_experts = SharedExperts(hidden, shared_intermediate, **options)
        if shared_gate:
            self.shared_expert_gate = SharedGate(hidden, 1, bias=False, **place)

    def forward(
        self,
        x: Tensor,
        *,
        return_aux: bool = False,
        padding_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        balance_by_sequence: bool = False,
        balance_group: Any = None,
    ) -> Tensor | tuple[Tensor, Aux]:
        """Routes the tokens, and runs their experts.

        Args:
            x: [..., H].
            return_aux: also returns the balancing losses and the load.
            padding_mask: [...], true for padding. Such a token gets the id -1, and counts in no
                loss.
            expert_ids: [..., top_k], a recorded routing to replay. The weights still come from the
                scores.
            balance_by_sequence: takes the balancing loss of each [tokens, H] of `x`, and their
                mean.
            balance_group: a process group over which that loss sums its counts.

        Returns:
            [..., H], with zeros for padding; and with `return_aux` an `Aux`.
        """
        given: dict[str, Any] = {"padding_mask": padding_mask, "expert_ids": expert_ids}
        balance = Balance(x, balance_by_sequence, balance_group) if return_aux else None
        if type(self.gate).forward is Router.forward and "forward" not in self.gate.__dict__:
            given["_balance"] = balance
        routing = self.gate(x, **{name: each for name, each in given.items() if each is not None})
        experts, slots = self.experts, (routing.expert_ids, routing.expert_weights)
        if "shared_experts" not in self._modules:
            y = experts(x, *slots)
        elif (
            isinstance(experts, Experts) and experts.sharding and not torch.compiler.is_compiling()
        ):
            both = partial(experts, x, *slots), partial(self._shared, x, padding_mask)
            y = torch.add(*experts.sharding.beside(*both))
        else:
            y = experts(x, *slots) + self._shared(x, padding_mask)
        if balance is None:
            return y
        return y, balance.losses(routing, getattr(self.gate, "score", "sigmoid"))

    def _shared(self, x: Tensor, padding_mask: Tensor | None) -> Tensor:
        weights = None
        if padding_mask is not None:
            x, weights = x.masked_fill(padding_mask.unsqueeze(-1), 0), (~padding_mask).float()
        if "shared_expert_gate" in self._modules:
            logits = self.shared_expert_gate(x).squeeze(-1)
            gate = logits.to(weight_dtype(logits.dtype)).sigmoid()
            weights = gate if weights is None else gate * weights
        return self.shared_experts(x, weights)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Takes transformers' names too, for the selection bias and a shared SwiGLU."""
        theirs = f"{prefix}gate.e_score_correction_bias"
        if theirs in state and getattr(self.gate, "selection_bias", None) is not None:
            state[f"{prefix}gate.selection_bias"] = state.pop(theirs)
        names = ("shared_expert", "shared_experts") if "shared_experts" in self._modules else ()
        for name, (kind, suffix) in itertools.product(names, [("weight", ""), ("bias", "_bias")]):
            keys = [f"{prefix}{name}.{part}_proj.{kind}" for part in ("gate", "up", "down")]
            if all(key in state for key in keys):
                both = _joined(self.shared_experts.activation, keys[0], *map(state.pop, keys[:2]))
                state[f"{prefix}shared_experts.gate_up_proj{suffix}"] = both
                state[f"{prefix}shared_experts.down_proj{suffix}"] = state.pop(keys[2])
        super()._load_from_state_dict(state, prefix, *rest)


def _joined(activation: object, key: str, gate: Tensor, up: Tensor) -> Tensor:
    """In the activation's order."""
    if type(activation) is not Activation:
        raise ValueError(
            f"{key} is a gate apart from its up, and the activation is a callable, whose order is "
            "unknown; expected them joined as shared_experts.gate_up_proj, or an Activation"
        )
    pair = (up, gate) if activation.order == "up_first" else (gate, up)
    return torch.stack(pair, int(activation.order == "interleaved")).flatten(0, 1)
