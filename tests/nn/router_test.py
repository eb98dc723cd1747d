"""nn.Router's rules, its losses, and the shared experts, against each rule written out by token."""

import importlib
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from grouped_gemm import Activation, QuantizedWeight, nn
from support import BF16, FP64, assert_same, each_device, with_gradients

SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: F.softplus(x).sqrt(),
}
close = torch.testing.assert_close


def identity_router(experts, top_k, **options):
    """Whose input is its logits."""
    router = nn.Router(experts, experts, top_k, **options)
    router.weight.data = torch.eye(experts).to(router.weight)
    return router


def best(values, count, among=None):
    return sorted(among or range(len(values)), key=lambda i: (-values[i], i))[:count]


@each_device
@given(
    st.sampled_from(list(SCORES)),
    st.sampled_from([(None, None), (1, 1), (4, 2), (3, 1), (12, 5)]),
    st.integers(1, 3),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_the_choice_and_its_weights(device, score, groups, group_top_k, top_k, biased, renormalize):
    options = {"num_groups": groups[0], "top_groups": groups[1], "group_top_k": group_top_k}
    options |= {"score": score, "renormalize": renormalize, "selection_bias": biased, "scale": 2.5}
    router = identity_router(12, top_k, **options, device=device, dtype=FP64)
    bias = router.selection_bias.normal_(std=0.3) if biased else 0
    x = torch.randn(20, 12, dtype=FP64, device=device)
    expected = []
    for merits in (SCORES[score](x) + bias).tolist():
        size = 12 // (groups[0] or 1)
        runs = [sum(sorted(merits[i : i + size])[-group_top_k:]) for i in range(0, 12, size)]
        chosen = best(runs, groups[1])
        expected.append(best(merits, top_k, [i for i in range(12) if i // size in chosen]))
    assert router(x).expert_ids.tolist() == expected

    def reference(x):
        weights = SCORES[score](x).gather(1, torch.tensor(expected, device=device))
        return 2.5 * weights / (weights.sum(1, keepdim=True) if renormalize else 1)

    right, grad = with_gradients(reference, [x])
    close(with_gradients(lambda x: router(x).expert_weights, [x], grad)[0], right)


@each_device
@pytest.mark.parametrize(
    "options", [{}, {"selection_bias": True}, {"num_groups": 8, "top_groups": 2}]
)
def test_ties_go_to_the_lower_expert(device, options):
    x = torch.zeros(2, 64, device=device)
    x[1, [9, 40, 41, 63]] = 1
    ids = identity_router(64, 3, device=device, **options)(x).expert_ids
    assert ids.tolist() == [[0, 1, 2], [9, 40, 41]]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("level", [-300.0, -110.0, -40.0, 30.0, 1e4])
def test_sqrt_softplus_is_right_at_any_logit(renormalize, level):
    layer = nn.MoE(4, 4, 4, 2)
    layer.gate = identity_router(4, 2, score="sqrt_softplus", renormalize=renormalize)
    x = torch.tensor([[0.0, 3, -1, 1]]) + level

    def ours(x):
        balance = layer(x, return_aux=True)[1].load_balancing_loss
        return torch.cat([layer.gate(x).expert_weights[0], balance[None]])

    def reference(x):
        scores = F.softplus(x[0]).sqrt()
        chosen = scores[[1, 3]]
        balance = 2 * chosen.sum() / scores.sum()
        return torch.cat([chosen / (chosen.sum() if renormalize else 1), balance[None]])

    expected, grad = with_gradients(reference, [x.double()])
    close(with_gradients(ours, [x], grad)[0], expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def results(layer, x, **options):
    x = x.detach().requires_grad_()
    y, aux = layer(x, return_aux=True, **options)
    loss = y.square().sum() + aux.load_balancing_loss + aux.z_loss
    return y, aux, torch.autograd.grad(loss, [x, *layer.parameters()])


@each_device
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "shared", [{}, {"shared_intermediate": 24}, {"shared_intermediate": 8, "shared_gate": True}]
)
def test_padding_is_as_if_it_were_not_there(device, score, shared):
    layer = nn.MoE(16, 8, 6, 2, score=score, bias=True, device=device, **shared)
    x, mask = torch.randn(3, 7, 16, device=device), torch.rand(3, 7, device=device) < 0.4
    y, aux, grads = results(layer, x.masked_fill(mask[..., None], math.nan), padding_mask=mask)
    close((y[~mask], aux, (grads[0][~mask], *grads[1:])), results(layer, x[~mask]))
    assert not y[mask].any()
    assert not grads[0][mask].any()
    nothing = results(layer, x, padding_mask=torch.ones_like(mask))
    assert not any(each.any() for each in (nothing[0], *nothing[1], *nothing[2]))


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_recorded_routing_is_replayed_with_todays_weights(renormalize):
    layer = nn.MoE(16, 8, 6, 3, score="sigmoid", renormalize=renormalize)
    x, ids = (
        torch.randn(3, 16),
        torch.tensor([[5, 0, 1], [2, -1, 4], [6, -1, 6]], dtype=torch.int32),
    )
    weights = F.pad(layer.gate(x).scores, (0, 1)).gather(1, ids.long() % 7)
    weights = F.normalize(weights, 1) if renormalize else weights
    close(layer.gate(x, expert_ids=ids).expert_weights, weights)
    y, aux = layer(x, expert_ids=ids, return_aux=True)
    close(y, layer.experts(x, ids, weights))
    assert aux.tokens_per_expert.tolist() == [1, 1, 1, 0, 1, 1]
    with pytest.raises(ValueError, match="expert_ids has 7"):
        layer(x, expert_ids=ids + 1)


def test_the_balance_of_each_sequence():
    layer, x = nn.MoE(16, 8, 6, 2), torch.randn(2, 2, 9, 16)
    mask = torch.rand(2, 2, 9) < 0.3
    mask[1, 1] = True
    run = partial(layer, return_aux=True)
    aux, whole = (run(x, padding_mask=mask, balance_by_sequence=by)[1] for by in (True, False))
    each = [
        run(a[~b])[1].load_balancing_loss
        for a, b in zip(x.flatten(0, 1)[:3], mask.flatten(0, 1), strict=False)
    ]
    close(aux, (sum(each) / 3, *whole[1:]))


def test_the_bias_moves_against_the_load():
    router = nn.Router(4, 4, 1, selection_bias=True, dtype=BF16)
    for _ in range(2):
        router.update_selection_bias(torch.tensor([9, 0, 5, 6]) + 2**40, 0.25)
    assert router.selection_bias.tolist() == [-0.5, 0.5, 0, -0.5]


def test_it_all_compiles_and_is_quantised():
    options = {"num_groups": 3, "top_groups": 2, "scale": 2, "score": "sqrt_softplus"}
    layer = nn.MoE(32, 32, 6, 2, shared_intermediate=64, shared_gate=True, **options)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, mask = torch.randn(2, 9, 32), torch.rand(2, 9) < 0.3
    options = {"padding_mask": mask, "balance_by_sequence": True}
    close(results(compiled, x, **options), results(layer, x, **options))
    before = layer(x)
    close(nn.quantize_module(layer, "int8")(x), before, rtol=0, atol=0.02)
    assert isinstance(layer.shared_experts.down_proj, QuantizedWeight)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
def test_transformers_blocks_load_and_match(family):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts_per_tok": 3}
    if family == "deepseek_v3":
        sizes |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        theirs = module.DeepseekV3MoE(transformers.DeepseekV3Config(**sizes))
        options = {"score": "sigmoid", "selection_bias": True, "scale": 2.5, "num_groups": 4}
        options["top_groups"] = 2
    else:
        sizes |= {"num_experts": 12, "shared_expert_intermediate_size": 16}
        theirs = module.Qwen2MoeSparseMoeBlock(transformers.Qwen2MoeConfig(**sizes))
        options = {"renormalize": False, "shared_gate": True}
    for each in theirs.state_dict().values():
        each.normal_(std=0.3)
    ours = nn.MoE(16, 8, 12, 3, shared_intermediate=16, **options)
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(2, 2, 30, 16)
    found = []
    for layer in (ours, theirs):
        (y := layer(leaf := x.clone().requires_grad_())).backward(grad)
        found.append((y, leaf.grad))
    close(*found)
    grads = {name: parameter.grad for name, parameter in ours.named_parameters()}
    ours.load_state_dict({name: x.grad for name, x in theirs.named_parameters()}, strict=False)
    close(grads, dict(ours.named_parameters()), rtol=1e-4, atol=1e-4)


def test_a_plain_layer_has_the_same_state_and_takes_a_gate_with_no_options():
    layer, x = nn.MoE(8, 8, 4, 2), torch.randn(5, 8)
    assert list(layer.state_dict()) == ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    expected = layer(x, return_aux=True)
    layer.gate = torch.nn.Sequential(layer.gate)
    assert_same(layer(x, return_aux=True), expected)


def test_refusals():
    make, x = partial(nn.MoE, 8, 8, 6, 3), torch.randn(5, 8)
    update = make(selection_bias=True).gate.update_selection_bias
    for call, message in [
        (lambda: make(num_groups=3), "only one of num_groups and top_groups"),
        (lambda: make(num_groups=4, top_groups=2), "num_groups is 4; expected a divisor"),
        (lambda: make(num_groups=0, top_groups=0), "num_groups is 0"),
        (lambda: make(num_groups=3, top_groups=1), "top_groups is 1; expected 2 to 3"),
        (lambda: make(num_groups=3, top_groups=2, group_top_k=0), "group_top_k is 0"),
        (lambda: make(scale=math.nan), "scale is nan"),
        (lambda: make(shared_gate=True), "expected a shared_intermediate"),
        (lambda: make(shared_intermediate=-1), "shared_intermediate is -1"),
        (lambda: make()(x, padding_mask=torch.ones(5)), "padding_mask is torch.float32"),
        (lambda: make()(x, padding_mask=torch.ones(1).bool()), r"padding_mask has shape \[1\]"),
        (lambda: make()(x, expert_ids=torch.ones(5, 2).int()), r"expert_ids has shape \[5, 2\]"),
        (lambda: make()(x[0], return_aux=True, balance_by_sequence=True), "balance_by_sequence"),
        (lambda: make().gate.update_selection_bias(torch.ones(6)), "has no selection_bias"),
        (lambda: update(torch.ones(5)), r"tokens_per_expert has shape \[5\]"),
        (lambda: update(torch.ones(6), -1), "rate is -1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@each_device
@pytest.mark.parametrize("score", SCORES)
def test_a_router_of_one_slot_learns_by_default(device, score):
    layer = nn.MoE(16, 8, 6, 1, score=score, device=device)
    x = torch.randn(30, 16, device=device)
    routing = layer.gate(x)
    close(routing.expert_weights, routing.scores.amax(1, keepdim=True))
    layer(x).square().sum().backward()
    assert layer.gate.weight.grad.norm() > 1e-2
    assert (nn.Router(16, 6, 1, renormalize=True)(x.cpu()).expert_weights == 1).all()
    assert nn.Router(16, 6, 2).renormalize is True


def test_too_many_slots_are_refused_before_anything_is_allocated():
    x = torch.zeros(1, 16).expand(2**29 + 1, 16)
    with pytest.raises(ValueError, match="1073741826 slots at top_k = 2; expected at most"):
        nn.MoE(16, 8, 4096, 2)(x)


@pytest.mark.parametrize("order", ["gate_first", "up_first", "interleaved"])
def test_a_shared_gate_and_up_are_joined_in_the_layers_order(order):
    gate, up, down = torch.nn.Linear(16, 8), torch.nn.Linear(16, 8), torch.nn.Linear(8, 16)
    theirs = torch.nn.ModuleDict({"gate_proj": gate, "up_proj": up, "down_proj": down})
    state, x = theirs.state_dict(prefix="shared_expert."), torch.randn(5, 16)
    make = partial(nn.MoE, 16, 8, 4, 2, bias=True, shared_intermediate=8)
    layer = make(activation=Activation("swiglu", order=order))
    assert not layer.load_state_dict(state, strict=False).unexpected_keys
    close(layer.shared_experts(x), down(F.silu(gate(x)) * up(x)))
    with pytest.raises(ValueError, match="a callable, whose order is unknown"):
        make(activation=F.glu, gated=True).load_state_dict(state, strict=False)
