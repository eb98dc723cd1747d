"""The routing steps with nv-grouped-gemm's map: map[j * T + t] is the row of token t's slot j."""

import torch
from torch import Tensor

from grouped_gemm.autograd import combine, dots, gather, sort_slots
from grouped_gemm.backends.sizes import host_may_check
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime import private

_TYPES = (*check.FLOATS, *check.FP8)


def permute(x: Tensor, indices: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    """Keeps the first `limit` rows, if that is positive. The other slots' entries are -1."""
    check.tensor("input_act", x, _TYPES)
    check.shape("input_act", x, [("T", None), ("H", None)])
    check.tensor("indices", indices, check.INTEGERS)
    check.device("indices", indices, x.device)
    ids = indices.unsqueeze(1) if indices.dim() == 1 else indices
    check.shape("indices", ids, [("T", x.shape[0]), ("k", None)])
    count = int(limit) if limit is not None and limit > 0 else ids.numel()
    if count > ids.numel():
        raise ValueError(f"num_out_tokens is {count}; expected at most the {ids.numel()} slots")

    # Megatron marks a slot over an expert's capacity with the largest integer, or with -1.
    rows = sort_slots(ids.clamp(max=check.MAX_EXPERTS), check.MAX_EXPERTS, None)[1]
    rows = torch.where(rows < 0, -2 - rows, rows)  # here a dropped slot is like any other
    rows = torch.where(rows < count, rows, -1)
    return gather(x, rows, None, count, True, None), rows.T.flatten()


def unpermute(
    y: Tensor, row_id_map: Tensor, probs: Tensor | None, top_k: int, tokens: int | None = None
) -> Tensor:
    """`top_k` counts only without probs."""
    rows, weights = _slots(y, row_id_map, probs, top_k)
    if tokens is not None and tokens != rows.shape[0]:
        raise ValueError(f"max_tokens is {tokens}; expected the map's {rows.shape[0]} tokens")
    return combine(y, rows, weights, False, None)


def unpermute_gradients(
    grad: Tensor, y: Tensor, row_id_map: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor]:
    check.tensor("input_fwd", y, _TYPES)
    check.tensor("input_bwd", grad, [y.dtype])
    check.device("input_bwd", grad, y.device)
    rows, weights = _slots(y, row_id_map, probs, 1)
    check.shape("input_bwd", grad, [("T", rows.shape[0]), ("H", y.shape[1])])
    return gather(grad, rows, weights, y.shape[0], False, None), dots(grad, y, rows, None)


def _slots(
    y: Tensor, row_id_map: Tensor, probs: Tensor | None, top_k: int
) -> tuple[Tensor, Tensor | None]:
    """The map and the probabilities, as the routing ops take them."""
    check.tensor("input_act", y, _TYPES)
    check.shape("input_act", y, [("rows", None), ("H", None)])
    check.tensor("row_id_map", row_id_map, check.INTEGERS)
    check.device("row_id_map", row_id_map, y.device)
    if probs is None:
        tokens = row_id_map.numel() // max(top_k, 1)
    else:
        check.tensor("probs", probs, check.FLOATS)
        check.device("probs", probs, y.device)
        check.shape("probs", probs, [("T", None), ("k", None)])
        (tokens, top_k), probs = probs.shape, probs.to(check.weight_dtype(y.dtype))
    check.shape("row_id_map", row_id_map, [("k * T", top_k * tokens)])
    readable = not torch.compiler.is_compiling() and not y.is_meta and host_may_check(row_id_map)
    if readable and len(bad := row_id_map[row_id_map >= y.shape[0]]):
        raise ValueError(f"row_id_map has {bad[0].item()}; expected -1 to {y.shape[0] - 1}")
    if not readable:
        private.assert_on_device(
            (row_id_map < y.shape[0]).all(), "row_id_map has a row past the last"
        )
    return row_id_map.clamp(-1, y.shape[0]).int().reshape(top_k, tokens).T, probs
