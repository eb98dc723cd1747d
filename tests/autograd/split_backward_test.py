"""A backward pass in two halves, as zero-bubble pipelines run it: x's gradient, then the rest."""

from functools import partial

import pytest
import torch
from torch.autograd import grad as gradients
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

from grouped_gemm import gmm, nn
from layer_support import SIZES, H, assert_near, problem, swiglu
from support import FP32, Target, capture, each_backend, each_kernel, with_gradients

CPU = Target(None, "cpu", FP32)
each_kind = pytest.mark.parametrize("kind", ["routed", "sorted", "dense"])


def in_halves(run, leaves, grad, between=lambda: None):
    leaves = [x.detach().requires_grad_() for x in leaves]
    y = run(*leaves)
    first = gradients(y, leaves[:2], grad, retain_graph=True, materialize_grads=True)
    between()
    return [y.detach(), *first, *gradients(y, leaves[2:], grad, materialize_grads=True)]


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@each_backend
@each_kind
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"activation": swiglu}])
@pytest.mark.parametrize("biases", [False, True])
def test_the_halves_give_the_whole(target, kind, options, biases):
    run, leaves = problem(target, kind, biases)
    expected, grad = with_gradients(run := partial(run, **options), leaves)
    assert_near(in_halves(run, leaves, grad), expected)


@each_kind
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"precision": "fp8"}], ids=str)
def test_each_product_runs_once(kind, options):
    run, leaves = problem(CPU, kind, biases=True)
    arguments = partial(run, **options), leaves, torch.randn_like(leaves[0])
    assert flops(in_halves, *arguments) == flops(with_gradients, *arguments)


def test_each_product_of_gmm_runs_once():
    leaves = [torch.randn(sum(SIZES), 8), torch.ones(()), torch.randn(len(SIZES), 8, 8)]
    arguments = lambda a, _, b: gmm(a, b, torch.tensor(SIZES)), leaves, leaves[0]
    assert flops(in_halves, *arguments) == flops(with_gradients, *arguments)


@each_backend
@each_kind
@pytest.mark.parametrize("activation", ["swiglu", swiglu])
def test_a_buffer_is_added_to_once_and_in_the_second_half(target, kind, activation):
    run, leaves = problem(target, kind)
    expected, grad = with_gradients(run := partial(run, activation=activation), leaves)
    buffers, early = [torch.zeros_like(w) for w in leaves[2:]], []
    between = lambda: early.extend(bool(x.any()) for x in buffers)  # noqa: E731
    found = in_halves(partial(run, grad_buffers=buffers), leaves, grad, between)
    assert early == [False, False]
    assert_near([*found[:3], *buffers], expected)


def test_the_inputs_gradient_may_take_the_inputs_place():
    run, leaves = problem(CPU, "sorted")
    expected, grad = with_gradients(run, leaves)
    assert_near(in_halves(partial(run, input_grad_out=leaves[0]), leaves, grad), expected)


@each_kind
@pytest.mark.parametrize("in_place", [False, True])
def test_another_gradient_in_the_second_half_is_followed(kind, in_place):
    run, leaves = problem(CPU, kind, biases=True)
    expected, grad = with_gradients(run, leaves)
    y = run(*(x.requires_grad_() for x in leaves))
    gradients(y, leaves[0], first := torch.randn_like(grad), retain_graph=True)
    assert_near(gradients(y, leaves[2:], first.copy_(grad) if in_place else grad), expected[3:])


def test_any_order_of_requests():
    run, leaves = problem(CPU, "routed", biases=True)
    (_, *expected), grad = with_gradients(run, leaves)
    y = run(*(x.requires_grad_() for x in leaves))
    for places in [[0], [2], [2], [0], [3, 1], [5], [2, 4], [0, 2], [3], range(6)]:
        found = gradients(y, [leaves[i] for i in places], grad, retain_graph=True)
        assert_near(found, [expected[i] for i in places])
        for x in found:
            x.zero_()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its stages allow one output for each node")
@pytest.mark.parametrize("activation", ["swiglu", swiglu])
def test_torchs_pipeline_stages(activation):
    options = {"activation": activation, "gated": True, "bias": True, "shared_intermediate": 16}
    model = torch.nn.Sequential(*(nn.MoE(H, 16, 4, 2, **options) for _ in range(2)))
    x, grad = torch.randn(30, H, requires_grad=True), torch.randn(30, H)

    def halves():
        groups = stage_backward_input([model(x.clone()).clone()], [grad], [x], model.parameters())[
            1
        ]
        stage_backward_weight(model.parameters(), groups)

    results = []
    for step in (lambda: model(x).backward(grad), halves):
        x.grad = model.zero_grad()
        results.append([flops(step), x.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results)


@each_kernel
def test_a_graph_holds_both_halves(target):
    run, leaves = problem(target, "routed")
    grad = torch.randn_like(leaves[0])
    graph, replayed = capture(partial(in_halves, run, leaves, grad))
    for x in (leaves[0], grad):
        x.normal_()
    graph.replay()
    assert_near(replayed, with_gradients(run, leaves, grad)[0])
