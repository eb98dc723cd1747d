"""moe: mlp with the routing around it."""

import math

import torch
from torch import Tensor

from grouped_gemm.functional import _checks as check
from grouped_gemm.functional._activation import ActivationLike, resolve
from grouped_gemm.functional._mlp import check_mlp, check_weights, mlp
from grouped_gemm.functional._routing import Spread, sort_slots


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    backend: str | None = None,
) -> Tensor:
    """Runs each token through its chosen experts' MLPs, and sums the results by weight.

    Args:
        x: [..., H].
        expert_ids: [..., top_k], int32 or int64. An id of -1 or E drops that slot.
        expert_weights: [..., top_k], fp32 or of x's type.
        up, down, up_bias, down_bias, activation: as for mlp.
    """
    function = resolve(activation)
    dtype = check_mlp(x, up, down, up_bias, down_bias, function, backend, grouped=True)
    leading = [("tokens", n) for n in x.shape[:-1]]
    check.tensor("expert_ids", expert_ids, check.INTEGERS)
    check.device("expert_ids", expert_ids, x.device)
    check.shape("expert_ids", expert_ids, [*leading, ("top_k", None)])
    tokens, top_k = math.prod(x.shape[:-1]), expert_ids.shape[-1]
    check_weights("expert_weights", expert_weights, x, dtype, [*leading, ("top_k", top_k)])
    experts, hidden = up.shape[0], x.shape[-1]

    slots, rows, sizes = sort_slots(expert_ids, experts)
    sorted_x = Spread.apply(
        x.to(dtype).reshape(tokens, hidden), slots // max(top_k, 1), rows.view(tokens, top_k)
    )
    sorted_y = mlp(
        sorted_x,
        up,
        down,
        sizes,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=function,
        backend=backend,
    )
    y = Spread.apply(sorted_y, rows, slots.unsqueeze(1)).view(*expert_ids.shape, hidden)
    kept = (expert_ids >= 0) & (expert_ids < experts)
    # The products stay in fp32 until they are summed.
    weights = torch.where(kept, expert_weights, 0).to(torch.promote_types(dtype, torch.float32))
    return (y * weights.unsqueeze(-1)).sum(-2).to(dtype)
