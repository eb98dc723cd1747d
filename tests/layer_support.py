"""Inputs and plain-torch references for mlp and moe."""

import torch
from torch.nn import functional as F

from grouped_gemm import Activation, mlp, moe

SIZES = [40, 0, 1, 90]
H, INTERMEDIATE, E = 72, 40, len(SIZES)


def gated(function, gate=0):
    return lambda x: function(x.chunk(2, -1)[gate]) * x.chunk(2, -1)[1 - gate]


def gpt_oss(x):
    """Not by clamp, whose gradient at the limit depends on torch's version."""
    gate, up = x[..., ::2], x[..., 1::2]
    gate, up = torch.where(gate > 1.5, 1.5, gate), torch.where(up.abs() > 1.5, 1.5 * up.sign(), up)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


swiglu = gated(F.silu)
# Gives eager's bits when compiled. In older torch, tracing changes how SiLU's gradient is rounded.
TRACED_GATE = "swiglu" if torch.__version__ >= "2.11" else "geglu"
# What is passed, what it means, and how many rows of `up` make one of the result.
ACTIVATIONS = [
    ("relu", F.relu, 1),
    ("relu2", lambda x: F.relu(x) ** 2, 1),
    ("gelu", F.gelu, 1),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), 1),
    ("silu", F.silu, 1),
    ("swiglu", swiglu, 2),
    ("geglu", gated(F.gelu), 2),
    ("reglu", gated(F.relu), 2),
    (Activation("swiglu", order="up_first"), gated(F.silu, gate=1), 2),
    (Activation("swiglu", order="interleaved", alpha=1.702, limit=1.5, up_offset=1), gpt_oss, 2),
    (torch.cos, torch.cos, 1),
    (gated(torch.tanh), gated(torch.tanh), 2),
]


def weights(target, ratio=2, experts=(E,), hidden=H, intermediate=INTERMEDIATE):
    """up, down, up_bias and down_bias, scaled to keep activations near 1."""
    return [
        target.randn(*experts, ratio * intermediate, hidden, scale=max(hidden, 1) ** -0.5),
        target.randn(*experts, hidden, intermediate, scale=max(intermediate, 1) ** -0.5),
        target.randn(*experts, ratio * intermediate),
        target.randn(*experts, hidden),
    ]


def keywords(target, up, down, up_bias=None, down_bias=None):
    named = {"up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    return {**named, "backend": target.backend}


def reference_mlp(x, up, down, up_bias=None, down_bias=None, activation=swiglu):
    return F.linear(activation(F.linear(x, up, up_bias)), down, down_bias)


def reference_moe(x, ids, slot_weights, *parameters, activation=swiglu):
    """Every expert on every token, then each slot picks its own."""
    per_expert = [
        reference_mlp(x, *expert, activation=activation) for expert in zip(*parameters, strict=True)
    ]
    outputs = torch.stack([*per_expert, torch.zeros_like(x)], -2)
    index = (ids.long() % outputs.shape[-2]).unsqueeze(-1).expand(*ids.shape, x.shape[-1])
    return (outputs.gather(-2, index) * slot_weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def routed(target, ids, **options):
    return lambda x, w, *rest: moe(x, ids, w, **keywords(target, *rest), **options)


def routing(target, *shape):
    """With dropped slots of both kinds, and repeated experts."""
    ids = torch.randint(-1, E + 1, shape, device=target.device)
    return ids, torch.rand(shape, device=target.device)


def problem(target, kind, biases=False, rows=134):
    """A function of the leaves and options; and the leaves: x, weights, up, down and biases."""
    ids, w = routing(target, rows, 2)
    sizes = None if kind == "dense" else target.sizes(SIZES if rows else [0] * E)
    parameters = weights(target, experts=() if kind == "dense" else (E,))[: 4 if biases else 2]

    def run(x, w, *rest, **options):
        if kind == "routed":
            return moe(x, ids, w, **keywords(target, *rest), **options)
        w = w[..., 0] if kind == "sorted" or biases else None
        return mlp(x, batch_sizes=sizes, row_weights=w, **keywords(target, *rest), **options)

    leading = (2, rows // 2) if kind == "dense" else (rows,)
    return run, [target.randn(*leading, H), w.view(*leading, 2), *parameters]


def assert_near(actual, expected):
    """Within a few roundings to 16 bits."""
    for ours, right in zip(actual, expected, strict=True):
        assert (ours.float() - right.float()).norm() <= 0.01 * right.float().norm()
