"""MXFP4 and NVFP4. data/make_float4.py has layers from their checkpoints' own libraries."""

import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from grouped_gemm import QuantizedWeight, quant, quantize
from support import BF16, FP16, FP32, ROOT, assert_same, each_device

FILE = ROOT / "tests" / "data" / "float4.safetensors"
TENSORS = load_file(FILE)
CONFIGS = json.loads(safe_open(FILE, "pt").metadata()["configs"])
each_format = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])


@pytest.mark.parametrize("name", CONFIGS)
def test_each_librarys_layer_is_read_exactly(name):
    weight = quant.from_checkpoint(TENSORS, name, CONFIGS[name])
    assert_same(weight.dequantize(FP32), TENSORS[f"{name}.expected"])


@pytest.mark.parametrize("name", ["compressed_nvfp4", "modelopt"])
def test_a_gate_and_its_up_keep_their_own_scales(name):
    pairs = [(name, f"{name}_larger"), (f"{name}_larger", name)]
    expected = [torch.cat([TENSORS[f"{each}.expected"] for each in pair]) for pair in pairs]
    assert_same(
        quant.from_checkpoint(TENSORS, pairs, CONFIGS[name]).dequantize(), torch.stack(expected)
    )


@pytest.mark.parametrize("name", ["compressed_nvfp4", "modelopt"])
def test_experts_may_be_stored_as_one_stack(name):
    keys = [key.partition(".")[2] for key in TENSORS if key.startswith(f"{name}.")]
    stacked = {
        f"w.{key}": torch.stack([TENSORS[f"{name}{s}.{key}"] for s in ("", "_larger")])
        for key in keys
    }
    assert_same(
        quant.from_checkpoint(stacked, "w", CONFIGS[name]).dequantize(), stacked["w.expected"]
    )


def test_gpt_oss_is_read_as_transformers_expands_it():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (3, 20, 5, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 20, 5), dtype=torch.uint8)
    weight = quant.from_checkpoint(
        {"w_blocks": blocks, "w_scales": scales}, "w", {"quant_method": "mxfp4"}
    )
    assert_same(weight.dequantize(BF16), mxfp4.convert_moe_packed_tensors(blocks, scales).cpu().mT)


@each_format
@each_device
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_rounding_keeps_zeros_and_the_extremes(format, device, dtype):
    weight = torch.randn(3, 40, 200, device=device).to(dtype)
    weight[0, 0], weight[1, :, 64:128], weight[2, 0, 0] = 0, 0, torch.finfo(dtype).max
    packed = quantize(weight, format)
    back = packed.dequantize()
    assert back.isfinite().all()
    assert not back[weight == 0].any()
    limit = {"mxfp4": 0.12, "nvfp4": 0.095}[format]
    assert (back - weight)[:2].float().norm() < limit * weight[:2].float().norm()
    assert back[2, 0, 0] > weight[2, 0, 0] / 2


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5 + 64 / 1024)])
def test_the_size(format, bits):
    assert quantize(torch.ones(64, 1024), format).nbytes == 64 * 1024 * bits / 8


@each_format
@given(st.integers(0, 40), st.integers(0, 150), st.integers(-30, 30))
def test_any_shape_and_size_is_stored_and_loaded(format, n, k, exponent):
    weight = torch.randn(2, n, k) * 2.0**exponent
    packed = quantize(weight, format)
    assert (packed.dequantize() - weight).norm() <= weight.norm() / 4
    assert packed.header[0] == 2
    torch.save(packed, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())).dequantize(), packed.dequantize())


def test_mxfp4_values_are_not_rounded_again():
    plain = quantize(torch.randn(40, 128), "mxfp4").dequantize()
    assert_same(quantize(plain, "mxfp4").dequantize(), plain)


CODES, E4M3 = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize(torch.ones(4, 32), "mxfp4", 128), "group_size is 128; expected 32"),
        (lambda: quantize(torch.ones(4, 32), "nvfp4", symmetric=False), "nvfp4 has none"),
        (lambda: quantize(torch.ones(4, 32) / 0, "nvfp4"), "weight has NaN or infinity"),
        (lambda: QuantizedWeight(CODES + 16, CODES[:, :1], format="mxfp4"), "values has 16"),
        (lambda: QuantizedWeight(CODES, CODES[:, :1] + 255, format="mxfp4"), "scales has 255"),
        (lambda: QuantizedWeight(CODES, E4M3.float(), format="nvfp4"), "scales is torch.float32"),
        (
            lambda: QuantizedWeight(CODES, E4M3, format="nvfp4", global_divisor=torch.zeros(())),
            "divisor of 0",
        ),
        (
            lambda: QuantizedWeight(CODES, E4M3, format="nvfp4", global_scale=torch.ones(3)),
            "to broadcast",
        ),
        (
            lambda: QuantizedWeight(
                CODES, CODES[:, :1], format="mxfp4", global_scale=torch.ones(())
            ),
            "mxfp4 has none",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
