"""The schedules of the router's step after its logits, and of that step's gradient."""

from grouped_gemm.backends import router
from grouped_gemm.plan._spec import FIXED, Schedule
from grouped_gemm.steps import ROWS, TOKENS, Rule

ROUTE = Schedule(
    "route",
    ("logits", "bias", "padding", "given"),
    Rule,
    lambda *_: (TOKENS, FIXED, TOKENS, TOKENS),
    lambda steps, values, rule: router.route(steps.passes, rule, *values),
)
ROUTE_GRADIENT = Schedule(
    "route_gradient",
    ("logits", "ids", "of_weights", "of_scores", "of_shares", "of_squares"),
    Rule,
    lambda *_: (TOKENS, TOKENS, TOKENS, TOKENS, ROWS, ROWS),
    lambda steps, values, rule: [router.gradient(steps.passes, rule, *values)],
)
