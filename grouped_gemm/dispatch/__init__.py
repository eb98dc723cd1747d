"""The back ends, and the choice among them. The only caller of C++."""

from torch import Tensor

from grouped_gemm.dispatch import sizes
from grouped_gemm.dispatch.choice import BACKENDS, choose, forced
from grouped_gemm.dispatch.problem import Problem

__all__ = ["BACKENDS", "Problem", "choose", "forced", "run"]


def run(problem: Problem, backend: str | None) -> Tensor | None:
    """Fills problem.out, or returns the result for Problem.deliver."""
    name = choose(problem, backend)
    chosen = BACKENDS[name]
    host_reader = name if chosen.READS_SIZES_ON_HOST else None
    values = sizes.prepare(problem.sizes, problem.a, host_reader)
    if problem.out.numel() == 0:
        return None
    return chosen.run(problem if values is problem.sizes else problem._replace(sizes=values))
