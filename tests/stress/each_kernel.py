"""`each_kernel.py PART DTYPE` launches our kernels on small, ragged problems, for a sanitizer."""

import itertools
import sys
from unittest import mock

import torch

from grouped_gemm import gmm, moe, quantize
from grouped_gemm.dispatch import dense, dense_mlp, fused, hopper

HOPPER = torch.cuda.get_device_capability() == (9, 0)
BACKENDS = ["cutlass", *["hopper"] * HOPPER]
SIZES, HIDDEN, INNER = [3, 0, 201, 70], 136, 208


def randn(*shape, dtype):
    return (torch.randn(shape, device="cuda", dtype=dtype) / 8).requires_grad_()


def train(y):
    y.backward(torch.ones_like(y))


def announcing_tma_stores(launch):
    """initcheck does not see TMA write. So torch writes NaN there first, and none may be left."""

    def checked(name, problem, *rest, **options):
        by_tma = name in ("gmm", "quantized")
        if by_tma:
            problem.out.fill_(torch.nan)
        launch(name, problem, *rest, **options)
        assert not (by_tma and problem.out.isnan().any())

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


def gathering(in_load):
    return mock.patch.object(fused, "gathering", lambda *_: fused.Gathering(*[in_load] * 3))


def dense_layer(x, up, down, gate):
    """The dense mlp's own kernels. With only the biases' gradients wanted, cuBLAS is not called."""
    code = fused.encode("gelu_tanh", gate, 1, None, 0)
    pre, hidden = x.new_empty(len(x), len(up)), x.new_empty(len(x), INNER)
    fused.activate(x, None, up.T[None], None, dense.ONE_GROUP, code, None, pre, hidden)
    grads = x.new_empty(len(up)), x.new_empty(HIDDEN)
    layer = dense_mlp.describe((x, up, down, None, None), code)
    dense_mlp.backward(layer, (x, up, down, x, pre, None), (None, None, None, *grads))
    assert all(result.isfinite().all() for result in (hidden, *grads))


def layers(dtype):
    *routed, up, down = layer_inputs(200, 3, dtype)
    for in_load, turn in itertools.product(
        (False, True), (torch.clone, lambda w: w.mT.contiguous().mT)
    ):
        with gathering(in_load):
            train(moe(*routed, turn(up), turn(down)))
        for width, gate in ((INNER, None), (2 * INNER, "gate_first")):
            dense_layer(randn(300, HIDDEN, dtype=dtype), turn(up[0, :width]), turn(down[0]), gate)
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
            # initcheck takes a cp.async of 8 bytes for one of 16, so those exist too.
            x = randn(rows, k + -k % 8, dtype=dtype)[:, :k]
            gmm(x, weight, torch.tensor([rows]), **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    hopper.launch = announcing_tma_stores(hopper.launch)
    part, dtype = sys.argv[1:]
    globals()[part](getattr(torch, dtype))
    torch.cuda.synchronize()
