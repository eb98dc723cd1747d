"""moe: mlp with the routing around it."""

import math

from torch import Tensor

from grouped_gemm import _checks as check
from grouped_gemm.dispatch.routing import weight_dtype
from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.functional._fused import fused_mlp, fuses
from grouped_gemm.functional._gmm import gmm
from grouped_gemm.functional._mlp import check_mlp, check_weights, mlp
from grouped_gemm.functional._quantized import Weight, quantized_product
from grouped_gemm.functional._routing import combine, gather, sort_slots


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Weight,
    down: Weight,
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
    count = tokens * top_k
    if count > check.MAX_DIMENSION:
        raise ValueError(f"expert_ids has {count} slots; expected at most {check.MAX_DIMENSION}")

    slots, rows, sizes = sort_slots(expert_ids.reshape(tokens, top_k), up.shape[0], backend)
    flat = x.to(dtype).reshape(tokens, x.shape[-1])
    weights = expert_weights.reshape(tokens, top_k).to(weight_dtype(dtype))
    if fuses(x, up, down, count, function, dtype, backend):
        inputs = [flat, up, down, up_bias, down_bias]
        return fused_mlp(inputs, weights, sizes, slots, rows, function, dtype).view(x.shape)
    if isinstance(up, Tensor) or not isinstance(function, Activation):
        y = mlp(
            gather(flat, rows, None, count, True, backend),
            up,
            down,
            sizes,
            up_bias=up_bias,
            down_bias=down_bias,
            activation=function,
            backend=backend,
        )
    else:  # a quantised product takes the tokens as they are
        (bias,) = check.cast(dtype, up_bias)
        y = quantized_product(flat, up, sizes, bias, function, backend, slots=slots, rows=rows)
        y = gmm(y, down, sizes, trans_b=True, bias=down_bias, backend=backend)
    return combine(y, rows, weights, count, True, backend).view(x.shape)
