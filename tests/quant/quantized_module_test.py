"""Quantised modules under casts, and in the tools that move, offload, save and load a model."""

import copy
import itertools

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from grouped_gemm import nn
from support import BF16, FP32, assert_same, each_device


def make_model(seed, device="cpu", format="int4", group_size=32, symmetric=False):
    torch.manual_seed(seed)
    with torch.device(device):
        model = torch.nn.Sequential(nn.MoE(64, 32, 4, 2), nn.FusedDenseGeluDense(64, 40, 8))
    return nn.quantize_module(model.to(BF16), format, group_size, symmetric=symmetric)


def inputs(device="cpu"):
    return torch.randn(9, 64, dtype=BF16, device=device)


@each_device
@pytest.mark.parametrize("kind", [FP32, BF16, torch.float64, "torch.DoubleTensor"])
def test_no_cast_touches_the_packed_bits(device, kind):
    model, x = make_model(0, device), inputs(device)
    expected = model(x)
    assert_same(model.type(kind).to(device, BF16)(x), expected)


@each_device
@pytest.mark.parametrize("name", ["values", "scale_bits", "zeros"])
@pytest.mark.parametrize("spoil", [torch.Tensor.float, lambda x: x[..., :8], lambda x: None])
def test_a_wrong_buffer_reaches_no_kernel(device, name, spoil):
    model = make_model(0, device)
    expected = model(x := inputs(device))
    weight = model[0].experts.down_proj
    with pytest.raises(ValueError, match=f"QuantizedWeight's {name} is"):
        setattr(weight, name, spoil(getattr(weight, name)))
    assert_same(model(x), expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("own", [{}, {"format": "int8", "group_size": None, "symmetric": True}])
def test_a_weights_keys_may_come_one_at_a_time_in_any_order(own, assign):
    source = make_model(0)[1].weight1
    for items in itertools.permutations(source.state_dict().items()):
        weight = make_model(1, "meta" if assign else "cpu", **own)[1].weight1
        for key, value in items:
            weight.load_state_dict({key: value}, strict=False, assign=assign)
        assert_same(weight.dequantize(), source.dequantize())


def test_a_half_loaded_weight_says_so():
    state = make_model(0)[1].weight1.state_dict()
    weight = make_model(1, symmetric=True)[1].weight1
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight.zeros"'):
        weight.load_state_dict({key: state[key] for key in state if key != "zeros"})
    with pytest.raises(ValueError, match="has loaded only header, values, scale_bits"):
        weight.dequantize()


def test_torchs_distributed_state_dict():
    model, x = make_model(0), inputs()
    other = make_model(1, "meta").to_empty(device="cpu")
    set_model_state_dict(other, get_model_state_dict(model))
    assert_same(other(x), model(x))


def test_the_hubs_shards(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    model, other, x = make_model(0), make_model(1), inputs()
    hub.save_torch_model(model, tmp_path, max_shard_size=1000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 6
    hub.load_torch_model(other, tmp_path)
    assert_same(other(x), model(x))


@each_device
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads(device, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    model, x = make_model(0), inputs(device)
    expected = copy.deepcopy(model).to(device)(x)
    accelerate.cpu_offload(model, torch.device(device), offload_buffers=offload_buffers)
    assert_same([model(x), model(x)], [expected, expected])


@each_device
@pytest.mark.parametrize("last", ["same", "cpu", "disk"])
def test_accelerate_loads_and_dispatches(tmp_path, device, last):
    accelerate = pytest.importorskip("accelerate")
    model, x, first = make_model(0), inputs(device), 0 if device == "cuda" else "cpu"
    torch.save(model.state_dict(), tmp_path / "state.bin")
    loaded = accelerate.load_checkpoint_and_dispatch(
        make_model(1, "meta"),
        str(tmp_path / "state.bin"),
        device_map={"0": first, "1": first if last == "same" else last},
        offload_folder=tmp_path / "offload",
    )
    assert_same(loaded(x), model.to(device)(x))


def test_accelerate_cannot_leave_out_stored_zero_points(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    torch.save(make_model(0).state_dict(), tmp_path / "state.bin")
    with pytest.raises(ValueError, match="zeros is missing"):
        accelerate.load_checkpoint_and_dispatch(
            make_model(1, "meta", symmetric=True), str(tmp_path / "state.bin"), {"": "cpu"}
        )(inputs())
