"""The schedules of the router's step after its logits, and of that step's gradient."""

from collections.abc import Sequence
from typing import Any

from grouped_gemm.backends import router
from grouped_gemm.plan._spec import FIXED, Options, Schedule
from grouped_gemm.plan._steps import Steps
from grouped_gemm.steps import ROWS, TOKENS, Rule


def _route(steps: Steps, values: Sequence[Any], options: Options) -> Sequence[Any]:
    logits, bias, padding, given = values
    rule = Rule(*options.rule or ())
    return router.route(steps.passes, logits, bias, padding, given, rule, options.scale)


def _gradient(steps: Steps, values: Sequence[Any], options: Options) -> Sequence[Any]:
    (logits, ids, *grads), rule = values, Rule(*options.rule or ())
    return [router.gradient(steps.passes, logits, ids, rule, options.scale, *grads)]


ROUTE = Schedule(
    "route",
    ("logits", "bias", "padding", "given"),
    lambda *_: (TOKENS, FIXED, TOKENS, TOKENS),
    _route,
)
ROUTE_GRADIENT = Schedule(
    "route_gradient",
    ("logits", "ids", "of_weights", "of_scores", "of_shares", "of_squares"),
    lambda *_: (TOKENS, TOKENS, TOKENS, TOKENS, ROWS, ROWS),
    _gradient,
)
