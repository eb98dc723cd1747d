"""cuBLAS can leave out the last terms of a sum that it splits. No result of ours may."""

import pytest
import torch

from grouped_gemm import blaslt, gmm, linear, mlp, nn
from support import BF16, FP16, FP32, assert_same, each_gpu_backend, with_gradients

pytestmark = pytest.mark.gpu
DEPTHS = [8193, 8200, 16_385, 16_392, 32_769, 33_794, 65_539]
each_depth = pytest.mark.parametrize("depth", DEPTHS)
WIDTHS = [(64, 64), (256, 256), (64, 4096), (8, 1024)]


def last_only(rows, width, dtype=BF16):
    """Any sum over its rows is its last row."""
    x = torch.zeros(rows, width, device="cuda", dtype=dtype)
    x[-1] = 1
    return x


def ones(*shape, dtype=BF16):
    return torch.ones(shape, device="cuda", dtype=dtype)


@each_gpu_backend
@each_depth
def test_grouped_products(target, depth):
    for k, n in WIDTHS:
        a, b, options = last_only(depth, k), ones(depth, n), {"backend": target.backend}
        assert_same(gmm(a, b, target.sizes([depth]), trans_a=True, **options), ones(1, k, n))
        assert_same(gmm(a.T.contiguous(), b[None], target.sizes([k]), **options), ones(k, n))


@each_depth
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_linear_over_each_of_its_dimensions(depth, dtype, activation, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)

    def run(x, weight, grad=None):
        return with_gradients(lambda *x: linear(*x, activation=activation), [x, weight], grad)[0]

    for k, n in WIDTHS:
        sparse, full = last_only(depth, k, dtype), ones(depth, n, dtype=dtype)
        expected = ones(k, n, dtype=dtype)
        assert_same(run(sparse.T.contiguous(), full.T.contiguous())[0], expected)
        assert_same(run(expected, full, sparse.T.contiguous())[1], expected)
        assert_same(run(full, expected, sparse)[2], expected)
        with torch.no_grad():
            assert_same(linear(sparse.T, full.T, activation=activation), expected)


@each_depth
def test_compiled_linear(depth):
    torch.compiler.reset()
    compiled = torch.compile(linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (128, depth):
        inputs = [ones(rows, 64), ones(4096, 64)]
        assert_same(with_gradients(compiled, inputs, last_only(rows, 4096))[0][2], inputs[1])


@each_depth
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("inner", [64, 4096])
def test_the_dense_mlp(depth, activation, inner):
    def run(x, up, down, up_bias, down_bias):
        return mlp(x, up, down, up_bias=up_bias, down_bias=down_bias, activation=activation)

    width = inner * (2 if activation == "swiglu" else 1)
    parameters = [ones(width, 64) / 64, ones(64, inner) / 64, ones(width), ones(64)]
    found = with_gradients(run, [ones(depth, 64), *parameters], last_only(depth, 64))[0]
    expected = with_gradients(run, [ones(1, 64), *parameters], ones(1, 64))[0]
    torch.testing.assert_close(found[2:], expected[2:], rtol=0.02, atol=0)


@each_depth
@pytest.mark.parametrize("experts", [8, 64, 256])
def test_the_router_and_the_shared_gate(depth, experts):
    options = {"shared_intermediate": 64, "shared_gate": True, "device": "cuda", "dtype": BF16}
    layer, x, grads = nn.MoE(256, 8, experts, 2, **options), ones(depth, 256), []
    for rows in (depth, 1):
        layer.zero_grad()
        layer(x[:rows]).backward(last_only(rows, 256))
        grads.append([parameter.grad.float() for parameter in layer.parameters()])
    for found, expected in zip(*grads, strict=True):
        assert (found - expected).norm() < 0.2 * expected.norm()


@each_depth
def test_every_algorithm_on_offer(depth):
    for k, n in WIDTHS:
        a, b = last_only(depth, k).T, ones(depth, n)
        for name in [None, *blaslt.algorithms(a, b)]:
            assert blaslt.matmul(a, b, algorithm=name).equal(ones(k, n)), name


@pytest.mark.parametrize("depth", [449, 8193])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_sum_that_is_cut_in_two_is_rounded_once(depth, dtype):
    """Small integers, whose sums fp32 holds exactly."""
    shapes = (40, depth), (192, depth), (192,)
    x, weight, bias = (torch.randint(-9, 10, shape, device="cuda").to(dtype) for shape in shapes)
    exact = x.double() @ weight.double().T
    assert_same(linear(x, weight, bias), (exact + bias).to(dtype))
    sizes, options = torch.tensor([depth]), {"trans_a": True, "backend": "torch"}
    assert_same(gmm(x.T, weight.T, sizes, **options)[0], exact.to(dtype))
