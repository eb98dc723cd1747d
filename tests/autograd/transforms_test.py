"""torch.func, export and forward mode give eager's derivatives, or refuse; and FLOPs count."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from grouped_gemm import gmm, linear, mlp, moe, nn, quantize
from support import BF16, FP32, each_device


def calls(device):
    """Functions of x [4, 16], with frozen weights."""
    dtype = FP32 if device == "cpu" else BF16
    up, down, bias = (
        torch.randn(shape, device=device, dtype=dtype) / 4
        for shape in ((2, 32, 16), (2, 16, 16), (2, 32))
    )
    sizes, ids = torch.tensor([1, 3], device=device), torch.randint(2, (4, 2), device=device)
    weights, packed = torch.rand(4, 2, device=device), quantize(up, "int8")
    dense = nn.FusedDenseGeluDense(16, 32, 16, device=device, dtype=dtype).requires_grad_(False)
    return dtype, {
        "gmm": lambda x: gmm(x, down, sizes),
        "activated gmm": lambda x: gmm(x, up, sizes, trans_b=True, activation="swiglu"),
        "quantised gmm": lambda x: gmm(x, packed, sizes, trans_b=True, activation="gelu"),
        "linear": lambda x: linear(x, up[0], activation="gelu"),
        "dense mlp": dense,
        "mlp": lambda x: mlp(x, up, down, sizes, up_bias=bias),
        "moe": lambda x: moe(x, ids, weights, up, down),
        "quantised moe": lambda x: moe(x, ids, weights, packed, down),
    }


each_call = pytest.mark.parametrize("name", calls("cpu")[1])


def gradient(function, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf).float().square().sum(), leaf)[0]


def assert_close(actual, expected):
    assert (actual - expected).norm() < 0.02 * expected.norm()


@each_device
@each_call
def test_the_gradient_after_vmap(device, name):
    dtype, functions = calls(device)
    function, x = functions[name], torch.randn(3, 4, 16, device=device, dtype=dtype)
    expected = torch.stack([gradient(function, sample) for sample in x])
    assert_close(gradient(torch.vmap(function), x), expected)


@each_device
@each_call
def test_the_gradient_after_an_export_without_one(device, name):
    dtype, functions = calls(device)
    function, x = functions[name], torch.randn(4, 16, device=device, dtype=dtype)

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    exported = torch.export.export(Model(), (x,), strict=False).module()
    assert_close(gradient(exported, x), gradient(function, x))


@each_device
@each_call
def test_forward_mode_is_refused_by_name(device, name):
    dtype, functions = calls(device)
    x = torch.randn(4, 16, device=device, dtype=dtype)
    functions[name](x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(functions[name], (x,), (x,))
    with forward_ad.dual_level():
        assert functions[name](x).any()  # an input without a tangent is no trouble
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            functions[name](forward_ad.make_dual(x, x))


def test_out_refuses_a_tangent():
    x, b, out = torch.randn(4, 8), torch.randn(1, 8, 8), torch.empty(4, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gmm(forward_ad.make_dual(x, x), b, torch.tensor([4]), out=out)


@each_device
@each_call
def test_torch_func_gives_eagers_gradient(device, name):
    dtype, functions = calls(device)
    function, x = functions[name], torch.randn(3, 4, 16, device=device, dtype=dtype)
    expected = torch.stack([gradient(function, sample) for sample in x])
    grad = torch.func.grad(lambda x: function(x).float().square().sum())
    assert_close(grad(x[0]), expected[0])
    assert_close(torch.vmap(grad)(x), expected)
    y, pull_back = torch.func.vjp(function, x[0])
    assert_close(pull_back(2 * y)[0], expected[0])
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(grad, (x[0],), (x[0],))


@each_call
def test_torch_func_nests(name):
    function, x = calls("cpu")[1][name], torch.randn(4, 16)
    grad = torch.func.grad(lambda x: function(x).square().sum())
    leaf = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(leaf).square().sum(), leaf, create_graph=True)
    (expected,) = torch.autograd.grad(first.square().sum(), leaf)
    assert_close(torch.func.grad(lambda x: grad(x).square().sum())(x), expected)


def test_torch_func_over_a_modules_parameters():
    layer, x = nn.MoE(16, 8, 4, 2, bias=True), torch.randn(9, 16)
    grad = torch.func.grad(lambda p: torch.func.functional_call(layer, p, x).square().sum())
    actual = grad({name: p.detach() for name, p in layer.named_parameters()})
    layer(x).square().sum().backward()
    torch.testing.assert_close(actual, {name: p.grad for name, p in layer.named_parameters()})


@each_device
@each_call
def test_flops_are_counted(device, name):
    dtype, functions = calls(device)
    x = torch.randn(4, 16, device=device, dtype=dtype, requires_grad=True)
    columns = {"gmm": 16, "dense mlp": 64, "mlp": 48, "moe": 96, "quantised moe": 96}.get(name, 32)
    with FlopCounterMode(display=False) as counter:
        y = functions[name](x)
        assert counter.get_total_flops() == 2 * 4 * 16 * columns
        y.sum().backward()
    assert counter.get_total_flops() == 4 * 4 * 16 * columns


def test_training_the_weights_counts_three_times_the_flops():
    experts, x = nn.Experts(16, 8, 4), torch.randn(9, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        experts(x, torch.randint(4, (9, 2)), torch.rand(9, 2)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 18 * 16 * 24


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("activation", ["relu", torch.relu])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_layer_compiles_as_one_graph(format, activation, autocast):
    x, ids, weights = torch.randn(4, 16), torch.randint(2, (4, 2)), torch.rand(4, 2)
    up, down = (quantize(w, format) if format else w for w in torch.randn(2, 2, 16, 16))

    def layer(x):
        return moe(x, ids, weights, up, down, activation=activation)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", enabled=autocast):
        assert_close(gradient(compiled, x), gradient(layer, x))
