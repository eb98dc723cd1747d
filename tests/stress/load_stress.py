"""The GPU back ends beside other work, at scale, out of memory, and over many calls."""

import contextlib
import gc
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from grouped_gemm import gmm, keep_fp8_weights, moe, nn, plan, quantize
from grouped_gemm.functional import adapted_moe
from grouped_gemm.steps import Layer
from layer_support import weights
from support import BF16, Target, assert_same, on_hopper, targets, with_gradients

KERNELS = [(name, "cuda", BF16) for name in ("hopper", "cutlass")]
each_kernel = targets(*KERNELS)
each_backend = targets(*KERNELS, ("blaslt", "cuda", BF16))
each_weight = pytest.mark.parametrize("format", [None, "int4"])
FORMATS = {"int4": 128, "int8": None, "mxfp4": None, "nvfp4": None, "fp8": 128}
KINDS = [None, *FORMATS, "fp8 products", "adapters", "buffers", "router"]


def make_step(target, kind=None, tokens=2048, experts=16, width=512):
    """A layer's forward and backward pass."""
    up, down = weights(target, experts=(experts,), hidden=width, intermediate=width)[:2]
    frozen = [quantize(w, kind, FORMATS[kind]) for w in (up, down)] if kind in FORMATS else []
    ids, options = torch.randint(experts, (tokens, 4), device="cuda"), {"backend": target.backend}
    inputs = [
        target.randn(tokens, width),
        torch.rand(tokens, 4, device="cuda"),
        *[up, down] * (not frozen),
    ]
    if kind == "fp8 products":
        options["precision"] = "fp8"
    if kind == "buffers":
        options["grad_buffers"] = [partial(through_a_buffer, w) for w in (up, down)]
    if kind == "adapters":
        shapes = (8, width), (2 * width, 8), (8, width), (width, 8)
        inputs += [target.randn(experts, *shape, scale=0.1) for shape in shapes]
    block = (
        nn.MoE(width, width, experts, 4, device="cuda", dtype=BF16) if kind == "router" else None
    )

    def layer(x, w, *rest):
        if kind == "router":
            y, aux = block(x, return_aux=True)
            return y + aux.load_balancing_loss + aux.z_loss
        if kind == "adapters":
            return adapted_moe(Layer(x, *rest[:2], None, None, w, *rest[2:], ids), "swiglu", None)
        return moe(x, ids, w, *rest, *frozen, **options)

    if kind == "router":
        return lambda: with_gradients(partial(layer, w=None), inputs[:1], inputs[0])[0]
    return lambda: with_gradients(layer, inputs, inputs[0])[0]


def through_a_buffer(weight, add):
    add(buffer := torch.zeros_like(weight, dtype=torch.float32))
    return buffer


def differences(step, expected, repeats):
    """Counted on the GPU, so that the host runs ahead."""
    return sum(
        (x != y).sum() for _ in range(repeats) for x, y in zip(step(), expected, strict=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "kind"), [*((None, x) for x in KINDS), ("cutlass", None), ("cutlass", "int4")]
)
def test_a_thousand_repeats_give_the_same_bits_beside_another_stream(backend, kind):
    target = Target(backend, "cuda", BF16)
    step, rival, stream = make_step(target, kind), target.randn(4096, 4096), torch.cuda.Stream()
    expected = step()
    torch.cuda.synchronize()

    def contested():
        with torch.cuda.stream(stream):
            for _ in range(4):
                rival @ rival
        return step()

    assert differences(contested, expected, 1000) == 0


@each_backend
def test_several_threads_and_streams_at_once(target):
    steps = [make_step(target, tokens=300 * n, experts=6 * n) for n in range(1, 5)]
    expected = [step() for step in steps]
    torch.cuda.synchronize()

    def work(step, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return differences(step, right, 25).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, steps, expected)) == [0] * 4


@pytest.mark.gpu
def test_threads_share_a_plan_cache_that_keeps_overflowing(monkeypatch):
    steps = [make_step(Target(None, "cuda", BF16), kind, tokens=700, experts=4) for kind in KINDS]
    expected = [step() for step in steps]
    torch.cuda.synchronize()
    monkeypatch.setattr(plan._cache, "MOST_SPECS", 6)
    plan.clear()

    def work(step, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return differences(step, right, 25).item()

    with ThreadPoolExecutor(len(steps)) as pool:
        assert list(pool.map(work, steps, expected)) == [0] * len(steps)


HELD = 24
HOLDER = """
extern "C" __global__ void hold(int* sink) {
  __shared__ volatile int room[12000];
  room[threadIdx.x] = 0;
  for (long long start = clock64(); clock64() - start < 2000000000;) __nanosleep(1000);
  *sink = room[0];
}
"""


@contextlib.contextmanager
def held_sms():
    if not hasattr(torch.cuda, "_compile_kernel"):
        pytest.skip("needs torch's NVRTC")
    hold, sink = torch.cuda._compile_kernel(HOLDER, "hold"), torch.zeros(1, device="cuda").int()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        hold(grid=(HELD, 1, 1), block=(1024, 1, 1), args=[sink])
    time.sleep(0.05)
    yield
    assert not stream.query()
    stream.synchronize()


@each_kernel
@each_weight
def test_the_kernels_finish_while_another_holds_some_sms(target, format):
    step = make_step(target, format)
    expected = step()
    differences(step, expected, 1).item()  # loading a kernel would wait for the holder
    with held_sms():
        assert differences(step, expected, 1).item() == 0


@on_hopper
def test_waves_do_not_wait_for_clusters_that_are_kept_out(target):
    a, b = target.randn(4 * 3072, 16_384), target.randn(4, 16_384, 4096)
    sizes = target.sizes([3072] * 4)

    def seconds():
        began = time.perf_counter()
        for _ in range(20):
            gmm(a, b, sizes)
        torch.cuda.current_stream().synchronize()
        return time.perf_counter() - began

    alone, sms = min(seconds(), seconds()), torch.cuda.get_device_properties().multi_processor_count
    with held_sms():  # each takes its cluster's other SM too
        assert seconds() <= alone * sms / (sms - 2 * HELD)


def cost(step):
    """Seconds, and bytes at the peak."""
    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    return (
        time.perf_counter() - began,
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
    )


@each_kernel
@each_weight
@pytest.mark.parametrize(
    ("usual", "large", "growth"),
    [
        ({"tokens": 8192, "width": 2048}, {"tokens": 81_920, "width": 2048}, 10),
        (
            {"tokens": 8192, "experts": 8192, "width": 128},
            {"tokens": 65_536, "experts": 65_536, "width": 128},
            8,
        ),
    ],
)
def test_time_and_memory_grow_no_faster_than_the_work(target, format, usual, large, growth):
    (seconds, memory), (more_seconds, more_memory) = (
        cost(make_step(target, format, **s)) for s in (usual, large)
    )
    assert more_seconds <= 1.3 * growth * seconds  # the longer run meets the power limit
    assert more_memory <= 1.05 * growth * memory


@pytest.mark.parametrize(("rows", "experts"), [(8, 65_537), (2**30 + 1, 1)])
def test_past_a_limit_the_refusal_is_quick(rows, experts):
    one, began = torch.ones(1), time.perf_counter()
    with pytest.raises(ValueError, match="expected at most"):
        gmm(one.expand(rows, 8), one.expand(experts, 8, 8), one.int().expand(experts))
    assert time.perf_counter() - began < 0.1


@each_backend
def test_the_call_after_running_out_of_memory_works(target):
    step, one = make_step(target), target.randn(1, 1, 8)
    expected = step()
    with pytest.raises(torch.OutOfMemoryError):
        gmm(
            one[0].expand(2**22, 8),
            one.expand(1, 2**22, 8),
            torch.tensor([5]),
            trans_b=True,
            backend=target.backend,
        )
    assert_same(step(), expected)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def assert_no_growth(call, warm_up):
    """Over 10,000 calls, once `warm_up` calls have filled the bounded caches."""

    def calls(count):
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return resident_bytes(), torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0]

    before = calls(warm_up)
    growth = [after - first for after, first in zip(calls(10_000), before, strict=True)]
    assert growth[0] < 2**24
    assert growth[1] == 0
    assert growth[2] < 2**24


@each_backend
def test_ten_thousand_changing_shapes_leak_nothing(target):
    draw, pool = random.Random(0), target.randn(2**22)

    def call():
        sizes, k, n = (
            [draw.randint(0, 500) for _ in range(4)],
            *(8 * draw.randint(1, 64) for _ in "kn"),
        )
        a, b = (pool[: math.prod(s)].view(s) for s in [(sum(sizes), k), (4, k, n)])
        gmm(a, b, torch.tensor(sizes), backend=target.backend)

    assert_no_growth(call, 10_000 if target.backend == "blaslt" else 2000)


@on_hopper
def test_nor_do_routers_and_fp8_copies(target):
    draw, pool = random.Random(0), target.randn(2**22)
    router = nn.Router(8, 8, 2, device="cuda")

    def call():
        tokens, h, e = draw.randint(1, 300), 8 * draw.randint(1, 64), draw.randint(2, 9)
        x, gate, up, down = (
            pool[: math.prod(s)].view(s) for s in [(tokens, h), (e, h), (e, 64, h), (e, h, 32)]
        )
        ids, w, *_ = torch.func.functional_call(router, {"weight": gate}, x)
        with keep_fp8_weights():
            moe(x, ids, w, up, down, precision="fp8")

    assert_no_growth(call, 2000)
