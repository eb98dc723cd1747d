"""The commonest gmm call, for half of the host's time: no option, no gradient, and `hopper`.

It takes only calls that the full path would pass to the same launch unchanged, and leaves all
others, and so every error, to that path.
"""

from typing import Any

import torch
from torch import Tensor

from grouped_gemm import _checks as check
from grouped_gemm._library import needs_dispatcher, needs_gradient
from grouped_gemm.dispatch import Problem, choice, hopper
from grouped_gemm.dispatch.alignment import are_packed
from grouped_gemm.dispatch.sizes import host_may_check


def product(a: Any, b: Any, sizes: Any, trans_a: bool, trans_b: bool) -> Tensor | None:
    if needs_gradient(a, b) or needs_dispatcher((a, b, sizes)) or not _on_hopper(a, b, sizes):
        return None
    if (a.dim(), b.dim(), sizes.dim()) != (2, 2 if trans_a else 3, 1) or (trans_a and trans_b):
        return None
    if not are_packed(a, b):
        return None
    if trans_b:
        b = b.mT
    (m, k), n, (experts,) = a.shape, b.shape[-1], sizes.shape
    if b.shape != ((m, n) if trans_a else (experts, k, n)) or (trans_a and b.stride(1) != 1):
        return None
    if n % 8 or not 0 < experts <= check.MAX_EXPERTS or max(m, k, n) > check.MAX_DIMENSION:
        return None
    out = a.new_empty((experts, k, n) if trans_a else (m, n))
    hopper.launch("gmm", Problem(a, b, sizes, None, out, bool(trans_a), False), None)
    return out


def _on_hopper(a: Tensor, b: Tensor, sizes: Tensor) -> bool:
    device, dtype = a.device, a.dtype
    return (
        device == b.device == sizes.device
        and dtype == b.dtype
        and dtype in hopper.DTYPES
        and sizes.dtype in check.INTEGERS
        and sizes.is_contiguous()
        and not host_may_check(sizes)
        and not torch.is_autocast_enabled("cuda")
        and choice.forced(None) is None
        and choice.defaults(device, dtype)[0] == "hopper"
    )
