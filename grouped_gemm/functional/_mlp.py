"""mlp: two grouped products with an activation between."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm import dispatch
from grouped_gemm.functional import _checks as check
from grouped_gemm.functional._activation import Activation, ActivationLike, resolve
from grouped_gemm.functional._fused import fused_mlp, fuses
from grouped_gemm.functional._gmm import gmm


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    batch_sizes: Tensor | None = None,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: ActivationLike = "swiglu",
    row_weights: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """row_weights * (down(activation(up(x) + up_bias)) + down_bias), each row by its expert.

    Args:
        x: [M, H], sorted by expert.
        up: [E, 2I, H], or [E, I, H] if the activation has no gate.
        down: [E, H, I].
        batch_sizes: as for gmm. None makes the MLP dense: x is [..., H], and the weights and
            biases have no E.
        row_weights: of x's shape less H; fp32 or of x's type.
    """
    function = resolve(activation)
    dtype = check_mlp(x, up, down, up_bias, down_bias, function, backend, batch_sizes is not None)
    if batch_sizes is not None:
        check.shape("x", x, [("M", None), ("H", None)])
        check.batch_sizes(batch_sizes, up.shape[0], x.device)
    if row_weights is not None:
        check_weights("row_weights", row_weights, x, dtype, [("rows", n) for n in x.shape[:-1]])
    if batch_sizes is not None and fuses(x, down, x.shape[0], function, dtype, backend):
        inputs = [x, up, down, up_bias, down_bias]
        return fused_mlp(inputs, row_weights, batch_sizes, None, None, function, dtype)

    hidden = function(_project(x, up, up_bias, batch_sizes, backend))
    if hidden.shape[-1] != down.shape[-1]:
        raise ValueError(
            f"activation returned width {hidden.shape[-1]}; expected down's I = {down.shape[-1]}"
        )
    y = _project(hidden, down, down_bias, batch_sizes, backend)
    if row_weights is None:
        return y
    if batch_sizes is not None:
        used = torch.arange(x.shape[0], device=x.device) < batch_sizes.sum()
        row_weights = torch.where(used, row_weights, 0)
    return (y * row_weights.unsqueeze(-1)).to(y.dtype)


def check_mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor],
    backend: str | None,
    grouped: bool,
) -> torch.dtype:
    """Checks what mlp and moe share. Returns the type in which they compute."""
    named = {"x": x, "up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    dtype = check.operands(x, named)
    if backend is not None:
        dispatch.forced(backend)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., H]")
    hidden = ("H", x.shape[-1])
    check.shape("down", down, [("E", None)] * grouped + [hidden, ("I", None)])
    experts = [("E", down.shape[0])] if grouped else []
    if not isinstance(activation, Activation):
        width: tuple[str, int | None] = ("width", None)
    else:
        width = ("2I", 2 * down.shape[-1]) if activation.gated else ("I", down.shape[-1])
    check.shape("up", up, [*experts, width, hidden])
    if up_bias is not None:
        check.shape("up_bias", up_bias, [*experts, (width[0], up.shape[-2])])
    if down_bias is not None:
        check.shape("down_bias", down_bias, [*experts, hidden])
    return dtype


def check_weights(
    name: str, weights: Tensor, x: Tensor, dtype: torch.dtype, shape: list[tuple[str, int]]
) -> None:
    check.tensor(name, weights, (torch.float32, x.dtype, dtype))
    check.device(name, weights, x.device)
    check.shape(name, weights, shape)


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor | None, backend: str | None
) -> Tensor:
    if sizes is not None:
        return gmm(x, weight, sizes, trans_b=True, bias=bias, backend=backend)
    if backend is None or backend == "torch":
        return F.linear(x, weight, bias)
    rows = x.unsqueeze(0).flatten(0, -2)
    one_group = x.new_full((1,), rows.shape[0], dtype=torch.int64)
    y = _project(rows, weight[None], None if bias is None else bias[None], one_group, backend)
    return y.view(*x.shape[:-1], weight.shape[0])
