"""Launches each of our kernels on small, ragged problems. sanitizer_stress.py watches it."""

import itertools
from unittest import mock

import torch

from grouped_gemm import gmm, mlp, moe, quantize
from grouped_gemm.dispatch import dense, fused

HOPPER = torch.cuda.get_device_capability() == (9, 0)
BACKENDS = ["cutlass", *["hopper"] * HOPPER]
SIZES, HIDDEN, INNER = [3, 0, 201, 70], 136, 208


def randn(*shape, dtype):
    return (torch.randn(shape, device="cuda", dtype=dtype) / 8).requires_grad_()


def train(y):
    y.backward(torch.ones_like(y))


def products(dtype):
    sizes, x = torch.tensor(SIZES, device="cuda"), randn(sum(SIZES) + 5, HIDDEN, dtype=dtype)
    weight = randn(len(SIZES), HIDDEN, INNER, dtype=dtype)
    for backend, out_dtype in itertools.product(BACKENDS, (dtype, torch.float32)):
        for b in (weight, weight.mT.contiguous().mT):
            train(gmm(x, b, sizes, out_dtype=out_dtype, backend=backend))
        gmm(x, x, sizes, trans_a=True, out_dtype=out_dtype, backend=backend)


def around_torchs_op():
    x, weight = (
        randn(*s, dtype=torch.bfloat16) for s in [(300, HIDDEN), (len(SIZES), HIDDEN, INNER)]
    )
    train(gmm(x, weight, torch.tensor(SIZES, device="cuda"), backend="grouped_mm"))


def layer_inputs(tokens, experts, dtype):
    ids = torch.randint(-1, experts, (tokens, 3), device="cuda")
    up, down = (
        randn(experts, 2 * INNER, HIDDEN, dtype=dtype),
        randn(experts, HIDDEN, INNER, dtype=dtype),
    )
    return randn(tokens, HIDDEN, dtype=dtype), ids, randn(tokens, 3, dtype=torch.float32), up, down


def gathering(in_load):
    return mock.patch.object(fused, "gathering", lambda *_: fused.Gathering(*[in_load] * 3))


def layers(dtype):
    *routed, up, down = layer_inputs(200, 3, dtype)
    for in_load, turn in itertools.product(
        (False, True), (torch.clone, lambda w: w.mT.contiguous().mT)
    ):
        with gathering(in_load):
            train(moe(*routed, turn(up), turn(down)))
        with mock.patch.object(dense, "prefers_hopper", lambda *_: True):
            train(mlp(routed[0], turn(up[0, :INNER]), turn(down[0]), activation="gelu_tanh"))
    for backend in BACKENDS:  # the sort of many slots, and the search among many experts
        train(moe(*layer_inputs(700 if backend == "cutlass" else 9, 70, dtype), backend=backend))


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
            gmm(randn(rows, k, dtype=dtype), weight, torch.tensor([rows]), **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype, part in itertools.product(
        (torch.bfloat16, torch.float16), (products, layers, quantised)
    ):
        part(dtype)
        torch.cuda.synchronize()
        print(part.__name__, dtype, flush=True)
    if HOPPER:  # last, since it fails under racecheck
        around_torchs_op()
        torch.cuda.synchronize()
