"""What the router's step takes and gives."""

from typing import Any, NamedTuple

SCORES = ("softmax", "sigmoid", "sqrt_softplus")  # as in csrc/routing/router.hpp


class Rule(NamedTuple):
    """nn.Router's options, as numbers."""

    score: int  # its place in SCORES
    renormalize: int
    top_k: int
    num_groups: int  # 0 for none
    top_groups: int
    group_top_k: int
    tallies: int  # whether the losses' sums are wanted
    scale: float  # of the weights


class Routed(NamedTuple):
    """The last four are the losses' sums for S sequences, over the tokens that keep a slot."""

    weights: Any  # [T, k]
    scores: Any  # [T, E]
    ids: Any  # [T, k], int64
    shares: Any = None  # [S, E], of each score over its token's sum
    squares: Any = None  # [S], of logsumexp(logits) ** 2
    counts: Any = None  # [S, E], int64: slots
    tokens: Any = None  # [S], int64
