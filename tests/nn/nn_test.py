"""The modules."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from grouped_gemm import nn
from support import BF16, FP32, FP64, assert_same, each_backend

close = torch.testing.assert_close


def shapes(module):
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def test_names_and_shapes_are_those_of_transformers():
    assert shapes(nn.MoE(8, 6, 4, 2)) == {
        "gate.weight": (4, 8),
        "experts.gate_up_proj": (4, 12, 8),
        "experts.down_proj": (4, 8, 6),
    }
    assert shapes(nn.Experts(8, 6, 4, activation="relu2", bias=True)) == {
        "up_proj": (4, 6, 8),
        "up_proj_bias": (4, 6),
        "down_proj": (4, 8, 6),
        "down_proj_bias": (4, 8),
    }
    assert "gate_up_proj" in shapes(nn.Experts(8, 6, 4, activation=F.glu, gated=True))


def test_initialisation_is_that_of_linear():
    layer, linear = nn.MoE(100, 400, 8, 2, bias=True, dtype=FP64), nn.GroupedLinear(25, 200, 8)
    for name, value in [*layer.named_parameters(), *linear.named_parameters()]:
        bound = 1 / 5 if "." not in name else 1 / 20 if "down" in name else 1 / 10
        assert 0.98 * bound < value.abs().max() <= bound, name
        assert value.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.1), name
    assert {p.dtype for p in layer.parameters()} == {FP64}


def test_grouped_linear():
    layer, x = nn.GroupedLinear(5, 7, 2), torch.randn(6, 5)
    parts = [F.linear(*group) for group in zip(x.split(3), layer.weight, layer.bias, strict=True)]
    close(layer(x, torch.tensor([3, 3])), torch.cat(parts))


def test_moe_token_by_token():
    layer, x = nn.MoE(8, 6, 4, 2), torch.randn(5, 8)
    for token, actual in zip(x, layer(x), strict=True):
        top = (layer.gate.weight @ token).topk(2)
        expected = 0
        for weight, expert in zip(top.values.softmax(0), top.indices, strict=True):
            gate, up = (layer.experts.gate_up_proj[expert] @ token).chunk(2)
            expected += weight * layer.experts.down_proj[expert] @ (F.silu(gate) * up)
        close(actual, expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_selection_bias_steers_the_choice_but_not_the_weights(score, renormalize):
    router = nn.Router(8, 4, 2, score=score, renormalize=renormalize, selection_bias=True)
    router.selection_bias += torch.tensor([0, 10, 0, 20])
    x = torch.randn(5, 8)
    logits = x @ router.weight.T
    expected = (logits.softmax(-1) if score == "softmax" else logits.sigmoid())[:, [3, 1]]
    routing = router(x)
    assert routing.expert_ids.tolist() == [[3, 1]] * 5
    close(routing.expert_weights, F.normalize(expected, p=1) if renormalize else expected)


def test_router_scores_in_fp32_and_keeps_its_bias_so():
    router = nn.Router(64, 4, 2, selection_bias=True)
    router.selection_bias += 1.001
    before = router.selection_bias.clone()
    router.bfloat16()
    assert_same(router.selection_bias, before)
    x = torch.randn(5, 64, dtype=BF16)
    with torch.autocast("cpu"):
        logits = router(x).logits
    close(logits, x.float() @ router.weight.float().T)
    moved = router.to("meta", torch.float16).selection_bias
    assert (moved.device.type, moved.dtype) == ("meta", FP32)


def test_builds_on_meta_and_materialises():
    layer = nn.MoE(8, 6, 4, 2, selection_bias=True, device="meta")
    y, aux = layer(torch.empty(3, 8, device="meta"), return_aux=True)
    assert (y.shape, aux.tokens_per_expert.shape) == ((3, 8), (4,))
    for module in layer.to_empty(device="cpu").children():
        module.reset_parameters()
    assert all(value.isfinite().all() for value in layer.state_dict().values())


def test_aux_by_hand():
    layer = nn.MoE(2, 3, 2, 1)
    layer.gate.weight.data = torch.eye(2)
    # Probabilities (3/4, 1/4) three times, and (1/4, 3/4) once.
    _, aux = layer(torch.tensor([[3.0, 1]] * 3 + [[1, 3]]).log(), return_aux=True)
    assert aux.tokens_per_expert.tolist() == [3, 1]
    assert aux.load_balancing_loss.item() == pytest.approx(2 * (3 / 4 * 5 / 8 + 1 / 4 * 3 / 8))
    assert aux.z_loss.item() == pytest.approx(math.log(4) ** 2)


def test_no_tokens_give_zero_losses_and_gradients():
    layer = nn.MoE(8, 6, 4, 2)
    results = step(layer, layer, torch.randn(0, 8))
    assert not any(value.any() for value in results)


def test_the_gate_is_replaceable():
    class Fixed(torch.nn.Module):
        def forward(self, x):
            ids = torch.tensor([[2, -1], [2, 4]])
            return nn.Routing(ids, torch.ones(2, 2), torch.zeros(2, 4), torch.ones(2, 4))

    layer = nn.MoE(8, 6, 4, 2)
    layer.gate = Fixed()
    _, aux = layer(torch.randn(2, 8), return_aux=True)
    assert aux.tokens_per_expert.tolist() == [0, 0, 2, 0]


def step(function, layer, x):
    x = x.detach().requires_grad_()
    y, aux = function(x, return_aux=True)
    loss = y.float().square().sum() + aux.load_balancing_loss + aux.z_loss
    return [y, *aux, *torch.autograd.grad(loss, [x, *layer.parameters()])]


def make_layer(target):
    options = {"backend": target.backend, "device": target.device, "dtype": target.dtype}
    return nn.MoE(32, 24, 5, 2, bias=True, selection_bias=True, **options)


@each_backend
def test_checkpointing_and_copying_keep_results_and_aux(target):
    layer, x = make_layer(target), target.randn(2, 19, 32)
    twin = copy.deepcopy(layer)
    actual = step(lambda *a, **k: checkpoint(twin, *a, use_reentrant=False, **k), twin, x)
    assert_same(actual, step(layer, layer, x))


@each_backend
def test_compiles_as_one_graph_with_aux(target):
    layer = make_layer(target)
    torch.compiler.reset()
    # Inductor's own kernels take long to build, so it runs once per device.
    compiler = "inductor" if target.backend == "hopper" or target.device == "cpu" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for index, tokens in enumerate([19, 50]):
        x = target.randn(tokens, 32)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            results = step(compiled, layer, x)
        for actual, expected in zip(results, step(layer, layer, x), strict=True):
            close(actual, expected, rtol=0, atol=0.03 * expected.abs().max().item())


def router_at(level, **options):
    """Its logits are `level` plus a spread, and x."""
    router, x = nn.Router(17, 16, 8, **options), torch.randn(5, 17)
    with torch.no_grad():
        router.weight.copy_(torch.cat([torch.eye(16), torch.full((16, 1), level)], 1))
        x[:, 16] = 1
    return router, x


@pytest.mark.parametrize("selection_bias", [False, True])
@pytest.mark.parametrize("level", [-500, -100, -50, -41, -20, 0, 30])
def test_the_sigmoid_router_at_any_level(level, selection_bias):
    layer = nn.MoE(17, 8, 16, 8)
    layer.gate, x = router_at(level, score="sigmoid", selection_bias=selection_bias)
    routing, aux = layer.gate(x), layer(x, return_aux=True)[1]
    logits = routing.logits.detach().double().requires_grad_()
    ids, scores = logits.topk(8).indices, logits.sigmoid()
    weights = scores.gather(1, ids) / scores.gather(1, ids).sum(1, True)
    load = ids.flatten().bincount(minlength=16) / 40
    balance = 16 * (load * (scores / scores.sum(1, True)).mean(0)).sum()
    assert_same(routing.expert_ids, ids)
    close([routing.expert_weights, aux.load_balancing_loss], [weights.float(), balance.float()])

    ours = routing.expert_weights[:, 0].sum() + aux.load_balancing_loss
    (grad,) = torch.autograd.grad(ours, layer.gate.weight)
    (exact,) = torch.autograd.grad(weights[:, 0].sum() + balance, logits)
    close(grad, exact.T.float() @ x)


def test_softmax_weights_sum_to_one_when_the_bias_picks_unlikely_experts():
    router, x = router_at(0, selection_bias=True)
    x[:, 0], router.selection_bias[1:] = 200, 2
    close(router(x).expert_weights.sum(1), torch.ones(5))


@pytest.mark.parametrize("mark", [-1, 4])
def test_padding_counts_in_no_loss(mark):
    class Gate(nn.Router):
        def forward(self, x):
            routing = super().forward(x)
            padding = torch.arange(len(x)).unsqueeze(1) >= 10
            return routing._replace(expert_ids=routing.expert_ids.masked_fill(padding, mark))

    layer, x = nn.MoE(8, 6, 4, 2), torch.randn(20, 8)
    layer.gate = Gate(8, 4, 2)
    close(layer(x, return_aux=True)[1], layer(x[:10], return_aux=True)[1])


def test_the_load_does_not_overflow_a_default_type_of_fp16():
    layer, x = nn.MoE(8, 8, 1, 1), torch.randn(70_000, 8)
    torch.set_default_dtype(torch.float16)
    try:
        assert layer(x, return_aux=True)[1].load_balancing_loss.item() == pytest.approx(1)
    finally:
        torch.set_default_dtype(FP32)


def test_an_assigned_selection_bias_is_fp32():
    router = nn.Router(8, 4, 2, selection_bias=True)
    state = {key: torch.ones_like(x, dtype=BF16) for key, x in router.state_dict().items()}
    router.load_state_dict(state, assign=True)
    assert_same(router.selection_bias, torch.ones(4))
