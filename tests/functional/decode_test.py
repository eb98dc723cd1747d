"""moe on a few slots, and a token's independence of its batch."""

import math
from functools import partial

import pytest
import torch

from grouped_gemm import linear, moe, quantize
from layer_support import ACTIVATIONS, reference_moe, weights
from support import BF16, FP16, Target, assert_accurate, assert_same, capture, set_rule, targets

FORMATS = [None, "int4", "int8", "mxfp4", "nvfp4", "fp8"]
each_format = pytest.mark.parametrize("format", FORMATS)
pytestmark = pytest.mark.gpu


@pytest.fixture
def few(monkeypatch):
    """Makes any number of slots count as few."""
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernels for few slots do not run on this GPU")
    set_rule(monkeypatch, "against_few_slots", lambda *_: None)


def layer(dtype, format, tokens, top_k, ratio=2, hidden=328, intermediate=272, **options):
    target = Target(None, "cuda", dtype)
    up, down, *biases = weights(target, ratio, (6,), hidden, intermediate)
    if format:
        up, down = (quantize(w, format, **options) for w in (up, down))
    ids = torch.randint(-1, 7, (tokens, top_k), device="cuda")
    return [
        target.randn(tokens, hidden),
        ids,
        torch.rand(ids.shape, device="cuda"),
        up,
        down,
        *biases,
    ]


def ours(x, ids, w, up, down, up_bias=None, down_bias=None, **options):
    return moe(x, ids, w, up, down, up_bias=up_bias, down_bias=down_bias, **options)


def check(inputs, steps, activation="swiglu", meaning=ACTIVATIONS[5][1]):
    def reference(dtype):
        plain = [x.to(dtype) if torch.is_tensor(x) else x.dequantize(dtype) for x in inputs[3:]]
        return reference_moe(inputs[0].to(dtype), *inputs[1:3], *plain, activation=meaning)

    steps.clear()
    assert_accurate(
        ours(*inputs, activation=activation), reference(torch.float64), reference(inputs[0].dtype)
    )
    assert steps == ["few_slots.up", "few_slots.down"]


@each_format
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("activation", "meaning", "ratio"), ACTIVATIONS[:-2])
def test_edge_each_activation(format, dtype, activation, meaning, ratio, few, steps):
    check(layer(dtype, format, 5, 3, ratio), steps, activation, meaning)


@each_format
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "intermediate"),
    [(9, 1, 40, 16), (2, 32, 72, 48), (3, 2, 4360, 1040)],
)
def test_edge_shapes(format, tokens, top_k, hidden, intermediate, few, steps):
    check(layer(BF16, format, tokens, top_k, 2, hidden, intermediate)[:5], steps)


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("symmetric", [False, True])
def test_edge_each_group_of_integers(format, group_size, symmetric, few, steps):
    check(layer(BF16, format, 4, 2, group_size=group_size, symmetric=symmetric), steps)


@each_format
def test_dropped_slots_reach_nothing_and_a_graph_follows_new_routing(format, few):
    x, ids, w, *rest = layer(BF16, format, 4, 3)
    ids, w = ids.int(), w.to(BF16)

    def chain():
        """Each call reads what the one before it has just written."""
        y = x
        for _ in range(6):
            y = ours(y, ids, w, *rest)
        return y

    graph, replayed = capture(chain)
    for _ in range(20):
        ids.random_(-1, 7)[0] = -1
        w.uniform_().masked_fill_((ids < 0) | (ids > 5), math.nan)
        x.normal_()[0] = math.nan
        graph.replay()
        expected = x
        for _ in range(6):
            expected = ours(expected, ids, w, *rest)
            torch.cuda.synchronize()
        assert_same(replayed, expected)
        assert not replayed[0].any()


@targets((None, "cuda", BF16), ("cutlass", "cuda", BF16))
@each_format
def test_deterministic_mode_keeps_a_tokens_bits_in_any_batch(target, format):
    x, ids, w, up, down, *biases = layer(BF16, format, 2000, 2, 2, 2048, 1024)
    torch.use_deterministic_algorithms(True)
    function = partial(ours, backend=target.backend)
    whole = function(x, ids, w, up, down, *biases)
    for tokens in (1, 2, 17, 300):
        assert_same(
            function(x[:tokens], ids[:tokens], w[:tokens], up, down, *biases), whole[:tokens]
        )
    if format:
        dense = partial(linear, weight=quantize(x[:512], format), backend=target.backend)
        assert_same(dense(x[:1]), dense(x)[:1])


@pytest.mark.parametrize("size", [2.0**-30, 30, 2.0**30])
def test_mxfp4_scales_of_any_size(size, few, steps):
    x, ids, w, up, down = layer(BF16, None, 3, 2)[:5]
    check([x / size, ids, w, quantize(up * size, "mxfp4"), quantize(down, "mxfp4")], steps)
