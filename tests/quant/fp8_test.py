"""The FP8 format, and its checkpoints. See data/make_fp8.py."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional as F

from grouped_gemm import QuantizedWeight, quant, quantize
from support import BF16, FP16, FP32, ROOT, assert_same, each_device

E4M3 = torch.float8_e4m3fn
FILE = ROOT / "tests" / "data" / "fp8.safetensors"
TENSORS = load_file(FILE)
CONFIGS = json.loads(safe_open(FILE, "pt").metadata()["configs"])
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
each_scaling = pytest.mark.parametrize("group_size", [None, 128])


def by_value(grid, shape):
    return grid.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]


@each_device
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([None, 128]))
def test_it_rounds_to_the_nearest_under_the_least_power_of_two(device, n, k, group_size):
    plain = torch.randn(2, n, k) * 10 ** torch.empty(2, n, 1).uniform_(-3, 1)
    if group_size:
        peaks = by_value(F.max_pool2d(plain.abs(), 128, ceil_mode=True), plain.shape)
    else:
        peaks = plain.abs().amax(-1, keepdim=True)
    scales = (peaks.double() / 448).log2().ceil().exp2().float()
    weight = quantize(plain.to(device), "fp8", group_size)
    assert_same(weight.dequantize().cpu(), (plain / scales).to(E4M3).float() * scales)


def test_a_block_is_whole_however_the_work_is_sliced(monkeypatch):
    plain = torch.randn(300, 200) * torch.arange(300)[:, None]
    whole = quantize(plain, "fp8", 128)
    monkeypatch.setattr("grouped_gemm.quant.formats._packed._SLICE_VALUES", 1)
    assert_same(quantize(plain, "fp8", 128).state_dict(), whole.state_dict())


@each_scaling
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_empty_blocks_come_back_as_zeros_and_the_largest_number_stays_finite(group_size, dtype):
    plain = torch.zeros(256, 256, dtype=dtype)
    plain[200, 3] = -3
    assert_same(quantize(plain, "fp8", group_size).dequantize(), plain)
    plain[200, 3] = torch.finfo(dtype).max
    found = quantize(plain, "fp8", group_size).dequantize()
    torch.testing.assert_close(found, plain, rtol=0.13, atol=0)


@each_scaling
def test_it_is_stored_under_its_own_code(group_size):
    weight = quantize(torch.randn(3, 20, 130), "fp8", group_size)
    assert weight.header.tolist()[:3] == [2, 109, group_size or 0]
    assert_same(quant.from_state_dict(weight.state_dict()).dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.full((4, 8), torch.nan).to(E4M3)}, "values has NaN"),
        ({"values": torch.ones(4, 8).to(torch.float8_e5m2)}, "values .*e5m2"),
        ({"scales": -torch.ones(4)}, "scales has NaN, infinity or a sign"),
        ({"scales": torch.full((4,), torch.inf)}, "scales has NaN, infinity"),
        ({"zeros": torch.zeros(4, dtype=torch.int8)}, "fp8 has none"),
        ({"group_size": 64}, "group_size is 64; expected 128"),
        ({"group_index": torch.zeros(8, dtype=torch.int32)}, "group_index is given"),
    ],
)
def test_bad_parts_are_refused(change, message):
    parts = {"values": torch.ones(4, 8).to(E4M3), "scales": torch.ones(4), "format": "fp8"}
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedWeight(**parts | change)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_librarys_layer_is_read_exactly(name):
    weight = quant.from_checkpoint(TENSORS, name, CONFIGS[name])
    assert_same(weight.dequantize()[::13, ::13], TENSORS[f"{name}.expected"])
    assert (weight.format, weight.group_size) == ("fp8", 128 if "blocks" in name else None)


@pytest.mark.parametrize("key", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
@pytest.mark.parametrize("dtype", [FP32, BF16, torch.uint8, getattr(torch, "float8_e8m0fnu", FP32)])
def test_short_blocks_of_a_gate_and_up_keep_their_scales(key, dtype):
    values, exponents = torch.randn(2, 704, 200).to(E4M3), torch.randint(110, 130, (2, 6, 2))
    scales = 2.0 ** (exponents - 127)
    stored = (exponents if dtype == torch.uint8 else scales).to(dtype)
    tensors = {f"{i}.weight": values[i] for i in range(2)}
    tensors |= {f"{i}.{key}": stored[i] for i in range(2)}
    weight = quant.from_checkpoint(tensors, [("0", "1")], BLOCKS)
    expected = values.float() * by_value(scales, values.shape)
    assert_same(weight.dequantize(), expected.view(1, 1408, 200))


def test_a_gate_and_up_keep_their_own_scale_for_the_tensor():
    values, scales = torch.randn(2, 24, 40).to(E4M3), torch.tensor([3.85e-5, 4.83e-5])
    expected = (values.float() * scales.view(2, 1, 1)).view(1, 48, 40)
    apart = {f"{i}.weight": values[i] for i in range(2)}
    apart |= {f"{i}.weight_scale": scales[i] for i in range(2)}
    stacked = {"both": values.view(1, 48, 40), "both_scale_inv": scales.view(1, 2, 1)}
    for tensors, names in [(apart, [("0", "1")]), (stacked, "both")]:
        weight = quant.from_checkpoint(tensors, names, {"quant_method": "fp8"})
        assert_same(weight.dequantize(), expected)


def weights(**changes):
    group = CONFIGS["compressed_blocks"]["config_groups"]["group_0"]
    return {"config_groups": {"g": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("blocks", {"weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        ("blocks", {"weight_block_size": 128}, "weight_block_size is 128"),
        ("blocks", {"weight_block_size": [64, 128]}, r"has shape \[1, 2\]; expected \[2, 2\]"),
        ("blocks", {"weight_block_size": None}, r"has shape \[1, 2\]; expected \[1, 1\]"),
        ("blocks", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("compressed_channel", {"quant_method": "fp8"}, r"has shape \[24, 1\]"),
        ("compressed_blocks", weights(block_structure=None), "block_structure is None"),
        ("compressed_blocks", weights(type="int"), "type is 'int'"),
        ("compressed_blocks", weights(symmetric=False), "symmetric is False"),
        ("modelopt_blocks", {"quantization": {"quant_algo": "MXFP8"}}, "quant_algo is 'mxfp8'"),
    ],
)
def test_an_unsupported_variant_is_named(name, change, message):
    with pytest.raises(ValueError, match=message):
        quant.from_checkpoint(TENSORS, name, CONFIGS[name] | change)


def test_a_missing_scale_and_a_plain_weight_are_named():
    with pytest.raises(ValueError, match=r"x\.weight_scale_inv is not among the tensors$"):
        quant.from_checkpoint({"x.weight": TENSORS["blocks.weight"]}, "x", BLOCKS)
    with pytest.raises(TypeError, match=r"x\.weight .*bfloat16"):
        quant.from_checkpoint({"x.weight": torch.ones(4, 4, dtype=BF16)}, "x", BLOCKS)
