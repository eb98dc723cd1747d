from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.functional import SCORES, Routing, route
from grouped_gemm.nn._parameters import check_counts, parameter, reset_linear


class Router(nn.Module):
    """Scores the experts in fp32 with `weight` [E, H], and picks each token's top k.

    Args:
        score: "softmax" or "sigmoid".
        renormalize: scales each token's k weights to sum to 1.
        selection_bias: adds an fp32 buffer [E] of that name, which is added to the scores for the
            choice of experts and not for their weights. It starts at zero; the trainer updates it.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        selection_bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(hidden=hidden, num_experts=num_experts, top_k=top_k)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k is {top_k}; expected 1 to num_experts = {num_experts}")
        if score not in SCORES:
            raise ValueError(f"score is {score!r}; expected one of {', '.join(SCORES)}")
        self.hidden = hidden
        self.num_experts = num_experts
        self.top_k = top_k
        self.score = score
        self.renormalize = renormalize
        self.weight = parameter(num_experts, hidden, device=device, dtype=dtype)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("selection_bias", bias if selection_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(self, x: Tensor) -> Routing:
        return route(x, self.weight, self.top_k, self.score, self.renormalize, self.selection_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        # The bias follows moves but not casts: its small updates would vanish in 16 bits.
        bias = self.selection_bias
        super()._apply(fn, recurse)
        moved = self.selection_bias
        if bias is not None and moved is not None and moved.dtype != torch.float32:
            self.selection_bias = bias.to(moved.device, torch.float32)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.selection_bias is not None:  # assign=True takes the stored type
            self.selection_bias = self.selection_bias.float()

    def extra_repr(self) -> str:
        return (
            f"hidden={self.hidden}, num_experts={self.num_experts}, top_k={self.top_k}, "
            f"score={self.score!r}, renormalize={self.renormalize}"
        )
