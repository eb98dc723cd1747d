"""What mlp and moe compute on."""

from typing import Any, NamedTuple


class Layer(NamedTuple):
    """Tensors, or their Values, or whether each needs a gradient."""

    x: Any
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any
    weights: Any  # by slot if there are ids, and else by row
    # A low-rank adapter adds b @ a to its weight. a is [E, r, K], and b is [E, N, r].
    up_a: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None
    # The fields above may need gradients.
    ids: Any = None
    sizes: Any = None  # with neither these nor ids, the layer is dense
    starts: Any = None
    x_scales: Any = None  # if x is FP8
