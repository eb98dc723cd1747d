"""The back ends, and the choice among them. The only caller of C++."""

import torch
from torch import Tensor

from grouped_gemm.dispatch import sizes
from grouped_gemm.dispatch.choice import BACKENDS, choose, forced
from grouped_gemm.dispatch.problem import Problem

__all__ = ["BACKENDS", "Problem", "forced", "run"]


def run(problem: Problem, backend: str | None) -> Tensor | None:
    """Fills problem.out, or returns the result for Problem.deliver."""
    name = choose(problem, backend)
    chosen = BACKENDS[name]
    on_host = chosen.READS_SIZES_ON_HOST or not problem.sizes.is_cuda
    if on_host and problem.a.is_cuda and torch.cuda.is_current_stream_capturing():
        cause = f"backend {name!r} reads them" if chosen.READS_SIZES_ON_HOST else "they are"
        raise ValueError(
            f"A CUDA graph would replay stale batch_sizes, since {cause} on the host; "
            "expected sizes on the GPU, and a back end that reads them there"
        )

    values = problem.sizes.cpu() if on_host else problem.sizes
    if sizes.host_may_check(values):
        sizes.check(values, problem.a.shape[0])
    if problem.out.numel() == 0:
        return None
    if not chosen.READS_SIZES_ON_HOST:
        values = sizes.on_device(values, problem.a.device)
    return chosen.run(problem if values is problem.sizes else problem._replace(sizes=values))
