"""Other packages' grouped FP8 products. Their rows are padded and cast before the timing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.quant.formats import cast_lines


class Peer(NamedTuple):
    run: Callable[[], Tensor]
    rows: Tensor  # where each of the given rows lies in its result


def _padded(a: Tensor, sizes: Tensor, unit: int) -> tuple[Tensor, Tensor, Tensor]:
    """With a multiple of `unit` rows for each expert; those sizes; and the rows' places."""
    more = -sizes % unit
    rows = torch.arange(len(a), device=a.device) + (more.cumsum(0) - more).repeat_interleave(sizes)
    whole = a.new_zeros(len(a) + int(more.sum()), a.shape[1])
    return whole.index_copy_(0, rows, a), sizes + more, rows


def torchs(a: Tensor, b: Tensor, sizes: Tensor) -> Peer:
    """With a scale for each row and channel, and the tensor cores' own sums, as ours."""
    a, sizes, rows = _padded(a, sizes, 16)
    (x, x_scales), (w, w_scales) = cast_lines(a), cast_lines(b)
    operands = x, w.mT, x_scales[..., 0], w_scales[..., 0], sizes.cumsum(0, dtype=torch.int32)
    return Peer(
        lambda: torch._scaled_grouped_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True),
        rows,
    )


def deep_gemms(a: Tensor, b: Tensor, sizes: Tensor) -> Peer:
    """With scales for 1 by 128 of the rows, and for blocks of the weights."""
    import deep_gemm
    from deep_gemm.utils import per_block_cast_to_fp8, per_token_cast_to_fp8

    a, sizes, rows = _padded(a, sizes, deep_gemm.get_mk_alignment_for_contiguous_layout())
    x = per_token_cast_to_fp8(a, use_ue8m0=False)
    each = (per_block_cast_to_fp8(matrix, use_ue8m0=False) for matrix in b)
    w = tuple(map(torch.stack, zip(*each, strict=True)))
    experts, out = torch.repeat_interleave(sizes).int(), a.new_empty(len(a), b.shape[1])

    def run() -> Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, w, out, experts)
        return out

    return Peer(run, rows)


PEERS = {"torch": torchs, "DeepGEMM": deep_gemms}
