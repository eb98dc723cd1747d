"""From a call to its launches: the Spec, the schedules, the chooser, and the cache of plans."""

from grouped_gemm.backends import forced_backend
from grouped_gemm.plan._cache import clear, find, run
from grouped_gemm.plan._layer import (
    DIFFERENTIABLE,
    LAYER,
    LAYER_BACKWARD,
    LAYER_BACKWARD_INTO,
    LAYER_INTO,
    Kept,
    Layer,
    forward,
    keeps_hidden,
    reaches_pre,
)
from grouped_gemm.plan._plan import Plan
from grouped_gemm.plan._router import ROUTE, ROUTE_GRADIENT
from grouped_gemm.plan._single import (
    CAST,
    ENDED,
    MOVE,
    OUTER,
    PRODUCT,
    SORT,
    MoveInputs,
    ProductInputs,
)
from grouped_gemm.plan._spec import Options, Schedule, Spec
from grouped_gemm.plan._steps import choose

__all__ = [
    "CAST",
    "DIFFERENTIABLE",
    "ENDED",
    "LAYER",
    "LAYER_BACKWARD",
    "LAYER_BACKWARD_INTO",
    "LAYER_INTO",
    "MOVE",
    "OUTER",
    "PRODUCT",
    "ROUTE",
    "ROUTE_GRADIENT",
    "SORT",
    "Kept",
    "Layer",
    "MoveInputs",
    "Options",
    "Plan",
    "ProductInputs",
    "Schedule",
    "Spec",
    "choose",
    "clear",
    "find",
    "forced_backend",
    "forward",
    "keeps_hidden",
    "reaches_pre",
    "run",
]
