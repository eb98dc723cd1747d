"""quantize and QuantizedWeight: rounding, storage and modules."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parametrizations, prune

from grouped_gemm import QuantizedWeight, nn, quant, quantize
from grouped_gemm.quant.formats import _packed
from support import BF16, FP16, FP32, FP64, assert_same, each_device

formats, group_sizes = st.sampled_from(["int4", "int8"]), st.sampled_from([None, 32, 64, 128])
shapes = st.tuples(st.lists(st.integers(0, 3), max_size=2), st.integers(0, 40), st.integers(0, 200))


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(_packed, "_SLICE_VALUES", 3000)


@given(formats, group_sizes, shapes, st.booleans(), st.booleans(), st.booleans())
def test_own_packeds_are_kept_exactly(
    small_slices, format, group_size, shape, unsigned, zeros, shuffled
):
    leading, n, k = shape
    levels, groups = 2 ** int(format[3:]), -(-k // group_size) if group_size else 1

    def integers(*sizes):
        x = torch.randint(levels, (*leading, *sizes))
        return x.byte() if unsigned else (x - levels // 2).char()

    values, scales = integers(n, k), torch.randn(*leading, n, groups)
    points = integers(n, groups) if zeros else None
    order = torch.rand(*leading, k).argsort() if shuffled else torch.arange(k).expand(*leading, k)
    index = order // (group_size or max(k, 1))
    weight = QuantizedWeight(
        values, scales, points, format=format, group_size=group_size, group_index=index
    )
    own = index.unsqueeze(-2).expand_as(values)
    expected = (values.float() - (points.gather(-1, own) if zeros else 0)) * scales.gather(-1, own)
    assert_same(weight.dequantize(), expected)


@given(formats, group_sizes, shapes, st.booleans(), st.sampled_from([BF16, FP16, FP32, FP64]))
def test_rounding_is_to_the_nearest_level(
    small_slices, format, group_size, shape, symmetric, dtype
):
    leading, n, k = shape
    weight = (torch.randn(*leading, n, k) * torch.rand(n, 1) + 0.3).to(dtype)
    weight[..., :1, :] = 0
    result = quantize(weight, format, group_size, symmetric=symmetric)
    assert (result.dequantize().dtype, result.shape) == (dtype, weight.shape)
    assert not result.dequantize()[..., :1, :].any()
    for group, ours in zip(
        *(x.split(group_size or 999, -1) for x in (weight.double(), result.dequantize(FP64))),
        strict=True,
    ):
        if group.numel():
            high, low = group.amax(-1, True).clamp(min=0), group.amin(-1, True).clamp(max=0)
            span = 2 * torch.maximum(high, -low) if symmetric else high - low
            step = span / (2 ** int(format[3:]) - 1)
            if format == "int4" and symmetric:  # whose scale may clip, if the whole gains by it
                assert (
                    (ours - group).norm(dim=-1)
                    <= 0.505 * step[..., 0] * group.shape[-1] ** 0.5 + 1e-7
                ).all()
            else:
                assert ((ours - group).abs() <= 0.505 * step + 1e-7).all()


@pytest.mark.parametrize(("group_size", "share"), [(32, 0.92), (128, 0.95)])
def test_int4s_scales_beat_those_that_span_the_largest_weight(group_size, share):
    weight = torch.randn(64, 1024)
    groups = weight.view(-1, group_size)
    steps = groups.abs().amax(-1, True) / 7.5
    plain = (groups / steps).round().clamp(-8, 7) * steps
    ours = quantize(weight, "int4", group_size).dequantize()
    assert (ours - weight).norm() < share * (plain - groups).norm()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_extreme_weights_stay_finite(dtype, format, symmetric):
    limits = torch.finfo(dtype)
    weight = torch.tensor(
        [[limits.max, -limits.max], [limits.max, 0], [limits.tiny, 0]], dtype=dtype
    )
    back = quantize(weight, format, symmetric=symmetric).dequantize()
    torch.testing.assert_close(back.double(), weight.double(), rtol=0.15, atol=0)


@pytest.mark.parametrize(
    ("format", "group_size", "share"), [("int4", 128, 0.27), ("int8", None, 0.51)]
)
@pytest.mark.parametrize("shape", [(8, 1536, 256), (4, 5760, 2880)])
def test_size(format, group_size, share, shape):
    weight = torch.empty(shape, dtype=BF16, device="meta")
    assert quantize(weight, format, group_size).nbytes <= share * weight.nbytes


@pytest.mark.gpu
def test_quantising_needs_little_memory_and_gives_the_cpus_bits():
    weight = torch.randn(16, 4096, 4096, device="cuda", dtype=BF16)
    torch.cuda.reset_peak_memory_stats()
    result = quantize(weight, "int4", 128)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100 * 2**20
    assert_same(result.cpu().values[:1, :4], quantize(weight[:1, :64].cpu(), "int4", 128).values)


INTEGERS, ONES = torch.zeros(2, 64, dtype=torch.int8), torch.ones(2, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize(ONES * math.nan, "int4"), "NaN or infinity"),
        (lambda: quantize(ONES * -math.inf, "int8", symmetric=False), "NaN or infinity"),
        (lambda: quantize(ONES.half() * math.inf, "int8"), "NaN or infinity"),
        (lambda: quantize(ONES, "fp4"), "format is 'fp4'"),
        (lambda: quantize(ONES, "int4", 16), "group_size is 16"),
        (lambda: quantize(ONES[0], "int4"), r"expected \[N, K\]"),
        (lambda: quantize(INTEGERS, "int4"), "weight is torch.int8"),
        (
            lambda: QuantizedWeight(INTEGERS + 8, ONES[0], format="int4"),
            "values has 8; expected -8 to 7",
        ),
        (
            lambda: QuantizedWeight(INTEGERS.byte(), ONES[0], 16 * ONES[0].int(), format="int4"),
            "zeros has 16",
        ),
        (lambda: QuantizedWeight(INTEGERS, ONES, format="int4"), "groups=1"),
        (
            lambda: QuantizedWeight(INTEGERS, ONES / 0, format="int4", group_size=32),
            "scales has NaN",
        ),
        (
            lambda: QuantizedWeight(
                INTEGERS, ONES, format="int4", group_size=32, group_index=INTEGERS[0].int()
            ),
            "uneven groups",
        ),
        (lambda: nn.quantize_module(torch.nn.Linear(2, 2), "int4"), "no layer to quantise"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_layout_of_version_1():
    """Feature 8 + 1 at depth 32 + 8 * 2 + 2 * 3 + 1: lane 7's last word, and its nibble 4 + 2."""
    values = torch.zeros(10, 60, dtype=torch.int8)
    values[9, 55] = -3
    state = QuantizedWeight(
        values, torch.arange(20.0).view(10, 2), format="int4", group_size=32
    ).state_dict()
    words = torch.zeros(1, 1, 128, dtype=torch.int32)
    words[0, 0, 4 * 7 + 3] = 13 << 4 * 6
    scales = torch.tensor([*range(0, 20, 2), *[0] * 6, *range(1, 20, 2), *[0] * 6], dtype=FP32)
    stored = {
        "header": torch.tensor([1, 4, 32, 0, 0, 2, 10, 60]),
        "values": words,
        "scale_bits": scales.view(torch.int32).view(1, 1, 32),
    }
    assert_same(dict(state), stored)
    assert quant.from_state_dict(stored).dequantize()[9, 55] == -3 * 19


def make_model(seed, device="cpu"):
    torch.manual_seed(seed)
    layers = (
        nn.MoE(32, 48, 4, 2, bias=True),
        nn.FusedDenseGeluDense(32, 40, 24),
        nn.FusedDense(24, 8),
    )
    return torch.nn.Sequential(*layers).to(device, BF16)


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_device
@pytest.mark.parametrize(
    "store", [through_torch, lambda s: safetensors.torch.load(safetensors.torch.save(s))]
)
def test_a_quantised_module_round_trips(device, store):
    model, x = make_model(0), torch.randn(9, 32, dtype=BF16, device=device)
    plain = copy.deepcopy(model).to(device)(x)
    nn.quantize_module(model, "int8", 32, symmetric=False).to(device)
    trained = [
        name for name, x in model.named_parameters() if x.requires_grad and "bias" not in name
    ]
    assert trained == ["0.gate.weight"]
    assert 0 < (model(x) - plain).norm() < 0.03 * plain.norm()

    state = store(model.state_dict())
    other = nn.quantize_module(make_model(1, device), "int4")
    other.load_state_dict(state)
    empty = nn.quantize_module(make_model(2, "meta"), "int4", 64)
    empty.load_state_dict(state, assign=True)
    for twin in (other, empty.to(device), copy.deepcopy(model).float().bfloat16()):
        assert_same(twin(x), model(x))


def test_a_bare_weight_round_trips():
    weight = quantize(torch.randn(2, 5, 70), "int4", 64, symmetric=False)
    for twin in (
        through_torch(weight),
        quant.from_state_dict(weight.state_dict()),
        copy.deepcopy(weight).half().float(),
    ):
        assert_same(twin.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"header": torch.tensor([3, 4])},
            "weight.header has version 3; this release reads 1 to 2",
        ),
        ({"header": torch.tensor([1, 3, 0, 0, 0, 2, 5, 70])}, r"weight.header is \[1, 3"),
        ({"header": torch.tensor([1, 4, 0, 0, 0, 2, 6, 70])}, r"expected \[5, 70\]"),
        ({"header": torch.tensor([1, 8, 0, 0, 0, 2, 5, 70])}, "weight.values is missing, or not"),
        ({"values": torch.zeros(1, 1, 128).int()}, "weight.values is missing, or not"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    layer, other = (nn.quantize_module(nn.FusedDense(70, 5), "int4") for _ in range(2))
    before = layer.weight.dequantize()
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(other.state_dict() | {f"weight.{k}": v for k, v in change.items()})
    assert_same(layer.weight.dequantize(), before)


def test_a_module_with_a_nan_is_left_whole_and_shared_weights_stay_shared():
    model = torch.nn.ModuleList(
        [nn.FusedDense(8, 8), nn.FusedDense(8, 8), nn.GroupedLinear(8, 8, 2)]
    )
    model[1].weight = model[0].weight
    model[2].weight.data[1, 2, 3] = math.nan
    with pytest.raises(ValueError, match=r"2\.weight has NaN"):
        nn.quantize_module(model, "int8")
    assert not isinstance(model[0].weight, QuantizedWeight)
    nn.quantize_module(model[:2], "int8")
    assert model[0].weight is model[1].weight
    assert isinstance(model[0].weight, QuantizedWeight)


def test_quantising_again_keeps_the_format_or_refuses():
    layer = nn.quantize_module(nn.FusedDense(64, 8), "int8")
    weight = layer.weight
    assert nn.quantize_module(layer, "int8").weight is weight
    for arguments in ({"format": "int4"}, {"group_size": 32}, {"symmetric": False}):
        with pytest.raises(ValueError, match="weight is already quantised, as int8"):
            nn.quantize_module(layer, **{"format": "int8"} | arguments)


@pytest.mark.parametrize(
    "compute", [parametrizations.weight_norm, lambda x: prune.l1_unstructured(x, "weight", 0.5)]
)
def test_a_computed_weight_is_refused(compute):
    with pytest.raises(ValueError, match="weight is computed by a parametrisation"):
        nn.quantize_module(compute(nn.FusedDense(8, 8)), "int8")
