"""mlp and moe against plain torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grouped_gemm import mlp
from layer_support import (
    ACTIVATIONS,
    SIZES,
    E,
    H,
    keywords,
    reference_mlp,
    reference_moe,
    routed,
    routing,
    weights,
)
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
    saving_in_another_layout,
    with_gradients,
)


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
@pytest.mark.parametrize("leading", [(), (0,), (3, 47)])
def test_dense_mlp(target, leading):
    inputs = [target.randn(*leading, H), *weights(target, experts=())]
    assert_matches(lambda x, *rest: mlp(x, **keywords(target, *rest)), reference_mlp, inputs)


@each_backend
@pytest.mark.parametrize("biased", [False, True])
def test_mlp_ignores_unused_rows(target, biased):
    def ours(x, w, *rest):
        return mlp(x, batch_sizes=torch.tensor(SIZES), row_weights=w, **keywords(target, *rest))

    rows = sum(SIZES) + 5
    inputs = [target.randn(rows, H), target.randn(rows).float(), *weights(target)[: 2 + 2 * biased]]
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
    torch.manual_seed(hidden)  # so that an example has the same numbers when it is replayed
    ids, w = routing(target, *leading, top_k)
    parameters = weights(target, hidden=hidden, intermediate=intermediate)
    assert_matches(
        routed(target, ids.to(id_type)),
        lambda x, *rest: reference_moe(x, ids, *rest),
        [target.randn(*leading, hidden), w, *parameters],
    )


def test_moe_on_tokens_of_no_width():
    target = Target("torch", "cpu", FP32)
    ids, w = routing(target, 5, 2)
    parameters = [torch.ones(E, 16, 0), torch.ones(E, 0, 8)]
    results, _ = with_gradients(routed(target, ids), [torch.ones(5, 0), w, *parameters])
    assert_same(results, [torch.ones(5, 0), torch.ones(5, 0), torch.zeros_like(w), *parameters])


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


@each_backend
def test_a_hook_may_give_saved_tensors_back_in_another_layout(target):
    ids, slot_weights = routing(target, 50, 2)
    inputs = [target.randn(50, H), slot_weights, *weights(target)]
    with saving_in_another_layout():
        assert_matches(routed(target, ids), lambda x, *rest: reference_moe(x, ids, *rest), inputs)
