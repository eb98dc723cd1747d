"""The raw functions of the older grouped_gemm packages: no autograd."""

import torch
from torch import Tensor

from grouped_gemm import functional


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    c: Tensor | None = None,
) -> Tensor:
    """Writes into `c` and returns it, if it is given. Errors call it `out`."""
    with torch.no_grad():
        return functional.gmm(a, b, batch_sizes, trans_a, trans_b, out=c)
