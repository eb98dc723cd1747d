"""mlp and moe against plain torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import Activation, mlp, moe
from grouped_gemm.functional._routing import sort_slots
from support import (
    FP32,
    Target,
    assert_matches,
    assert_same,
    capture,
    each_backend,
    each_backend_and_type,
    each_kernel,
    no_synchronisation,
    reference_gmm,
    with_gradients,
)

SIZES = [40, 0, 1, 90]
H, INTERMEDIATE, E = 72, 40, len(SIZES)


def gated(function, gate=0):
    return lambda x: function(x.chunk(2, -1)[gate]) * x.chunk(2, -1)[1 - gate]


def gpt_oss(x):
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


swiglu = gated(F.silu)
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
        *target.biases(*experts, ratio * intermediate),
        *target.biases(*experts, hidden),
    ]


def keywords(target, up, down, up_bias=None, down_bias=None):
    named = {"up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
    return named | {"backend": target.backend}


def reference_mlp(x, up, down, up_bias=None, down_bias=None, activation=swiglu):
    return F.linear(activation(F.linear(x, up, up_bias)), down, down_bias)


def reference_moe(x, ids, slot_weights, *parameters):
    """Every expert on every token, then each slot picks its own."""
    per_expert = [reference_mlp(x, *expert) for expert in zip(*parameters, strict=True)]
    outputs = torch.stack([*per_expert, torch.zeros_like(x)], -2)
    index = (ids.long() % outputs.shape[-2]).unsqueeze(-1).expand(*ids.shape, x.shape[-1])
    return (outputs.gather(-2, index) * slot_weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def routed(target, ids):
    return lambda x, w, *rest: moe(x, ids, w, **keywords(target, *rest))


def routing(target, *shape):
    """With dropped slots of both kinds, and repeated experts."""
    ids = torch.randint(-1, E + 1, shape, device=target.device)
    return ids, torch.rand(shape, device=target.device)


@each_backend_and_type
@pytest.mark.parametrize(("activation", "meaning", "ratio"), ACTIVATIONS)
def test_mlp(target, activation, meaning, ratio):
    def ours(x, row_weights, *rest):
        options = keywords(target, *rest) | {"activation": activation, "row_weights": row_weights}
        return mlp(x, batch_sizes=target.sizes(SIZES), **options)

    def reference(x, row_weights, up, down, up_bias=None, down_bias=None):
        hidden = meaning(reference_gmm(x, up, SIZES, "trans_b", up_bias))
        return reference_gmm(hidden, down, SIZES, "trans_b", down_bias) * row_weights[:, None]

    rows = sum(SIZES) + 3
    inputs = [target.randn(rows, H), target.randn(rows), *weights(target, ratio)]
    assert_matches(ours, reference, inputs)


@each_backend
@pytest.mark.parametrize("leading", [(), (0,), (3, 7)])
def test_dense_mlp(target, leading):
    inputs = [target.randn(*leading, H), *weights(target, experts=())]
    assert_matches(lambda x, *rest: mlp(x, **keywords(target, *rest)), reference_mlp, inputs)


@each_backend
def test_mlp_ignores_unused_rows(target):
    def ours(x, w, *rest):
        return mlp(x, batch_sizes=torch.tensor(SIZES), row_weights=w, **keywords(target, *rest))

    rows = sum(SIZES) + 5
    inputs = [target.randn(rows, H), target.randn(rows).float(), *weights(target)]
    clean, grad = with_gradients(ours, inputs)
    for x in (*inputs[:2], grad):
        x[-5:] = math.nan
    assert_same(with_gradients(ours, inputs, grad)[0], clean)
    assert not any(x[-5:].any() for x in clean[:3])


@each_backend_and_type
def test_moe(target):
    ids, w = routing(target, 3, 50, 3)
    inputs = [target.randn(3, 50, H), w.to(target.dtype), *weights(target)]
    assert_matches(routed(target, ids), lambda x, *rest: reference_moe(x, ids, *rest), inputs)


@each_backend
@settings(max_examples=15)
@given(
    st.sampled_from([(0,), (2, 0), (64,), (5, 41)]),
    st.integers(0, 5),
    st.integers(17, 80),
    st.integers(17, 50),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_moe_of_any_shape(target, leading, top_k, hidden, intermediate, id_type):
    ids, w = routing(target, *leading, top_k)
    parameters = weights(target, hidden=hidden, intermediate=intermediate)
    assert_matches(
        routed(target, ids.to(id_type)),
        lambda x, *rest: reference_moe(x, ids, *rest),
        [target.randn(*leading, hidden), w, *parameters],
    )


@each_backend
def test_dropped_slots_reach_nothing_and_repeats_are_exact(target):
    ids, w = routing(target, 300, 4)
    ids[0] = -1
    inputs = [target.randn(300, H), w, *weights(target)]
    clean, grad = with_gradients(routed(target, ids), inputs)
    dropped = (ids == -1) | (ids == E)
    w[dropped], inputs[0][0], grad[0] = math.nan, math.nan, math.nan
    for _ in range(3):
        assert_same(with_gradients(routed(target, ids), inputs, grad)[0], clean)
    assert not clean[2][dropped].any()
    assert clean[2][~dropped].any()


@each_backend
def test_moe_under_autocast(target):
    ids, w = routing(target, 50, 2)
    x, *rest = target.randn(50, H), *weights(target)
    with torch.autocast(target.device, target.dtype):
        actual = routed(target, ids)(x.float(), w, *(p.float() for p in rest))
    assert_same(actual, routed(target, ids)(x, w, *rest))


def test_moe_on_meta_tensors():
    meta = Target("torch", "meta", FP32)
    ids, w = routing(meta, 5, 2)
    inputs = [meta.randn(5, H), w, *weights(meta)]
    results, _ = with_gradients(routed(meta, ids), inputs)
    assert [x.shape for x in results] == [x.shape for x in [inputs[0], *inputs]]


@each_backend
def test_opcheck_of_the_sort(target):
    torch.library.opcheck(sort_slots, (routing(target, 9, 2)[0], E))


@each_kernel
@pytest.mark.parametrize("tokens", [7, 9000])
def test_moe_replays_from_a_graph_with_new_routing(target, tokens):
    ids, w = routing(target, tokens, 2)
    inputs = [target.randn(tokens, H), w, *weights(target)]
    with no_synchronisation():
        _, grad = with_gradients(routed(target, ids), inputs)
    graph, replayed = capture(lambda: with_gradients(routed(target, ids), inputs, grad)[0])
    for _ in range(2):
        ids.copy_(routing(target, tokens, 2)[0])
        graph.replay()
        assert_same(replayed, with_gradients(routed(target, ids), inputs, grad)[0])
