"""What the layer fuses, keeps and skips. layer_test.py holds it to the common contract."""

import copy
import ctypes
import math
from functools import partial

import pytest
import torch

from grouped_gemm import Activation, autograd, mlp, moe, nn, plan, quant, quantize
from grouped_gemm.backends import hopper
from grouped_gemm.functional import adapted_moe
from grouped_gemm.steps import Layer, derivative, parts
from layer_support import ACTIVATIONS, E, keywords, reference_moe, routed, routing, swiglu, weights
from support import (
    FP16,
    Target,
    assert_matches,
    assert_same,
    capture,
    each_backend,
    each_backend_and_type,
    gather_everywhere,
    on_hopper,
    on_hopper_in_both_types,
    opcheck,
    reference_gmm,
    set_rule,
    targets,
    with_gradients,
)

NAMED = [entry for entry in ACTIVATIONS if isinstance(entry[0], str | Activation)]
each_gathering = pytest.mark.parametrize("in_load", [False, True])


def requested():
    """The allocator may hand out larger blocks."""
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def transposed(weight):
    return weight.mT.contiguous().mT


@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
def test_the_cxx_activation_is_the_python_one(host_code, activation, meaning, ratio):
    named = Activation(activation) if isinstance(activation, str) else activation
    special = torch.tensor([0, 1.5, -1.5, 100, -100])
    x, up = (torch.cat([3 * torch.randn(200), special]) for _ in range(2))
    x = torch.cat([x, torch.tensor([math.nan])])
    up = torch.cat([up, torch.ones(1)])
    actual = torch.empty(3, len(x))
    function, gate, *numbers = parts(named).values()
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in (x, up, actual))
    numbers = map(ctypes.c_float, numbers)
    host_code.activate(function.encode(), gate.encode(), *numbers, len(x), *pointers)

    def python(x, up):
        pair = [up, x] if named.order == "up_first" else [x, up]
        return named(torch.stack(pair, -1))[:, 0]

    # At the limit itself we pass the gradient on, which torch's clamp does only up to 2.13.
    inside = [t.double() * (1 - 1e-12) for t in (x, up)]
    expected, _ = with_gradients(python, inside, torch.ones_like(x))
    count = 3 if named.gated else 2
    torch.testing.assert_close(
        actual[:count, :-1], torch.stack(expected)[:count, :-1].float(), rtol=1e-4, atol=1e-5
    )
    assert actual[0, -1].isnan()


@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
@pytest.mark.parametrize("differentiable", [False, True])
def test_the_written_derivative_is_autograds(activation, meaning, ratio, differentiable):
    named = Activation(activation) if isinstance(activation, str) else activation
    pre = 2 * torch.randn(30, 10, dtype=torch.float64)
    (_, expected), grad = with_gradients(meaning, [pre])
    with torch.set_grad_enabled(differentiable):
        torch.testing.assert_close(derivative(named, pre, grad), expected)


@on_hopper
@each_gathering
@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
def test_edge_each_activation(target, activation, meaning, ratio, in_load, monkeypatch, steps):
    gather_everywhere(monkeypatch, in_load)
    ids, w = routing(target, 300, 3)
    parameters = weights(target, ratio, hidden=136, intermediate=200)
    assert_matches(
        routed(target, ids, activation=activation),
        lambda x, *rest: reference_moe(x, ids, *rest, activation=meaning),
        [target.randn(300, 136), w, *parameters[:3]],
    )
    assert {"hopper.activate", "hopper.differentiate"} <= set(steps)


@targets(("cutlass", "cuda", torch.bfloat16), ("cutlass", "cuda", FP16))
@pytest.mark.parametrize("intermediate", [264, 133])
@pytest.mark.parametrize(("activation", "meaning", "ratio"), NAMED)
def test_edge_the_step_kernels(target, activation, meaning, ratio, intermediate, steps):
    ids, w = routing(target, 150, 3)
    assert_matches(
        routed(target, ids, activation=activation),
        lambda x, *rest: reference_moe(x, ids, *rest, activation=meaning),
        [target.randn(150, 72), w, *weights(target, ratio, intermediate=intermediate)[:3]],
    )
    assert {"activate", "differentiate"} <= set(steps)


@targets(
    *((name, "cuda", dtype) for name in ("hopper", "cutlass") for dtype in (torch.bfloat16, FP16))
)
@each_gathering
@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(1, 64, 8), (1500, 584, 328)])
def test_edge_shapes_and_layouts(
    target, in_load, layout, tokens, hidden, intermediate, monkeypatch
):
    gather_everywhere(monkeypatch, in_load)
    ids, w = routing(target, tokens, 4)
    up, down = map(layout, weights(target, hidden=hidden, intermediate=intermediate)[:2])
    inputs = [target.randn(tokens, hidden + 8)[:, 8:], w, up, down]
    if tokens > 1:  # a handful of values is too few to compare errors on
        assert_matches(routed(target, ids), lambda x, *rest: reference_moe(x, ids, *rest), inputs)
    actual, grad = with_gradients(routed(target, ids), inputs)
    composed, _ = with_gradients(routed(target, ids, activation=swiglu), inputs, grad)
    for ours, theirs in zip(actual, composed, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03 * theirs.abs().max().item())
    assert [x.stride() for x in actual[3:]] == [up.stride(), down.stride()]


@on_hopper
def test_mlp_at_every_tile_width_with_row_weights(target):
    sizes = [*range(1, 290, 29), 0, 1000]
    rows = sum(sizes) + 40

    def ours(x, w, *rest):
        return mlp(x, batch_sizes=target.sizes(sizes), row_weights=w, **keywords(target, *rest))

    def reference(x, w, up, down):
        hidden = swiglu(reference_gmm(x, up, sizes, "trans_b"))
        return reference_gmm(hidden, down, sizes, "trans_b") * w[:, None]

    parameters = weights(target, experts=(len(sizes),), hidden=264, intermediate=136)[:2]
    assert_matches(ours, reference, [target.randn(rows, 264), target.randn(rows), *parameters])


@targets(("hopper", "cuda", torch.bfloat16), ("cutlass", "cuda", torch.bfloat16))
@pytest.mark.parametrize("hidden", [1024, 2312])
def test_gathering_in_the_load_gives_a_passes_bits_on_a_full_gpu(target, hidden, monkeypatch):
    ids = torch.randint(64, (8192, 4), device="cuda")
    parameters = weights(target, experts=(64,), hidden=hidden, intermediate=256)[:2]
    inputs = [target.randn(8192, hidden), torch.rand(8192, 4, device="cuda"), *parameters]
    gather_everywhere(monkeypatch, False)
    expected, grad = with_gradients(routed(target, ids), inputs)
    gather_everywhere(monkeypatch, True)
    for _ in range(20):
        assert all(map(torch.equal, with_gradients(routed(target, ids), inputs, grad)[0], expected))


@each_backend
@pytest.mark.parametrize(("needed", "products"), list(enumerate([2, 2, 2, 1, 2, 1])))
def test_frozen_inputs_skip_their_products(target, needed, products, steps):
    """A bias's gradient is a product, and so is its share of the routing weights'."""
    ids, w = routing(target, 100, 2)
    inputs = [target.randn(100, 72), w, *weights(target)]
    (_, *expected), grad = with_gradients(routed(target, ids), inputs)
    inputs[needed].requires_grad_()
    out = routed(target, ids)(*inputs)
    steps.clear()
    out.backward(grad)
    assert (
        sum(
            name.endswith((".product", ".differentiate", "loop", ".find_ends"))
            for name in steps
            if name != "torch.differentiate"
        )
        == products
    )
    scale = expected[needed].abs().max().item()
    torch.testing.assert_close(inputs[needed].grad, expected[needed], rtol=0, atol=0.02 * scale)


@each_backend
@pytest.mark.parametrize("format", [None, "int4"])
def test_keeps_only_the_pre_activation_and_the_routing(target, format):
    if format and target.backend in ("grouped_mm", "blaslt"):
        pytest.skip(f"{target.backend} takes no QuantizedWeight")
    (ids, w), x = routing(target, 512, 4), target.randn(512, 512)
    parameters = weights(target, hidden=512, intermediate=256)[:2]
    parameters = [quantize(p, format) if format else p.requires_grad_() for p in parameters]
    given, saved = [x.requires_grad_(), w.requires_grad_(), *parameters], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        routed(target, ids)(*given)
    inputs = {id(t) for p in given for t in quant.as_arguments(p)[0]}
    kept = sum(t.untyped_storage().nbytes() for t in saved if id(t) not in inputs)
    assert 1 <= kept / (512 * 4 * 512 * 2) <= 1.05

    if target.device == "cuda":
        before = requested()
        out = routed(target, ids)(*given)
        assert requested() - before - out.nbytes <= kept + 2048
        before = requested()
        with torch.no_grad():
            bare = routed(target, ids)(*given)
        assert requested() - before == bare.nbytes


@each_backend
@pytest.mark.parametrize("activation", ["swiglu", "gelu", NAMED[-1][0]])
@pytest.mark.parametrize("watcher", [None, "profiler", "default device"])
def test_the_pre_activation_is_overwritten_only_in_the_last_backward_pass(
    target, activation, watcher, request
):
    if watcher:
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        scope = profiler if watcher == "profiler" else torch.device(target.device)
        scope.__enter__()
        request.addfinalizer(lambda: scope.__exit__(None, None, None))
    (ids, w), ratio = routing(target, 900, 3), 1 if activation == "gelu" else 2
    leaves = [target.randn(900, 72), w, *weights(target, ratio, intermediate=200)]
    leaves, saved = [x.requires_grad_() for x in leaves], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = routed(target, ids, activation=activation)(*leaves)
    (pre,) = [x for x in saved if x.shape == (2700, 200 * ratio)]
    before, grad = pre.clone(), torch.randn_like(out)
    first = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    assert torch.equal(pre, before)
    assert_same(torch.autograd.grad(out, leaves, grad), first)
    assert not torch.equal(pre, before)


@targets(
    *((name, "cuda", FP16) for name in ("hopper", "cutlass", "blaslt")), ("torch", "cpu", FP16)
)
@pytest.mark.parametrize("activation", ["relu", torch.relu])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_routing_weight_brings_an_fp16_output_into_range(target, activation, biased, format):
    if format and target.backend == "blaslt":
        pytest.skip("blaslt takes no QuantizedWeight")
    x, up, down = (target.randn(*shape).fill_(4) for shape in ((6, 32), (2, 64, 32), (2, 32, 64)))
    up, down = (quantize(w, format) if format else w for w in (up, down))
    bias = torch.full_like(x[:2], 1024) if biased else None
    options = {"down_bias": bias, "activation": activation, "backend": target.backend}
    w = torch.full((6, 1), 1 / 64, device=target.device)
    expected = torch.full_like(x, (2**17 + 1024 * biased) / 64)
    for y in (
        moe(x, torch.ones_like(w).long(), w, up, down, **options),
        mlp(x, up, down, target.sizes([2, 4]), row_weights=w[:, 0], **options),
    ):
        torch.testing.assert_close(y, expected, rtol=0.02 if format else 0, atol=0)


@each_backend_and_type
@pytest.mark.parametrize("index", range(4))
def test_moe_has_a_second_derivative(target, index):
    ids, w = routing(target, 60, 2)

    def gradient(function):
        def result(*inputs):
            *leaves, grad = inputs
            return torch.autograd.grad(function(*leaves), leaves[index], grad, create_graph=True)[0]

        return result

    inputs = [target.randn(60, 72), w.to(target.dtype), *weights(target)[:2], target.randn(60, 72)]
    actual, grad = with_gradients(gradient(routed(target, ids)), inputs)
    reference = gradient(lambda x, *rest: reference_moe(x, ids, *rest))
    exact, _ = with_gradients(reference, [x.double() for x in inputs], grad)
    for ours, right in zip(actual, exact, strict=True):
        assert (ours - right).norm() <= 8 * max(torch.finfo(target.dtype).eps, 1e-7) * right.norm()


@each_backend_and_type
@pytest.mark.parametrize("rank", [8, 3])
@pytest.mark.parametrize("activation", ["swiglu", swiglu])
@pytest.mark.parametrize(("format", "slices"), [(None, False), ("mxfp4", False), ("int4", True)])
def test_adapters(target, rank, activation, format, slices, monkeypatch):
    if slices:
        set_rule(monkeypatch, "SLICE_BYTES", 1)
    is_wide = target.backend == "cutlass" and target.dtype == torch.float32
    if format and (is_wide or target.backend in ("grouped_mm", "blaslt")):
        pytest.skip(f"{target.backend} takes no QuantizedWeight in {target.dtype}")
    monkeypatch.setenv("GROUPED_GEMM_BACKEND", target.backend)
    (ids, w), (up, down, *biases) = routing(target, 150, 3), weights(target)
    up, down = (quantize(x, format) if format else x for x in (up, down))
    shapes = [(rank, 72), (80, rank), (rank, 40), (72, rank)]
    factors = [target.randn(E, *shape, scale=shape[1] ** -0.5 / 2) for shape in shapes]

    def ours(x, w, *rest):
        layer = Layer(x, up, down, *(rest[4:] or [None] * 2), w, *rest[:4], ids)
        return adapted_moe(layer, activation, None)

    def reference(x, w, up_a, up_b, down_a, down_b, *biases):
        plain = [p.dequantize(x.dtype) if format else p.to(x.dtype) for p in (up, down)]
        each = x.expand(E, -1, -1)
        up_bias, down_bias = (bias[:, None] for bias in biases) if biases else (0, 0)
        hidden = swiglu(each @ plain[0].mT + up_bias + each @ up_a.mT @ up_b.mT)
        outputs = hidden @ plain[1].mT + down_bias + hidden @ down_a.mT @ down_b.mT
        shares = (w[..., None] * (ids[..., None] == torch.arange(E, device=x.device))).sum(1)
        return (outputs * shares.T[..., None]).sum(0)

    inputs = [target.randn(150, 72), w.to(target.dtype), *factors, *biases]
    assert_matches(ours, reference, inputs)
    (_, *expected), grad = with_gradients(ours, inputs)
    for index in range(2, 6):  # each by itself
        leaves = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
        ours(*leaves).backward(grad)
        assert (leaves[index].grad - expected[index]).norm() <= 0.01 * expected[index].norm()


@on_hopper_in_both_types
@pytest.mark.parametrize(
    ("format", "precision"),
    [(None, None), ("int4", None), ("nvfp4", None), (None, "fp8")],
)
@pytest.mark.parametrize(("rank", "tokens"), [(1, 200), (4, 700), (24, 90), (64, 333)])
@pytest.mark.parametrize("turned", [False, True])
def test_an_adapter_as_a_stage_of_the_product(
    target, format, precision, rank, tokens, turned, monkeypatch, steps
):
    (ids, w), (up, down, *biases) = (
        routing(target, tokens, 3),
        weights(target, hidden=328, intermediate=176),
    )
    up, down = (transposed(x) if turned else x for x in (up, down))
    up, down = (quantize(x, format) if format else x for x in (up, down))
    shapes = [(rank, 328), (352, rank), (rank, 176), (328, rank)]
    factors = [target.randn(E, *shape, scale=shape[1] ** -0.5) for shape in shapes]
    inputs = [target.randn(tokens, 328), w, *factors, *biases[: 2 * turned]]

    def layer(x, w, *rest):
        own = Layer(x, up, down, *(rest[4:] or [None] * 2), w, *rest[:4], ids)
        return adapted_moe(own, "swiglu", precision, "hopper")

    results, grad = with_gradients(layer, inputs)
    assert not {"activate", "differentiate"} & {*steps}
    monkeypatch.setattr(hopper, "MOST_RANK", 0)
    plan.clear()
    for result, expected in zip(results, with_gradients(layer, inputs, grad)[0], strict=True):
        errors = (result - expected).float().norm(dim=-1)
        assert errors.max() < (0.1 if precision else 0.02) * expected.float().norm(dim=-1).max()
    assert {"activate", "differentiate"} <= {*steps}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "precision"), [(None, None), ("int4", None), ("fp8", "fp8")])
@pytest.mark.parametrize("tokens", [1, 9, 300, 1100])
@pytest.mark.parametrize(("rank", "kept_in"), [(16, torch.float32), (21, None), (3, torch.float64)])
@pytest.mark.parametrize(
    ("dtype", "which"), [(torch.bfloat16, (0, 1)), (torch.float16, (0,)), (torch.float16, (1,))]
)
def test_adapters_as_peft_keeps_them(
    device, format, precision, tokens, rank, kept_in, dtype, which, steps
):
    target = Target(None, device, dtype)
    (ids, w), (up, down, *biases) = (
        routing(target, tokens, 2),
        weights(target, hidden=136, intermediate=1056),
    )
    ids[0, 0], factors = 1, [None] * 4
    for index in which:
        n, k = (up, down)[index].shape[1:]
        a, b = target.randn(E, rank, k, scale=k**-0.5), target.randn(n, rank, E, scale=rank**-0.5)
        factors[2 * index : 2 * index + 2] = (
            a.to(kept_in or dtype),
            b.to(kept_in or dtype).permute(2, 0, 1),
        )
    stacks = [quantize(x, format) if format else x for x in (up, down)]
    layer = Layer(target.randn(tokens, 136), *stacks, *biases, w, *factors, ids)
    run = partial(adapted_moe, layer, "swiglu", precision, adapter_scales=(0.5, 2.0))
    expected = run().float()
    steps.clear()
    with torch.no_grad():
        assert (run() - expected).norm() < (0.05 if precision else 0.01) * expected.norm()
    by_slot = device == "cuda" and tokens <= 1024 and kept_in != torch.float64
    assert steps.count("adapt") == by_slot * len(which)


@each_backend
@pytest.mark.parametrize("kind", ["routed", "sorted", "dense"])
def test_opcheck(target, kind):
    ids, w = routing(target, 30, 2)
    up, down, *biases = weights(target, experts=() if kind == "dense" else (E,))
    leaves = [target.randn(30, 72), transposed(up), down, *(biases or [None] * 2)]
    leaves += {"routed": [w], "sorted": [w[:, 0].clone()], "dense": [None]}[kind]
    sizes = target.sizes([9, 0, 1, 20]) if kind == "sorted" else None
    tensors = [x if x is None else x.requires_grad_() for x in leaves]
    activation = Activation("swiglu", order="interleaved", alpha=1.702, limit=7, up_offset=1)
    tensors += [*[None] * 11, ids if kind == "routed" else None, sizes, None]
    opcheck(autograd.layer, tensors, activation=activation, backend=target.backend)


@on_hopper
def test_a_training_step_replays_from_a_graph_with_new_routing(target):
    layer = nn.MoE(64, 32, 8, 2, device="cuda", dtype=target.dtype)
    x = target.randn(500, 64)

    def stepper(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            y, aux = module(x, return_aux=True)
            (y.float().square().sum() / 50 + aux.load_balancing_loss).backward()
            optimizer.step()
            return aux.tokens_per_expert

        return step

    graph, load = capture(stepper(layer))
    twin, loads = copy.deepcopy(layer), set()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(load, stepper(twin)())
        assert_same(layer.state_dict(), twin.state_dict())
        loads.add(tuple(load.tolist()))
    assert len(loads) == 3
