"""quant.from_checkpoint, on layers from each format's own library. See data/make_checkpoints.py."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from grouped_gemm import nn, quant
from support import ROOT, assert_same

FILE = ROOT / "tests" / "data" / "checkpoints.safetensors"
TENSORS = load_file(FILE)
CONFIGS = json.loads(safe_open(FILE, "pt").metadata()["configs"])


def expected(name):
    return TENSORS[f"{name}.expected"].float()


@pytest.mark.parametrize("name", CONFIGS)
def test_each_format_is_read_exactly(name):
    weight = quant.from_checkpoint(TENSORS, name, {"quantization_config": CONFIGS[name]})
    assert_same(weight.dequantize(torch.float32), expected(name))
    assert (weight.zeros is None) == ("symmetric" in name or name == "compressed_int4")


def test_experts_are_joined_stacked_and_assigned():
    names = [("gptq_v1", "gptq_v1_symmetric"), ["gptq_v1_symmetric"] * 2, ["gptq_v1_act_order"] * 2]
    layer = nn.GroupedLinear(128, 64, 3, bias=False)
    layer.weight = quant.from_checkpoint(TENSORS, names, CONFIGS["gptq_v1"])
    plain = torch.stack([torch.cat([expected(name) for name in pair]) for pair in names])
    x = torch.randn(3, 5, 128)
    torch.testing.assert_close(
        layer(x.flatten(0, 1), torch.tensor([5, 5, 5])), (x @ plain.mT).flatten(0, 1)
    )


def scheme(**weights):
    return {
        "config_groups": {
            "g": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}
        }
    }


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "awq",
            {"quant_method": "bitsandbytes"},
            "quant_method is 'bitsandbytes'; expected 'gptq'",
        ),
        ("awq", {"version": "GEMV"}, "version is 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ("awq", {"group_size": 32}, r"awq.scales has shape \[2, 32\]"),
        ("awq", {"quant_method": "compressed-tensors"}, "format is None"),
        ("gptq_v1", {"bits": 3}, "bits is 3"),
        ("gptq_v1", {"bits": 8}, "g_idx has shape"),
        ("gptq_v1", {"group_size": 16}, "group_size is 16"),
        ("gptq_v1", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq_v1", {"is_marlin_format": True}, "is_marlin_format is True"),
        ("compressed_int4", {"format": "marlin-24"}, "format is 'marlin"),
        ("compressed_int4", scheme(strategy="block"), "strategy is 'block'"),
        ("compressed_int4", scheme(type="float"), "type is 'float'"),
        ("compressed_int4", scheme(symmetric=False), "weight_zero_point is not among"),
        ("compressed_int4", scheme(actorder="group"), "weight_g_idx is not among"),
        ("compressed_int4", {"transform_config": {"u": 1}}, "has a transform_config"),
        ("compressed_int4", {"config_groups": {}}, "0 kinds of weights"),
        ("compressed_int4_zeros", scheme(group_size=64), "says symmetric weights, but"),
        ("compressed_int4_zeros", scheme(group_size=64, symmetric=True), "says symmetric"),
        ("compressed_int4", {"ignore": ["re:compr.*"]}, "left out by the checkpoint's ignore"),
        ("compressed_int4", {"config_groups": []}, "config_groups is a list"),
        ("gptq_v1", {"sym": True}, "says sym, in format gptq, but gptq_v1.qzeros"),
        ("gptq_v1_symmetric", {"checkpoint_format": "gptq_v2"}, "says sym, in format gptq_v2"),
        ("gptq_v1", {"dynamic": {"+:gptq": {"bits": 4}, "-:.*v1": {}}}, "left out by .* '-:"),
        ("gptq_v1", {"dynamic": {"+:(": {}}}, "is no regular expression"),
        ("awq", {"zero_point": False}, "says no zero_point, but awq.qzeros"),
        ("auto_round_int8", {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        ("auto_round_int8", {"packing_format": "auto_round:mlx"}, "packing_format is"),
        ("auto_round_int8", {"extra_config": {"int8": {"bits": 16}}}, "left out by"),
    ],
)
def test_an_unsupported_variant_is_named(name, change, message):
    with pytest.raises(ValueError, match=message):
        quant.from_checkpoint(TENSORS, name, CONFIGS[name] | change)


def test_bad_names_are_refused():
    for names, message in [
        ("nowhere", "nowhere.qweight is not among the tensors"),
        ([], "names is"),
        ([("gptq_v1", "gptq_v1_act_order")], "another K or g_idx"),
        (["gptq_v1", ["gptq_v1"] * 2], r"has shape \[64, 128\]; expected \[32, 128\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            quant.from_checkpoint(TENSORS, names, CONFIGS["gptq_v1"])


def test_the_config_may_lie_under_the_text_models():
    for outer in ({}, {"quantization_config": None}):
        config = outer | {"text_config": {"quantization_config": CONFIGS["awq"]}}
        weight = quant.from_checkpoint(TENSORS, "awq", config)
        assert_same(weight.dequantize(torch.float32), expected("awq"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "config is null"),
        ("config.json", "config is a str"),
        ({"quantization_config": None}, "quantization_config is null"),
        ({"text_config": {"quantization_config": [4]}}, "quantization_config is a list"),
    ],
)
def test_a_config_that_is_no_mapping_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        quant.from_checkpoint(TENSORS, "awq", config)


def test_zero_points_of_zero_suit_a_symmetric_config():
    name = "compressed_int4"
    tensors = TENSORS | {f"{name}.weight_zero_point": torch.zeros(32, 4, dtype=torch.int8)}
    weight = quant.from_checkpoint(tensors, name, CONFIGS[name])
    assert_same(weight.dequantize(torch.float32), expected(name))


def groups(*pairs):
    schemes = {name: CONFIGS[name]["config_groups"]["group_0"] for name, _ in pairs}
    return {"config_groups": {name: schemes[name] | {"targets": [to]} for name, to in pairs}}


EIGHT = {"bits": 8, "group_size": -1}
RULES = [
    ("gptq_v1", "gptq_v1_int8", {"dynamic": {"+:v1": {}, "+:.*int8": EIGHT, "g.*8": {"bits": 4}}}),
    ("auto_round_gptqmodel", "auto_round_int8", {"extra_config": {"round_int": {"bits": 8}}}),
    (
        "auto_round_gptqmodel",
        "auto_round_int8",
        {"extra_config": {".*int8": {"bits": 2}, "auto_round_int8": {"bits": 8}}},
    ),
    (
        "compressed_int4",
        "compressed_int8_odd",
        groups(("compressed_int4", "Linear"), ("compressed_int8_odd", "re:.*odd$")),
    ),
]


@pytest.mark.parametrize(("usual", "special", "rules"), RULES)
def test_a_layer_follows_its_own_rule(usual, special, rules):
    config = CONFIGS[usual] | rules
    for name in (usual, special):
        weight = quant.from_checkpoint(TENSORS, name, config)
        assert_same(weight.dequantize(torch.float32), expected(name))
    for names in ([usual, special], [(usual, special)]):
        with pytest.raises(ValueError, match=f"{usual} is int4 in groups .* {special} is int8"):
            quant.from_checkpoint(TENSORS, names, config)
