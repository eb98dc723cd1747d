import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.types import Device

from grouped_gemm.functional import Balance, Routing, route, summed
from grouped_gemm.nn._parameters import check_counts, parameter, reset_linear
from grouped_gemm.runtime import checks as check
from grouped_gemm.steps import SCORES, Rule


class Router(nn.Module):
    """Scores the experts in fp32 with `weight` [E, H], and picks each token's best.

    Args:
        hidden: H, the width of a token.
        num_experts: E.
        top_k: how many experts each token chooses.
        score: "softmax", "sigmoid" or "sqrt_softplus", of the fp32 logits.
        renormalize: scales each token's weights to sum to 1. By default it does unless `top_k` is
            1, where the weight would always be 1, and the router would get no gradient.
        selection_bias: gives the router an fp32 buffer [E] of that name, which is added to the
            scores for the choice of experts and not for their weights. It starts at zero.
        scale: multiplies the weights, after `renormalize`.
        num_groups: cuts the experts into that many equal runs.
        top_groups: lets a token choose only from that many of those runs, its best.
        group_top_k: a run counts as the sum of that many of its best scores.
        device: of the parameters.
        dtype: of the parameters.

    Raises:
        ValueError: if a size or an option is out of range.

    Examples:
        >>> router = grouped_gemm.nn.Router(16, num_experts=4, top_k=2, score="sigmoid")
        >>> router(torch.randn(10, 16)).expert_ids.shape
        torch.Size([10, 2])
    """

    selection_bias: Tensor | None
    # For a pickle that has none of these.
    scale: float = 1.0
    num_groups: int | None = None
    top_groups: int | None = None
    group_top_k: int = 2

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool | None = None,
        selection_bias: bool = False,
        scale: float = 1.0,
        num_groups: int | None = None,
        top_groups: int | None = None,
        group_top_k: int = 2,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(hidden=hidden, num_experts=num_experts, top_k=top_k)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k is {top_k}; expected 1 to num_experts = {num_experts}")
        if not isinstance(scale, int | float) or not 0 < scale < math.inf:
            raise ValueError(f"scale is {scale!r}; expected a finite number over 0")
        _check_groups(num_experts, top_k, num_groups, top_groups, group_top_k)
        if not isinstance(score, str) or score not in SCORES:
            raise ValueError(f"score is {score!r}; expected one of {', '.join(SCORES)}")
        self.hidden = hidden
        self.num_experts = num_experts
        self.top_k = top_k
        self.score = score
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.scale = scale
        self.num_groups, self.top_groups, self.group_top_k = num_groups, top_groups, group_top_k
        self.weight = parameter(num_experts, hidden, device=device, dtype=dtype)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("selection_bias", bias if selection_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        _balance: Balance | None = None,
    ) -> Routing:
        """Chooses each token's experts. Ties go to the lower one.

        Args:
            x: [..., H].
            padding_mask: [...], true for padding. Such a token gets the id -1, and counts in no
                loss.
            expert_ids: [..., top_k], a recorded routing to replay. The weights still come from the
                scores.

        Returns:
            The choices, their weights, and all logits and scores.
        """
        groups = self.num_groups or 0, self.top_groups or 0, self.group_top_k
        score, renormalize = SCORES.index(self.score), int(bool(self.renormalize))
        tallies = int(_balance is not None)
        rule = Rule(score, renormalize, self.top_k, *groups, tallies, float(self.scale))
        given = self.selection_bias, padding_mask, expert_ids
        sequences = 1 if _balance is None else _balance.sequences
        logits, routed = route(x, self.weight, rule, *given, sequences)
        if _balance is not None:
            _balance.logits, _balance.routed = logits, routed
        return Routing(routed.ids, routed.weights, logits, routed.scores)

    @torch.no_grad()
    def update_selection_bias(
        self, tokens_per_expert: Tensor, rate: float = 1e-3, *, group: Any = None
    ) -> None:
        """Raises the bias of each expert under the mean load, and lowers it for those over.

        Call it once for each optimiser step.

        Args:
            tokens_per_expert: [E], that step's counts.
            rate: by how much a bias moves.
            group: the process group of the ranks that hold this router, over which the counts are
                summed.

        Raises:
            ValueError: if a job of several ranks gives no `group`.
        """
        if self.selection_bias is None:
            raise ValueError("the router has no selection_bias; expected selection_bias=True")
        check.tensor("tokens_per_expert", tokens_per_expert, (*check.INTEGERS, *check.FLOATS))
        check.shape("tokens_per_expert", tokens_per_expert, [("E", self.num_experts)])
        if not 0 <= rate < math.inf:
            raise ValueError(f"rate is {rate}; expected a finite number from 0 up")
        if group is None and dist.is_available() and dist.is_initialized():
            _require_one_rank()
        counts = summed(tokens_per_expert.to(self.selection_bias.device, torch.float64), group)
        self.selection_bias += rate * (counts.sum() - self.num_experts * counts).sign()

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
        names = ["hidden", "num_experts", "top_k", "score", "renormalize"]
        names += ["scale"] * (self.scale != 1)
        names += ["num_groups", "top_groups", "group_top_k"] * (self.num_groups is not None)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _require_one_rank() -> None:
    """No default would do: under pipeline parallelism, other ranks hold other routers."""
    if (ranks := dist.get_world_size()) > 1:
        raise ValueError(
            f"group is None in a job of {ranks} ranks, whose biases would drift apart; expected "
            "the group of the ranks that hold this router, such as torch.distributed.group.WORLD"
        )


def _check_groups(
    experts: int, top_k: int, num_groups: int | None, top_groups: int | None, group_top_k: int
) -> None:
    if num_groups is None and top_groups is None:
        return
    if num_groups is None or top_groups is None:
        raise ValueError("only one of num_groups and top_groups is given; expected both or neither")
    check_counts(num_groups=num_groups, top_groups=top_groups, group_top_k=group_top_k)
    if num_groups == 0 or experts % num_groups:
        raise ValueError(
            f"num_groups is {num_groups}; expected a divisor of num_experts = {experts}"
        )
    least = -(-top_k * num_groups // experts)
    if not least <= top_groups <= num_groups:
        raise ValueError(
            f"top_groups is {top_groups}; expected {least} to {num_groups}, to hold top_k experts"
        )
    if group_top_k == 0:
        raise ValueError("group_top_k is 0; expected 1 or more")
