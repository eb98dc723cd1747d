"""`each_kernel.py PART DTYPE TOOL` launches our kernels on small, ragged problems."""

import contextlib
import itertools
import sys
from unittest import mock

import torch

from grouped_gemm import gmm, linear, mlp, moe, nn, plan, quantize, runtime
from grouped_gemm.backends import rules
from grouped_gemm.distributed import InTurn
from grouped_gemm.functional import adapted_moe
from grouped_gemm.steps import Builder, Layer

PART, DTYPE, TOOL = sys.argv[1:]
HOPPER = torch.cuda.get_device_capability() == (9, 0)
BACKENDS = ["cutlass", *["hopper"] * HOPPER]
SIZES, HIDDEN, INNER = [3, 0, 201, 70], 136, 208


def randn(*shape, dtype):
    return (torch.randn(shape, device="cuda", dtype=dtype) / 8).requires_grad_()


def train(y):
    y.backward(torch.ones_like(y))


def announcing_tma_stores(launch):
    """initcheck does not see TMA write. So torch writes NaN there first, and none may be left."""

    def check(out):
        assert not out.isnan().any()

    def checked(builder, name, **arguments):
        by_tma = name in ("hopper.product", "hopper.quantized", "hopper.fp8_product")
        by_tma &= not arguments.get("accumulate")
        if by_tma:
            builder.run(torch.Tensor.fill_, arguments["out"], torch.nan)
        if name != "blaslt.matmul":
            launch(builder, name, **arguments)
        else:  # the library is not ours to check
            builder.run(torch.Tensor.fill_, arguments["out"], 1)
        if by_tma and not arguments.get("spares_unused"):
            builder.run(check, arguments["out"])

    return checked


def products(dtype):
    sizes, x = torch.tensor(SIZES, device="cuda"), randn(sum(SIZES) + 5, HIDDEN, dtype=dtype)
    weight = randn(len(SIZES), HIDDEN, INNER, dtype=dtype)
    for backend, out_dtype in itertools.product(BACKENDS, (dtype, torch.float32)):
        for b in (weight, weight.mT.contiguous().mT):
            train(gmm(x, b, sizes, out_dtype=out_dtype, backend=backend))
        gmm(x, x, sizes, trans_a=True, out_dtype=out_dtype, backend=backend)
    if HOPPER:  # deep tiles, and too many to do without claims
        deep, wide = randn(1, 8200, dtype=dtype), randn(1, 8200, 8, dtype=dtype)
        ones = torch.ones(133, dtype=torch.int32, device="cuda")
        gmm(deep.expand(133, -1), wide.expand(133, -1, -1), ones)
    if HOPPER and dtype == torch.bfloat16:
        with mock.patch.object(torch, "_grouped_mm", in_place_of_torchs_op):
            train(gmm(x, weight, sizes, backend="grouped_mm"))


def in_place_of_torchs_op(a, b, offs):
    return a.new_ones(*[len(offs)] * (b.dim() == 2), len(a), b.shape[-1])


def layer_inputs(tokens, experts, dtype):
    ids = torch.randint(-1, experts, (tokens, 3), device="cuda")
    up, down = (
        randn(experts, 2 * INNER, HIDDEN, dtype=dtype),
        randn(experts, HIDDEN, INNER, dtype=dtype),
    )
    return randn(tokens, HIDDEN, dtype=dtype), ids, randn(tokens, 3, dtype=torch.float32), up, down


@contextlib.contextmanager
def with_rule(name, refusal):
    plan.clear()
    rule = getattr(rules, name)  # which the kernels' records hold, so it must change within
    code, rule.__code__ = rule.__code__, (lambda *_, answer: answer).__code__
    rule.__kwdefaults__ = {"answer": refusal}
    try:
        yield
    finally:
        rule.__code__ = code


def gathering(in_load):
    return with_rule("against_gathering", None if in_load else "the test says so")


def dense_layer(x, up, down, activation):
    biases = {"up_bias": randn(len(up), dtype=x.dtype), "down_bias": randn(HIDDEN, dtype=x.dtype)}
    with with_rule("against_small_dense", None):
        train(mlp(x, up, down, **biases, activation=activation))
    assert all(bias.grad.isfinite().all() for bias in biases.values())


def layers(dtype):
    *routed, up, down = layer_inputs(200, 3, dtype)
    for in_load, turn in itertools.product(
        (False, True), (torch.clone, lambda w: w.mT.contiguous().mT)
    ):
        with gathering(in_load):
            for backend in BACKENDS:
                train(moe(*routed, turn(up), turn(down), backend=backend))
        for width, name in ((INNER, "gelu_tanh"), (2 * INNER, "swiglu")):
            dense_layer(randn(300, HIDDEN, dtype=dtype), turn(up[0, :width]), turn(down[0]), name)
    for backend in BACKENDS:  # the sort of many slots, and the search among many experts
        train(moe(*layer_inputs(700 if backend == "cutlass" else 9, 70, dtype), backend=backend))
    if TOOL == "initcheck":  # torch pads these odd rows, the unwritten ones of dropped slots too
        routed[1] = routed[1] % 3
    train(moe(*routed, up[:, :26], down[..., :13], backend="cutlass"))  # passes with no vectors


def quantised(dtype):
    formats = [("int4", 32, False), ("int8", 128, False), ("int8", None, True)]
    for backend, (format, group_size, symmetric) in itertools.product(BACKENDS, formats):
        *routed, up, down = layer_inputs(100, 3, dtype)
        up, down = (quantize(w, format, group_size, symmetric=symmetric) for w in (up, down))
        train(moe(*routed, up, down, backend=backend))
        with torch.no_grad(), gathering(True):
            moe(*routed, up, down, backend=backend)
        # For the warp-level kernel: a split depth, and the widest tile.
        for rows, n, k in [(2, 40, 1100), (64, 13_000, 64)][: 1 + (backend == "cutlass")]:
            weight = quantize(randn(1, n, k, dtype=dtype), format, group_size, symmetric=symmetric)
            options = {"trans_b": True, "out_dtype": torch.float32, "backend": backend}
            # initcheck takes a cp.async of 8 bytes for one of 16, so those exist too.
            x = randn(rows, k + -k % 8, dtype=dtype)[:, :k]
            gmm(x, weight, torch.tensor([rows]), **options)


def fp8(dtype):
    *routed, up, down = layer_inputs(200, 3, dtype)
    train(moe(*routed, up, down, precision="fp8"))
    for group_size, precision in itertools.product((None, 128), (None, "fp8")):
        packed = (quantize(w, "fp8", group_size) for w in (up, down))
        train(moe(*routed, *packed, precision=precision))
    with gathering(False):
        train(moe(*routed, up, down, precision="fp8"))


@torch.no_grad()
def serving(dtype):
    """Each format through the kernels for few slots, an ending, a split depth and a gather."""
    for format, group_size in ("int4", 32), ("mxfp4", None), ("nvfp4", None), ("fp8", 128):
        *routed, up, down = layer_inputs(100, 3, dtype)
        up, down = (quantize(w, format, group_size) for w in (up, down))
        moe(*(x[:1] for x in routed), up, down, precision="fp8" if format == "fp8" else None)
        weight, x = (
            quantize(randn(40, 1088, dtype=dtype), format, group_size),
            randn(70, 1088, dtype=dtype),
        )
        for backend in BACKENDS:
            ending = {"residual": randn(3, 40, dtype=dtype), "final_relu": True, "backend": backend}
            linear(x[:3], weight, ending["residual"], **ending)
        with with_rule("depth_splits", 2):
            linear(x, weight)
        moe(*routed, up, down, backend=BACKENDS[-1])


def training(dtype):
    """The router, gradient buffers, adapters, and CUTLASS's kernels for fp32 and sm_75."""
    x, ids, w, up, down = layer_inputs(200, 3, dtype)
    for options in (
        {},
        {"score": "sigmoid", "selection_bias": True, "num_groups": 4, "top_groups": 2},
    ):
        block = nn.MoE(HIDDEN, 16, 24, 3, device="cuda", dtype=dtype, **options)
        y, aux = block(x.view(4, 50, -1), return_aux=True, balance_by_sequence=True)
        with mock.patch.object(torch, "mm", lambda a, b, out: out.fill_(1)):  # the library's
            train(y + aux.load_balancing_loss + aux.z_loss)
    buffers = [torch.zeros_like(weight, dtype=torch.float32) for weight in (up, down)]
    train(moe(x, ids, w, up, down, grad_buffers=buffers, recompute=True))
    factors = (
        randn(3, *s, dtype=dtype) for s in [(8, HIDDEN), (2 * INNER, 8), (8, INNER), (HIDDEN, 8)]
    )
    train(adapted_moe(Layer(x, up, down, None, None, w, *factors, ids), "swiglu", None))
    sizes, machine = torch.tensor([130, 0, 69], device="cuda"), runtime.machine(x.device)
    torch.backends.cuda.matmul.allow_tf32 = dtype == torch.bfloat16
    train(gmm(x.float(), down.float(), sizes))
    with mock.patch.object(runtime, "machine", lambda _: machine._replace(sm=75)):
        train(gmm(x.half(), down.half(), sizes))


def layouts(dtype):
    """Rows with gaps, for the products and for the passes."""
    x, _, _, up, down = layer_inputs(4 * 210, 4, dtype)
    sizes, starts = torch.tensor([SIZES, [800, 0, 5, 300]], device="cuda")
    for backend, zero_unused in itertools.product(BACKENDS, (False, True)):
        options = {"zero_unused": zero_unused, "backend": backend}
        precision = "fp8" if backend == "hopper" else None
        for y in (
            mlp(x, up, down, sizes, starts=starts, **options),
            mlp(x.view(4, 210, -1), up, down, sizes, precision=precision, **options),
        ):  # not into x.grad, since torch would add the unwritten rows too
            torch.autograd.grad(y, (x, up, down), torch.ones_like(y))


@torch.no_grad()
def arrivals(dtype):
    """FP8 rows, four-bit weights in FP8, and adapters slot by slot."""
    x, ids, w, up, down = layer_inputs(100, 3, dtype)
    for spans, precision in itertools.product((1, 2), (None, "fp8")):
        scales = torch.ones(len(x), spans, device="cuda")
        moe(x.to(torch.float8_e4m3fn), ids, w, up, down, x_scales=scales, precision=precision)
    shapes = (8, HIDDEN), (2 * INNER, 8), (8, INNER), (HIDDEN, 8)
    factors = [randn(3, *shape, dtype=torch.float32) for shape in shapes]
    for format, group_size in ("int4", 32), ("int4", 128), ("mxfp4", None), ("nvfp4", None):
        stacks = [quantize(weight, format, group_size) for weight in (up, down)]
        moe(x, ids, w, *stacks, precision="fp8")
        for n in (1, 100):
            layer = Layer(x[:n], *stacks, None, None, w[:n], *factors, ids[:n])
            adapted_moe(layer, "swiglu", None, adapter_scales=(1.0, 1.0))


def exchange(dtype):
    x, ids, w, up, down = layer_inputs(90, 4, dtype)
    for max_tokens in (None, 50):
        turns = InTurn(2, max_tokens)

        def step(rank, turns=turns):
            *own, own_ids = (t.detach().chunk(2)[rank] for t in (x, up, down, w, ids))
            own = [t.requires_grad_() for t in own]
            layer = Layer(*own[:3], None, None, own[3], ids=own_ids)
            train(turns.shardings[rank].moe(layer, "swiglu", None))

        turns.run(step)


if __name__ == "__main__":
    torch.manual_seed(0)
    Builder.launch = announcing_tma_stores(Builder.launch)
    with with_rule("against_listing_routed_rows", None):
        globals()[PART](getattr(torch, DTYPE))
    torch.cuda.synchronize()
