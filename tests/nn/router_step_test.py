"""The router's step: its kernels and its own gradient, against autograd over torch's ops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import autograd, nn
from grouped_gemm.backends import torch_router
from grouped_gemm.steps import Routed, Rule
from support import BF16, FP16, FP32, FP64, assert_same, capture, each_device, no_synchronisation

close = torch.testing.assert_close


@st.composite
def rules(draw):
    groups, size = draw(st.sampled_from([(1, 1), (3, 2), (8, 32), (17, 3), (64, 9), (70, 2)]))
    top_groups = draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(top_groups * size, 40)))
    choice = draw(st.sampled_from([(0, 0), (groups, top_groups)]))
    score, renormalize, best = (draw(st.integers(*ends)) for ends in [(0, 2), (0, 1), (1, 3)])
    tallies = draw(st.integers(0, 1))
    return groups * size, Rule(score, renormalize, top_k, *choice, best, tallies, 2.5)


@each_device
@given(
    rules(),
    st.sampled_from([(1, 1), (1, 300), (5, 17), (3, 0), (0, 4)]),
    st.sets(st.sampled_from(["bias", "padding", "given"])),
    st.sets(st.sampled_from(["weights", "scores", "shares", "squares"])),
    st.sampled_from([0, 0, -200]),
)
def test_the_step_and_its_gradient(device, case, shape, inputs, differentiated, level):
    (experts, rule), make = case, {"device": device}
    # In steps that tie some experts, and leave the others far apart.
    logits = (torch.randint(-24, 24, (*shape, experts), **make) / 8 + level).requires_grad_()
    more = {
        "bias": torch.randn(experts, **make) / 8,
        "padding": (torch.rand(shape, **make) < 0.3).to(torch.int8),
        "given": torch.randint(-1, experts + 1, (*shape, rule.top_k), dtype=torch.int32, **make),
    }
    bias, padding, ids = (x if name in inputs else None for name, x in more.items())
    ours = Routed(*autograd.route((logits, bias, padding, ids), rule, rows=shape[0]))
    if ids is None and logits.numel():
        chosen = torch_router._choose(logits.detach(), ours.scores.detach(), bias, rule)
        counted = slice(None) if padding is None else padding == 0
        if not rule.num_groups or rule.group_top_k < 3:  # longer sums may round otherwise
            assert_same(ours.ids[counted], chosen[counted])
    wide = logits.detach().double().requires_grad_()
    right = torch_router.route(
        wide, None, padding, ours.ids if ids is None else ids, rule, shape[0]
    )
    count = 7 if rule.tallies else 3
    close(ours[:count], right[:count], check_dtype=False, rtol=1e-4, atol=1e-5)

    names = [name for name in sorted(differentiated) if getattr(right, name) is not None]
    grads = [torch.randn_like(getattr(ours, name)) for name in names]
    if names:
        (found,) = torch.autograd.grad([getattr(ours, name) for name in names], logits, grads)
        (expected,) = torch.autograd.grad([getattr(right, name) for name in names], wide, grads)
        close(found, expected.float(), rtol=1e-3, atol=1e-4 * (1 - level / 10))


@each_device
@pytest.mark.parametrize(
    "options", [{}, {"selection_bias": True, "num_groups": 4, "top_groups": 2}]
)
def test_a_token_that_is_not_finite_still_gets_experts_and_reaches_no_other(device, options):
    router = nn.Router(16, 32, 4, device=device, dtype=BF16, **options)
    x = torch.randn(40, 16, device=device, dtype=BF16)
    expected = router(x)
    x[3], x[4, 0] = math.nan, math.inf
    found, rest = router(x), [i for i in range(40) if i not in (3, 4)]
    assert_same([each[rest] for each in found], [each[rest] for each in expected])
    for ids in found.expert_ids[3:5].tolist():
        assert len(set(ids) & set(range(32))) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("experts", [6, 128, 512])
def test_a_tokens_routing_has_the_same_bits_in_any_batch(dtype, experts):
    router = nn.Router(2048, experts, 4, device="cuda", dtype=dtype)
    x = torch.randn(3000, 2048, device="cuda", dtype=dtype)
    whole = router(x)
    close(whole.logits, (x.double() @ router.weight.double().T).float(), rtol=1e-4, atol=1e-4)
    for part in (slice(5, 6), slice(17, 40), slice(900, 1500)):
        assert_same(list(router(x[part])), [each[part] for each in whole])


@pytest.mark.gpu
def test_the_block_and_its_losses_replay_from_a_graph(steps):
    layer = nn.MoE(64, 32, 16, 2, device="cuda", dtype=BF16)
    x = torch.randn(500, 64, device="cuda", dtype=BF16, requires_grad=True)

    def run():
        y, aux = layer(x, return_aux=True)
        loss = y.sum() + aux.load_balancing_loss + aux.z_loss
        return [
            y.detach(),
            aux.tokens_per_expert,
            *torch.autograd.grad(loss, [x, *layer.parameters()]),
        ]

    graph, results = capture(run)
    assert {"route", "route_gradient"} <= set(steps)
    x.data.normal_()
    graph.replay()
    with no_synchronisation():
        expected = run()
    assert_same(results, expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_every_kind_of_derivative(score):
    layer = nn.MoE(5, 4, 6, 2, score=score, dtype=FP64)
    x = torch.randn(4, 5, dtype=FP64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x, return_aux=True)[1][:2], x)
    assert torch.autograd.gradcheck(lambda x: layer.gate(x)[1:], x, check_forward_ad=True)
    close(torch.vmap(lambda x: layer.gate(x).expert_weights)(x), layer.gate(x).expert_weights)


def test_the_losses_follow_a_hook_that_changes_the_routing():
    layer, x = nn.MoE(8, 8, 4, 1), torch.randn(9, 8)
    layer.gate.register_forward_hook(lambda _, __, r: r._replace(expert_ids=0 * r.expert_ids))
    assert layer(x, return_aux=True)[1].tokens_per_expert.tolist() == [9, 0, 0, 0]
