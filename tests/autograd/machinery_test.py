"""gmm under torch's machinery: compilation, autograd, autocast, streams and CUDA graphs."""

import os
import threading
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from grouped_gemm import gmm
from grouped_gemm.autograd import product, product_into
from grouped_gemm.backends import BACKENDS
from support import (
    FP32,
    FP64,
    ROOT,
    Target,
    assert_matches,
    assert_same,
    capture,
    each_backend,
    each_gpu_backend,
    each_kernel,
    each_mode,
    flags,
    no_synchronisation,
    opcheck,
    operands,
    python,
    reference_gmm,
    with_gradients,
)

SIZES = [7, 0, 30]


@each_backend
@pytest.mark.parametrize("trans_a", [False, True])
def test_opcheck(target, trans_a):
    a, b = operands(target, "trans_a" if trans_a else "plain", SIZES, 16, 24)
    bias = None if trans_a else target.randn(3, 24)
    tensors = a, b, bias, target.sizes(SIZES), *[None] * 5
    options = {"trans_a": trans_a, "backend": target.backend}
    out = gmm(a, b, tensors[3], **options)
    opcheck(product_into, (*tensors, out), accumulate=True, **options)
    for x in (a, b) if bias is None else (a, b, bias):
        x.requires_grad_()
    opcheck(product, (*tensors, None), order=(0, 2, 1) if trans_a else None, **options)


@each_backend
def test_compiles_once_for_any_sizes(target):
    def function(sizes, a, b, bias=None):
        y = gmm(a, b, sizes, trans_b=True, bias=bias, backend=target.backend)
        return gmm(a, y, sizes, trans_a=True, backend=target.backend)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (sizes, k, n) in enumerate([(SIZES, 16, 24), ([3, 50, 0, 9], 40, 8)]):
        inputs = [*operands(target, "trans_b", sizes, k, n), target.randn(len(sizes), n)]
        on_device = target.sizes(sizes)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            actual, grad = with_gradients(lambda *x, s=on_device: compiled(s, *x), inputs)
        expected, _ = with_gradients(lambda *x, s=on_device: function(s, *x), inputs, grad)
        assert_same(actual, expected)


@each_backend
def test_inductor_accumulates_into_out(target):
    def function(a, b, sizes, out):
        gmm(a, b, sizes, trans_a=True, out=out, accumulate=True, backend=target.backend)

    arguments = (*operands(target, "trans_a", SIZES, 16, 24), target.sizes(SIZES))
    actual = target.randn(3, 16, 24)
    expected = actual.clone()
    torch.compiler.reset()
    torch.compile(function, fullgraph=True, dynamic=True)(*arguments, actual)
    function(*arguments, expected)
    assert_same(actual, expected)


def test_whatever_watches_the_dispatcher_sees_the_op():
    a, b = operands(Target("torch", "cpu", FP32), "plain", SIZES, 16, 24)
    function, seen = partial(gmm, batch_sizes=torch.tensor(SIZES)), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.append(op)
            return op(*arguments, **options or {})

    with Watcher():
        function(a, b)
    assert seen == [product.op]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(a, b)
    assert "grouped_gemm::product" in [event.name for event in profile.events()]
    assert_same(torch.vmap(function, (0, None))(torch.stack([a, -a]), b)[1], -function(a, b))


@each_backend
def test_tensors_that_are_not_what_their_memory_holds(target):
    a, b = operands(target, "plain", SIZES, 16, 24)
    function = partial(gmm, batch_sizes=target.sizes(SIZES), backend=target.backend)
    assert_same(function(torch._neg_view(a), b), -function(a, b))
    zeros = torch._efficientzerotensor(a.shape, dtype=a.dtype, device=a.device)
    assert not function(zeros, b).any()


@each_mode
def test_meta_tensors(mode):
    meta = Target("torch", "meta", torch.bfloat16)
    inputs = operands(meta, mode, SIZES, 16, 24)
    (out, *grads), _ = with_gradients(lambda *x: gmm(*x, meta.sizes(SIZES), **flags(mode)), inputs)
    assert out.is_meta
    assert out.shape == ((3, 16, 24) if mode == "trans_a" else (37, 24))
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]


@each_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_inference_mode(target, reentrant):
    def function(a, b):
        return gmm(a, b, target.sizes(SIZES), backend=target.backend)

    inputs = [x.requires_grad_() for x in operands(target, "plain", SIZES, 16, 24)]
    (out, *grads), grad = with_gradients(function, inputs)
    checkpoint(function, *inputs, use_reentrant=reentrant).backward(grad)
    assert_same([x.grad for x in inputs], grads)
    with torch.inference_mode():
        buffer = torch.empty_like(out)
        gmm(*inputs, target.sizes(SIZES), out=buffer, backend=target.backend)
        assert_same([function(*inputs), buffer], [out, out])


@each_backend
@each_mode
def test_the_result_may_be_changed_in_place(target, mode):
    def function(a, b):
        return gmm(a, b, target.sizes(SIZES), **flags(mode), backend=target.backend).mul_(2)

    inputs = operands(target, mode, SIZES, 13, 24)
    assert_matches(function, lambda a, b: 2 * reference_gmm(a, b, SIZES, mode), inputs)


@each_mode
def test_gradgradcheck(mode):
    target = Target("torch", "cpu", FP64)
    inputs = operands(target, mode, [2, 0, 3], 3, 2, unused=1)
    inputs += () if mode == "trans_a" else (target.randn(3, 2),)
    assert torch.autograd.gradgradcheck(
        lambda a, b, bias=None: gmm(a, b, target.sizes([2, 0, 3]), **flags(mode), bias=bias),
        [x.requires_grad_() for x in inputs],
    )


@each_backend
@each_mode
def test_double_backward(target, mode):
    def weight_gradient_of(function):
        return lambda a, b, grad: torch.autograd.grad(function(a, b), b, grad, create_graph=True)[0]

    def ours(a, b):
        return gmm(a, b, target.sizes(SIZES), **flags(mode), backend=target.backend)

    a, b = operands(target, mode, SIZES, 16, 24)
    reference = weight_gradient_of(lambda a, b: reference_gmm(a, b, SIZES, mode))
    assert_matches(weight_gradient_of(ours), reference, [a, b, torch.randn_like(ours(a, b))])


@each_backend
@pytest.mark.parametrize("needed", range(3))
def test_backward_runs_only_what_is_needed_on_the_forced_backend(target, needed, steps):
    inputs = [*operands(target, "plain", SIZES, 16, 24), target.randn(3, 24)]
    inputs[needed].requires_grad_()
    gmm(*inputs[:2], target.sizes(SIZES), bias=inputs[2], backend=target.backend).sum().backward()
    products = [name for name in steps if name.endswith((".product", "loop", ".find_ends"))]
    assert [name.partition(".")[0] for name in products] == [target.backend] * 2


@each_backend
@pytest.mark.parametrize("dtype", [FP32, FP64, torch.float16])
def test_autocast_acts_as_on_mm(target, dtype):
    a, b = (x.to(dtype).requires_grad_() for x in operands(target, "plain", SIZES, 16, 24))
    bias, sizes = target.randn(3, 24).to(dtype), target.sizes(SIZES)
    backend = "torch" if dtype == FP64 else target.backend
    with torch.autocast(target.device, target.dtype):
        out = gmm(a, b, sizes, bias=bias, backend=backend)
        low = torch.mm(a, b[0]).dtype
        out.sum().backward()
    assert_same(out, gmm(a.to(low), b.to(low), sizes, bias=bias.to(low), backend=backend))
    assert b.grad.dtype == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
def test_fp32_obeys_the_tf32_setting(tf32, monkeypatch):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
    a, b = operands(Target("torch", "cuda", FP32), "plain", [512], 512, 512)
    error = (gmm(a, b, torch.tensor([512])) - a.double() @ b[0].double()).abs().max()
    assert 1e-3 < error < 0.1 if tf32 else error < 1e-3


@each_gpu_backend
@each_mode
def test_host_sizes_never_synchronise(target, mode):
    inputs = operands(target, mode, SIZES, 16, 21)
    sizes = torch.tensor(SIZES).pin_memory()

    def function(a, b):
        return gmm(a, b, sizes, **flags(mode), backend=target.backend)

    expected, grad = with_gradients(function, inputs)
    torch.cuda._sleep(200_000_000)
    with no_synchronisation():
        actual, _ = with_gradients(function, inputs, grad)
    assert not torch.cuda.current_stream().query()
    sizes.zero_()  # before the GPU gets to the call
    assert_same(actual, expected)


@each_kernel
@each_mode
@pytest.mark.parametrize("n", [264, 21])
def test_graph_replays_with_new_sizes(target, mode, n):
    inputs = operands(target, mode, [300, 0, 200], 2056, n)
    sizes = target.sizes([300, 0, 200])

    def function(a, b):
        return gmm(a, b, sizes, **flags(mode), backend=target.backend)

    with no_synchronisation():
        _, grad = with_gradients(function, inputs)
    graph, replayed = capture(lambda: with_gradients(function, inputs, grad)[0])
    for new in ([1, 499, 0], [0, 0, 0], [100, 17, 250]):
        sizes.copy_(target.sizes(new))
        graph.replay()
        assert_same(replayed, with_gradients(function, inputs, grad)[0])


@each_gpu_backend
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_sizes_that_the_host_reads(target):
    a, b = operands(target, "plain", SIZES, 16, 24)
    loop = BACKENDS[target.backend].reads_sizes_on_host
    sizes = target.sizes(SIZES) if loop else torch.tensor(SIZES)
    with pytest.raises(ValueError, match="stale batch_sizes"):
        capture(lambda: gmm(a, b, sizes, backend=target.backend))


@each_gpu_backend
def test_runs_on_the_current_stream_of_a_new_thread(target):
    a, b = operands(target, "plain", SIZES, 16, 24)
    sizes = torch.tensor(SIZES)
    expected = gmm(a, b, sizes, backend=target.backend)
    late, results = torch.zeros_like(a), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            results.append(gmm(late.copy_(a), b, sizes, backend=target.backend).cpu())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_same(results, [expected.cpu()])


@pytest.mark.gpu
def test_a_green_context_stays_current_and_sets_the_grid(tmp_path):
    """In a process of its own, which a wrong context cannot spoil for others."""
    if not getattr(getattr(torch.cuda, "green_contexts", None), "SUPPORTED", False):
        pytest.skip("this torch has no green contexts")
    run = python(
        "tests/autograd/green_context.py",
        tmp_path / "trace.json",
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"},
    )
    assert run.returncode == 0, run.stderr
