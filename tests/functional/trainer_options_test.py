"""What trainers ask of mlp and moe: their own buffers, recomputing, and SMs left free."""

import threading
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grouped_gemm import gmm, keep_fp8_weights, quantize, reserve_sms
from grouped_gemm.plan._runner import Runner
from layer_support import SIZES, TRACED_GATE, H, assert_near, problem, swiglu
from support import (
    BF16,
    FP32,
    Target,
    assert_same,
    capture,
    each_backend,
    each_device,
    each_kernel,
    gather_everywhere,
    targets,
    with_gradients,
)

CPU = Target(None, "cpu", FP32)
each_kind = pytest.mark.parametrize("kind", ["routed", "sorted", "dense"])
each_activation = pytest.mark.parametrize("activation", ["swiglu", swiglu], ids=["named", "own"])
in_fp8 = targets(("hopper", "cuda", BF16), ("torch", "cpu", BF16))


def backward(run, leaves, grad, **options):
    leaves = [x.detach().requires_grad_() for x in leaves]
    (y := run(*leaves, **options)).backward(grad)
    return y, [x.grad for x in leaves]


@each_backend
@each_kind
@each_activation
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_edge_weight_gradients_are_added_to_the_buffers(target, kind, activation, dtype):
    if dtype == FP32:
        target.require("fp32 output")
    run, leaves = problem(target, kind, biases=dtype == BF16)
    run = partial(run, activation=activation)
    (y, *expected), grad = with_gradients(run, leaves)
    starts = [torch.randn_like(w, dtype=dtype) for w in leaves[2:4]]
    buffers = [starts[0].clone(), starts[1].mT.contiguous().mT]
    for _ in range(2):
        found, grads = backward(run, leaves, grad, grad_buffers=buffers)
    assert grads[2:4] == [None, None]
    assert_near([found, grads[0], *grads[4:]], [y, expected[0], *expected[4:]])
    assert_near(buffers, [x + 2 * g.float() for x, g in zip(starts, expected[2:4], strict=True)])
    if kind == "sorted":  # whose second expert is empty
        assert_same([x[1] for x in buffers], [x[1] for x in starts])


@each_backend
@each_kind
@each_activation
@pytest.mark.parametrize("in_load", [False, True])
def test_a_function_may_make_its_buffer_or_delay_its_product(
    target, kind, activation, in_load, monkeypatch
):
    gather_everywhere(monkeypatch, in_load)
    run, leaves = problem(target, kind)
    run = partial(run, activation=activation)
    expected, grad = with_gradients(run, leaves)
    waiting, late = [], torch.full_like(leaves[2], torch.nan)

    def now(add):
        add(buffer := torch.zeros_like(leaves[3]))
        return buffer

    grads = backward(run, leaves, grad, grad_buffers=(waiting.append, now))[1]
    assert grads[2] is None
    waiting.pop()(late, accumulate=False)
    assert_near([grads[0], late, grads[3]], [expected[1], *expected[3:]])
    grads = backward(run, leaves, grad, grad_buffers=(None, now))[1]
    assert_near(grads[2:], expected[3:])


def test_no_gradient_tensor_is_made_and_a_delayed_product_waits():
    run, leaves = problem(CPU, "routed")
    waiting, counts = [], []
    for options in ({}, {"grad_buffers": [waiting.append] * 2}):
        with FlopCounterMode(display=False) as counter:
            backward(run, leaves, torch.ones(134, H), **options)
        counts.append(counter.get_total_flops())
    with FlopCounterMode(display=False) as counter:
        for add, weight in zip(waiting, leaves[:1:-1], strict=True):
            add(torch.zeros_like(weight))
    assert 3 * counter.get_total_flops() == counts[0] == 1.5 * counts[1]


def test_a_delayed_product_refuses_rows_that_have_changed():
    run, leaves = problem(CPU, "sorted")
    waiting = []
    backward(run, leaves, torch.ones(134, H), grad_buffers=(waiting.append, None))
    leaves[0].zero_()
    with pytest.raises(RuntimeError, match="changed in place after the backward pass"):
        waiting[0](torch.zeros_like(leaves[2]))


@each_backend
@pytest.mark.parametrize("kind", ["sorted", "dense"])
@each_activation
@pytest.mark.parametrize("biases", [False, True])
def test_edge_rows_land_in_the_callers_buffers(target, kind, activation, biases):
    run, leaves = problem(target, kind, biases)
    run = partial(run, activation=activation)
    expected, grad = with_gradients(run, leaves)
    out, grad_out = torch.full((2, *leaves[0].shape), torch.nan).to(leaves[0])
    for _ in range(2):  # the buffers keep nothing of the first graph
        inputs = [x.detach().requires_grad_() for x in leaves]
        y = run(*inputs, out=out, input_grad_out=grad_out)
        grads = torch.autograd.grad(y, inputs, grad, materialize_grads=True)
        assert (y.data_ptr(), grads[0].data_ptr()) == (out.data_ptr(), grad_out.data_ptr())
        assert_near([out, grad_out, *grads[1:]], expected)
    with torch.no_grad():
        assert_near([run(*leaves, out=out.zero_()), out], expected[:1] * 2)


@each_backend
@pytest.mark.parametrize("buffered", [False, True])
def test_the_inputs_gradient_may_take_the_inputs_place(target, buffered):
    run, leaves = problem(target, "sorted")
    expected, grad = with_gradients(run, leaves)
    buffer = torch.zeros_like(leaves[2]) if buffered else None
    options = {"input_grad_out": leaves[0], "grad_buffers": (buffer, None)}
    grads = backward(run, leaves, grad, **options)[1]
    assert_near([leaves[0], buffer if buffered else grads[2]], expected[1:4:2])


@each_device
@each_activation
@pytest.mark.parametrize("way", ["leaf", "view", "sum", "product"])
def test_a_leaf_never_keeps_the_buffer_as_its_gradient(device, activation, way):
    run, (x, *rest) = problem(Target(None, device, FP32), "sorted")
    buffer, seen = torch.empty_like(x), []
    make = {"view": lambda x: x.view(x.shape), "sum": lambda x: (x + 0).T.T, "product": torch.neg}
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    for leaf, options in zip(leaves, ({}, {"input_grad_out": buffer}), strict=True):
        for factor in (1, 3):
            rows = make.get(way, lambda x: x)(leaf)
            rows.register_hook(lambda grad: seen.append(grad.data_ptr()))
            (run(rows, *rest, activation=activation, **options).sum() * factor).backward()
    buffer.zero_()
    torch.testing.assert_close(leaves[1].grad, leaves[0].grad)
    assert way == "leaf" or seen[-1] == buffer.data_ptr()  # what made the rows reads it in place


@each_activation
def test_calls_share_a_buffer_only_one_after_the_other(activation):
    run, (x, *rest) = problem(CPU, "sorted")
    run, buffer = partial(run, activation=activation), torch.empty_like(x)

    def in_turn(x, **options):
        return run(2 * run(2 * x, *rest, **options), *rest, **options)

    def side_by_side(x, **options):
        return sum(run(rows, *rest, **options) for rows in [2 * x, 3 * x])

    expected, grad = with_gradients(in_turn, [x])
    with pytest.raises(RuntimeError, match="input_grad_out still holds another call's gradient"):
        with_gradients(partial(side_by_side, input_grad_out=buffer), [x])
    found = with_gradients(partial(in_turn, input_grad_out=buffer), [x], grad)[0]
    torch.testing.assert_close(found, expected)


@each_backend
@pytest.mark.parametrize("kind", ["routed", "sorted"])
def test_edge_no_rows(target, kind):
    run, leaves = problem(target, kind, rows=0)
    up, down = torch.ones_like(leaves[2]), torch.ones_like(leaves[3])
    buffers = up, lambda add: add(down, accumulate=False)
    backward(run, leaves, leaves[0], grad_buffers=buffers, recompute=True)
    assert (up == 1).all()
    assert not down.any()


@each_backend
@each_kind
@each_activation
@pytest.mark.parametrize("biases", [False, True])
def test_edge_recomputing_keeps_only_the_input(target, kind, activation, biases):
    run, leaves = problem(target, kind, biases)
    expected, grad = with_gradients(partial(run, activation=activation), leaves)
    saved, given = [], {x.untyped_storage().data_ptr() for x in leaves}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = with_gradients(partial(run, activation=activation, recompute=True), leaves, grad)[0]
    assert_near(found, expected)
    kept = sum(x.nbytes for x in saved if x.untyped_storage().data_ptr() not in given)
    assert kept <= 134 * 2 * 16


@each_device
@each_kind
def test_recomputing_draws_the_same_dropout(device, kind):
    run, leaves = problem(Target(None, device, FP32), kind)
    run, results = partial(run, activation=lambda x: torch.dropout(swiglu(x), 0.5, True)), []
    for recompute in (False, True):
        torch.manual_seed(1)
        results.append(with_gradients(partial(run, recompute=recompute), leaves, leaves[0])[0])
    torch.testing.assert_close(*results)


@each_kind
@each_activation
@pytest.mark.parametrize("changed", [0, 2, 3])
def test_recomputing_refuses_inputs_that_have_changed(kind, activation, changed):
    run, leaves = problem(CPU, kind)
    inputs = [x.requires_grad_().clone() for x in leaves]
    y = run(*inputs, activation=activation, recompute=True)
    inputs[changed] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_recomputing_reruns_only_the_up_product():
    run, leaves = problem(CPU, "sorted")
    counts = []
    for recompute in (False, True):
        with FlopCounterMode(display=False) as counter:
            with_gradients(partial(run, recompute=recompute), leaves)
        counts.append(counter.get_total_flops())
    assert counts[1] - counts[0] == 2 * 134 * leaves[2][0].numel()


@pytest.mark.parametrize("kind", ["routed", "dense"])
def test_recomputing_compiles_and_has_a_second_derivative(kind):
    run, leaves = problem(CPU, kind)
    run = partial(run, activation=TRACED_GATE)
    expected, grad = with_gradients(run, leaves)
    torch.compiler.reset()
    compiled = torch.compile(partial(run, recompute=True), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, leaves, grad)[0], expected)

    def penalty(recompute, x, *rest):
        y = run(x, *rest, recompute=recompute)
        return torch.autograd.grad(y, x, grad, create_graph=True)[0]

    both = [with_gradients(partial(penalty, x), leaves, grad)[0] for x in (False, True)]
    torch.testing.assert_close(*both)


@in_fp8
@each_kind
def test_all_of_it_in_fp8_with_each_weight_cast_once(target, kind, steps):
    run, leaves = problem(target, kind)
    run = partial(run, precision="fp8")
    expected, grad = with_gradients(run, leaves)
    buffers = [torch.zeros_like(w, dtype=FP32) for w in leaves[2:]]
    leaves = [x.requires_grad_() for x in leaves]
    steps.clear()
    with keep_fp8_weights():
        for _ in range(2):
            run(*leaves, grad_buffers=buffers, recompute=True).backward(grad)
    assert sum(name.endswith("cast_weight") for name in steps) == 4
    assert_near([x / 2 for x in (leaves[0].grad, *buffers)], [expected[1], *expected[3:]])


def test_buffers_work_under_autocast_and_compile():
    run, leaves = problem(CPU, "routed")
    buffers = [torch.zeros_like(w) for w in leaves[2:]]
    torch.compiler.reset()
    with torch.autocast("cpu", BF16):
        expected, grad = with_gradients(run, leaves)
        compiled = torch.compile(run, backend="aot_eager")
        grads = backward(compiled, leaves, grad, grad_buffers=buffers)[1]
    assert not any(x is not None and x.any() for x in grads[2:])
    assert_near(buffers, expected[3:])


@each_kernel
def test_a_graph_adds_to_the_buffers_on_each_replay(target):
    run, leaves = problem(target, "routed")
    expected, grad = with_gradients(run, leaves)
    buffers = [torch.zeros_like(w) for w in leaves[2:]]
    graph, _ = capture(partial(backward, run, leaves, grad, grad_buffers=buffers))
    graph.replay()
    assert_near([x / 2 for x in buffers], expected[3:])


@each_backend
@pytest.mark.parametrize("kind", ["routed", "sorted"])
def test_routing_weights_may_be_fp64(target, kind):
    run, leaves = problem(target, kind)
    expected, grad = with_gradients(run, leaves)
    found = with_gradients(run, [leaves[0], leaves[1].double(), *leaves[2:]], grad)[0]
    assert_same(found, [*expected[:2], expected[2].double(), *expected[3:]])


@pytest.fixture
def reservations(monkeypatch):
    """Of each plan that runs."""
    found, call = [], Runner.__call__

    def recording(self, *arguments):
        found.append(self.plan.spec.reserved_sms)
        return call(self, *arguments)

    monkeypatch.setattr(Runner, "__call__", recording)
    return found


@pytest.mark.parametrize("way", ["layer", "callable", "buffers", "compiled", "gmm"])
def test_a_reservation_holds_for_the_backward_pass_of_its_calls(way, reservations):
    run, leaves = problem(CPU, "routed")
    torch.compiler.reset()
    run = {
        "layer": run,
        "callable": partial(run, activation=swiglu),
        "buffers": partial(run, grad_buffers=[torch.zeros_like(w) for w in leaves[2:]]),
        "compiled": torch.compile(run, fullgraph=True, backend="aot_eager"),
        "gmm": lambda x, w, up, down: gmm(x, down, torch.tensor(SIZES)),
    }[way]
    for count in (16, 0, 8):
        reservations.clear()
        with reserve_sms(99), reserve_sms(count):
            y = run(*(x.requires_grad_() for x in leaves))
        y.sum().backward()
        assert len(reservations) >= 2
        assert set(reservations) == {count}


def test_a_reservation_is_its_own_threads(reservations):
    run, leaves = problem(CPU, "sorted")
    with reserve_sms(16):
        (thread := threading.Thread(target=run, args=leaves)).start()
        thread.join()
    assert reservations == [0]


@each_kernel
@pytest.mark.parametrize("count", [16, 131, 10_000])
def test_a_reservation_changes_no_bit(target, count):
    run, leaves = problem(target, "routed", rows=5000)
    expected, grad = with_gradients(run, leaves)
    with reserve_sms(count):
        assert_same(with_gradients(run, leaves, grad)[0], expected)


def test_refusals():
    run, (x, w, up, down) = problem(CPU, "sorted")
    for options, message in [
        ({"grad_buffers": up}, "grad_buffers is a Tensor; expected a pair"),
        ({"grad_buffers": (down, up)}, r"up's buffer has shape \[4, 72, 40\]"),
        ({"grad_buffers": (None, down.half())}, "down's buffer is torch.float16"),
        ({"grad_buffers": (3, None)}, "up's buffer is a int"),
        ({"grad_buffers": (up[:1].expand_as(up), None)}, "no elements that overlap"),
        ({"out": x}, "out overlaps an input"),
        ({"out": x[1:].clone()}, r"out has shape \[133, 72\]"),
        ({"input_grad_out": x.double()}, "input_grad_out is torch.float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run(x, w, up, down, **options)
    with pytest.raises(ValueError, match="up is quantised"):
        run(x, w, quantize(up, "int8"), down, grad_buffers=(up, None))
    y = run(x.requires_grad_(), w, up, down, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    for count, message in [(-1, "count is -1"), (1.5, "count is 1.5")]:
        with pytest.raises((TypeError, ValueError), match=message), reserve_sms(count):
            pass
