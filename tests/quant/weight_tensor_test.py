"""A QuantizedWeight is a frozen parameter: what torch's ops and tools do with it."""

import copy

import pytest
import torch

from grouped_gemm import QuantizedWeight, gmm, nn, quant, quantize
from support import BF16, ROOT, assert_same, each_device, torchrun

KINDS = [("int4", 32, False), ("int8", None, True), ("mxfp4",), ("nvfp4",), ("fp8", 128)]
KEEP = {
    "detach": torch.Tensor.detach,
    "clone": torch.Tensor.clone,
    "data": lambda x: x.data,
    "deepcopy": copy.deepcopy,
    "half": torch.Tensor.half,
    "mT": lambda x: x.mT,
    "slice": lambda x: x[1:4],
    "chunk": lambda x: x.chunk(2)[1],
    "cat": lambda x: torch.cat([x[3:], x]),
}
READ = {
    "sum": torch.sum,
    "product": lambda x: x * 2,
    "columns": lambda x: x[..., 3:9],
    "every other": lambda x: x[::2],
    "indices": lambda x: x[torch.tensor([2, 0])],
    "flatten": lambda x: x.flatten() + 0,
    "bits": lambda x: x.view(torch.int32),
    "matmul": lambda x: x @ x.mT,
}
WRITE = [
    lambda x: x.add_(1),
    lambda x: x.data.normal_(),
    lambda x: torch.mul(x, 2, out=x),
    lambda x: setattr(x, "data", x.dequantize()),
    lambda x: x.__setitem__((..., 0), 1),
]


def make(shape, format, group_size=None, symmetric=True, device="cpu"):
    return quantize(torch.randn(shape, device=device), format, group_size, symmetric=symmetric)


@each_device
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind[0])
@pytest.mark.parametrize("shape", [(5, 24, 70), (37, 70)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ops_keep_it_packed_or_read_its_numbers(device, kind, shape, mode):
    weight = make(shape, *kind, device=device)
    plain = weight.dequantize()
    with mode():
        for name, op in KEEP.items():
            assert isinstance(op(weight), QuantizedWeight), name
            assert_same(op(weight).dequantize(), op(plain))
        for name, op in READ.items():
            assert type(op(weight)) is torch.Tensor, name
            torch.testing.assert_close(op(weight), op(plain))


@pytest.mark.parametrize("op", range(len(WRITE)))
def test_nothing_writes_numbers_into_it(op):
    weight = make((2, 16, 64), "int4")
    before = weight.dequantize()
    with pytest.raises(TypeError, match="would change a QuantizedWeight"):
        WRITE[op](weight)
    assert_same(weight.dequantize(), before)


def test_a_model_counts_it_and_no_optimiser_moves_it():
    layer = nn.MoE(64, 32, 4, 2)
    count = sum(x.numel() for x in layer.parameters())
    weight = nn.quantize_module(layer, "int4").requires_grad_().experts.down_proj
    assert sum(x.numel() for x in layer.parameters()) == count
    before, optimizer = weight.dequantize(), torch.optim.AdamW(layer.parameters())
    layer(torch.randn(5, 64)).sum().backward()
    optimizer.step()
    assert layer.to(BF16).experts.down_proj.dtype == BF16
    assert_same(layer.experts.down_proj.dequantize(torch.float32), before)


@each_device
def test_a_cut_runs_on_the_kernels(device):
    weight, x = make((6, 48, 64), "int4", 32, device=device), torch.randn(9, 64, device=device)
    sizes, x = torch.tensor([0, 4, 5, 0, 0, 0]), x.to(BF16)
    assert_same(gmm(x, weight[1:3], sizes[1:3], trans_b=True), gmm(x, weight, sizes, trans_b=True))
    with pytest.raises(ValueError, match="is transposed; expected its `mT`"):
        gmm(x[:, :48], weight.mT, sizes, trans_b=True)


@each_device
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind[0])
@pytest.mark.parametrize("size", [0, 0.002, 0.02, 3])
def test_rounding_again_keeps_a_change_of_any_size(device, kind, size):
    weight = make((4, 250, 500), *kind, device=device).mT
    old = weight.dequantize()
    change = size * torch.randn_like(old)
    moved = quant.quantize_like(old + change, weight).dequantize() - old
    if size:
        assert 0.85 < (moved * change).sum() / change.square().sum() < 1.15
        assert (moved - change).square().mean() < 0.5 * size
    else:
        assert not moved.any()


def test_export():
    layer, x = nn.quantize_module(nn.MoE(64, 32, 4, 2), "int4"), torch.randn(5, 64)
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 does not run on the CPU")
@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp_fsdp_and_dtensor(ranks):
    torchrun(ranks, ROOT / "tests/quant/weight_ranks.py")
