"""blaslt.matmul: its epilogues, its scaled products and its refusals."""

import re

import pytest
import torch
from torch.nn import functional as F

from grouped_gemm import blaslt
from grouped_gemm.blaslt import EPILOGUES, matmul, unpack_relu_mask
from grouped_gemm.blaslt._call import checked
from grouped_gemm.blaslt._matmul import op
from support import (
    BF16,
    CAPABILITY,
    FP16,
    FP32,
    FP64,
    ROOT,
    assert_same,
    capture,
    no_synchronisation,
)

gpu = pytest.mark.gpu
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
if torch.version.hip:
    E4M3, E5M2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
has_fp8 = pytest.mark.skipif(bool(CAPABILITY) and CAPABILITY < (8, 9), reason="this GPU has no FP8")
each_epilogue = pytest.mark.parametrize("epilogue", EPILOGUES)


def randn(*shape, dtype=BF16, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def assert_close(actual, exact, tolerance):
    assert actual.shape == exact.shape
    scale = exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=tolerance * scale)


def check_epilogue(epilogue, a, b, own=(), tolerance=0.01, c=None, **options):
    """The inputs have the batch `own`. A derivative's comes from the matching forward call."""
    if torch.version.hip and (re.search("RELU_AUX|DRELU", epilogue) or a.dtype == FP64):
        pytest.skip("hipBLASLt has no relu_aux and no fp64")
    takes, returns = EPILOGUES[epilogue].takes, EPILOGUES[epilogue].returns
    m, n, dtype = a.shape[-2], b.shape[-1], options.get("out_dtype", a.dtype)
    pre, inputs = options.get("alpha", 1) * a.double() @ b.double(), {}
    if c is not None:
        pre = pre + options.get("beta", 1) * c.double()
    if "bias" in takes:
        inputs["bias"] = randn(*own, n, dtype=options.pop("bias_dtype", dtype))
        pre = pre + inputs["bias"].double().unsqueeze(-2)
    if epilogue.startswith("D"):
        x, w = randn(*own, m, 8, dtype=a.dtype), randn(8, n, dtype=a.dtype, scale=0.4)
        _, inputs = matmul(x, w, epilogue=epilogue[1:5] + "_AUX", out_dtype=dtype)
        forward = (x.double() @ w.double()).expand_as(pre)
    exact = {
        "RELU": lambda: F.relu(pre),
        "GELU": lambda: F.gelu(pre, approximate="tanh"),
        "DREL": lambda: pre * (forward > 0),
        "DGEL": lambda: torch.ops.aten.gelu_backward(pre, forward, approximate="tanh"),
    }.get(epilogue[:4], lambda: pre)()

    result = matmul(a, b, c, epilogue=epilogue, **inputs, **options)
    out, more = result if returns else (result, {})
    assert (out.dtype, tuple(more)) == (dtype, returns)
    assert_close(out, exact, tolerance)
    batch = exact.shape[:-2]
    sums = {
        "bgrada": a.double().sum(-1).expand(*batch, m),
        "bgradb": b.double().sum(-2).expand(*batch, n),
    }
    for name, value in more.items():
        if name == "relu_aux":
            clear = pre.abs() > 0.02  # it may round before it adds the bias
            assert_same(unpack_relu_mask(value, n) & clear, (pre > 0) & clear)
        else:
            assert_close(
                value, pre if name == "gelu_aux" else sums.get(name, exact.sum(-2)), tolerance
            )


@gpu
@each_epilogue
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
def test_each_epilogue_in_each_type(epilogue, dtype):
    tolerance = {BF16: 0.01, FP16: 0.002}.get(dtype, 1e-3 if "GELU" in epilogue else 1e-5)
    a, b = randn(136, 72, dtype=dtype), randn(72, 200, dtype=dtype, scale=0.12)
    check_epilogue(epilogue, a, b, tolerance=tolerance)


@gpu
@each_epilogue
@pytest.mark.parametrize(
    "shape", [(48, 40, 64), (37, 21, 131), (1, 1, 1), (5, 0, 9), (0, 8, 9), (5, 8, 0)]
)
def test_each_epilogue_in_any_shape_and_layout(epilogue, shape):
    m, k, n = shape
    for a in (randn(m, k + 1)[:, 1:], randn(k, m).T):
        for b in (randn(k, n, scale=0.2), randn(n, k, scale=0.2).T):
            check_epilogue(epilogue, a, b, tolerance=0.05 if m == 1 else 0.01)


@gpu
@each_epilogue
@pytest.mark.parametrize("batches", [[(3,), (3,), (3,)], [(3,), (), ()], [(2, 1), (3,), (2, 3)]])
def test_each_epilogue_on_batches(epilogue, batches):
    check_epilogue(
        epilogue, randn(*batches[0], 40, 24), randn(*batches[1], 24, 136, scale=0.2), batches[2]
    )


@gpu
@each_epilogue
def test_each_epilogue_with_alpha_beta_and_c(epilogue):
    a, b = randn(2, 40, 24), randn(24, 136, scale=0.2)
    c = randn(2, 40, 136)
    before = c.clone()
    check_epilogue(epilogue, a, b, c=c, alpha=0.5, beta=-2)
    check_epilogue(epilogue, a, b, c=c[0, 0])
    assert_same(c, before)


@gpu
@pytest.mark.parametrize(
    ("epilogue", "dtype", "options"),
    [
        *((name, BF16, {"out_dtype": FP32}) for name in EPILOGUES),
        *(("GELU_BIAS", BF16, {"bias_dtype": other}) for other in (FP16, FP32)),
        *(("BIAS", FP16, {"bias_dtype": other, "out_dtype": FP32}) for other in (FP16, BF16)),
        *(("GELU_AUX", BF16, {"aux_dtype": other}) for other in (FP16, FP32)),
        ("GELU_AUX_BIAS", FP16, {"aux_dtype": FP16, "out_dtype": FP32}),
        ("BIAS", FP32, {"bias_dtype": BF16}),
    ],
)
def test_mixed_types_are_right_or_refused_by_name(epilogue, dtype, options):
    try:
        check_epilogue(
            epilogue, randn(64, 32, dtype=dtype), randn(32, 128, dtype=dtype, scale=0.2), **options
        )
    except ValueError as error:
        assert re.search(r"BLASLt cannot do a torch.* epilogue \w+, out_dtype", str(error))
        assert options.get("out_dtype") != FP32 or "aux_dtype" in options


def narrow(*shape, dtype):
    return randn(*shape, dtype=dtype, scale=20 if dtype == torch.int8 else 1)


def scalar(value):
    return torch.tensor(value, device="cuda")


each_narrow_pair = pytest.mark.parametrize(
    "types",
    [
        (torch.int8, torch.int8),
        *(pytest.param(pair, marks=has_fp8) for pair in [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)]),
    ],
)


@gpu
@each_narrow_pair
@pytest.mark.parametrize("out_dtype", [BF16, FP16, FP32, None])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [((), 64, 128, 48), ((), 7, 21, 13), ((3,), 9, 32, 16), ((), 3, 0, 16)],
)
def test_scaled_products(types, out_dtype, batch, m, k, n):
    """None stands for the operands' own type, which saturates."""
    a, b = narrow(*batch, m, k, dtype=types[0]), narrow(k, n, dtype=types[1])
    unit = 0.05 if a.dtype == torch.int8 else 1
    scales = {
        "scale_a": scalar(0.3 * unit),
        "scale_b": scalar([0.7 * unit]),
        "scale_out": scalar(40.0),
    }
    bias = randn(*batch, n, dtype=out_dtype or BF16)
    for names in (["scale_b"], ["scale_a", "bias"], [*scales, "bias"]):
        given = {name: (scales | {"bias": bias})[name] for name in names}
        with no_synchronisation():
            actual = matmul(a, b, out_dtype=out_dtype or a.dtype, **given)
        scale_a, scale_b, scale_out = (given.get(name, 1) for name in scales)
        exact = scale_a * scale_b * (a.double() @ b.double())
        exact = scale_out * (exact + bias.unsqueeze(-2) if "bias" in given else exact)
        if out_dtype is None:
            limits = (torch.finfo if a.is_floating_point() else torch.iinfo)(a.dtype)
            exact = exact.clamp(limits.min, limits.max)
            torch.testing.assert_close(actual.double(), exact, rtol=0.13, atol=0.51)
        else:
            assert_close(actual, exact, {BF16: 0.01, FP16: 0.002, FP32: 5e-4}[out_dtype])


@gpu
@has_fp8
@pytest.mark.parametrize("out_dtype", [BF16, E4M3])
def test_fp8_takes_the_librarys_epilogues_with_wider_companions(out_dtype):
    a, b, bias = narrow(64, 64, dtype=E4M3), narrow(64, 128, dtype=E4M3), randn(128)
    out, aux = matmul(
        a, b, scale_a=scalar(0.2), epilogue="GELU_AUX_BIAS", bias=bias, out_dtype=out_dtype
    )
    pre = 0.2 * a.double() @ b.double() + bias
    assert (out.dtype, aux["gelu_aux"].dtype) == (out_dtype, BF16)
    assert_close(aux["gelu_aux"], pre, 0.01)
    assert_close(out, F.gelu(pre, approximate="tanh"), 0.01 if out_dtype == BF16 else 0.07)


@gpu
@has_fp8
@pytest.mark.parametrize("amax", [False, True])
@pytest.mark.parametrize("addend", [None, "bias", "c"])
def test_an_fp8_aux_has_a_scale_and_a_peak(amax, addend):
    a, b, row = narrow(70, 64, dtype=E4M3), narrow(64, 128, dtype=E4M3), randn(128).half()
    options = {"epilogue": "GELU_AUX" + "_BIAS" * (addend == "bias"), "aux_amax": amax}
    options |= {"out_dtype": E4M3, "aux_dtype": E4M3} | ({addend: row} if addend else {})
    for size in (0.2, 0.02):  # so that a peak left from before would show
        out, aux = matmul(a, b, scale_a=scalar(size), scale_aux=scalar(4.0), **options)
        pre = size * a.double() @ b.double() + (row if addend else 0)
        assert_close(out, F.gelu(pre, approximate="tanh"), 0.07)
        assert aux["gelu_aux"].dtype == E4M3
        assert_close(aux.pop("gelu_aux"), 4 * pre, 0.07)
        peak = {"gelu_aux_amax": pre.abs().max().float()} if amax else {}
        torch.testing.assert_close(aux, peak, rtol=0.01, atol=0)


@gpu
@has_fp8
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_fp8_result_takes_a_wider_c(dtype):
    a, b, c = narrow(64, 64, dtype=E4M3), narrow(64, 128, dtype=E4M3), randn(64, 128).to(dtype)
    out = matmul(a, b, c, scale_a=scalar(0.02), out_dtype=E4M3)
    assert_close(out, 0.02 * a.double() @ b.double() + c, 0.07)


@gpu
def test_int8_sums_are_exact():
    a, b = (
        torch.randint(-128, 128, shape, device="cuda").char() for shape in [(33, 4099), (4099, 7)]
    )
    assert_same(matmul(a, b, out_dtype=torch.int32), (a.double() @ b.double()).int())


@gpu
@each_narrow_pair
@pytest.mark.parametrize("out_dtype", [BF16, FP32])
@pytest.mark.parametrize("sizes", [[30, 0, 1, 100], [0, 0, 0, 0], [3, 5] * 10])
@pytest.mark.parametrize(("k", "n", "own"), [(64, 32, True), (21, 13, False)])
def test_scaled_products_per_expert(types, out_dtype, sizes, k, n, own):
    experts = len(sizes)
    a, b = narrow(sum(sizes) + 3, k, dtype=types[0]), narrow(experts, n, k, dtype=types[1]).mT
    scale_b, scale_out = (torch.rand([experts] * own, device="cuda") for _ in range(2))
    bias = randn(*[experts] * own, n, scale=10)
    scales = {"scale_a": scalar(0.1), "scale_b": scale_b, "scale_out": scale_out}
    actual = matmul(a, b, bias=bias, batch_sizes=torch.tensor(sizes), out_dtype=out_dtype, **scales)
    each = (
        a[:-3].double().split(sizes),
        b.double(),
        bias.expand(experts, n),
        scale_b.expand(experts),
        scale_out.expand(experts),
    )
    exact = torch.cat([o * (0.1 * s * x @ w + c) for x, w, c, s, o in zip(*each, strict=True)])
    assert_close(actual[:-3], exact, 0.01 if out_dtype == BF16 else 5e-4)
    assert not actual[-3:].any()


@gpu
@has_fp8
def test_a_graph_replays_with_a_new_scale_and_two_e5m2_operands_are_refused():
    a, b, scale = narrow(32, 32, dtype=E4M3), narrow(32, 32, dtype=E4M3), scalar(1.0)
    graph, replayed = capture(lambda: matmul(a, b, scale_a=scale))
    scale.fill_(3)
    graph.replay()
    assert_same(replayed, matmul(a, b, scale_a=scale))
    if not torch.version.hip:
        with pytest.raises(ValueError, match=r"cuBLASLt cannot do a torch\.float8_e5m2"):
            matmul(a.float().to(E5M2), b.float().to(E5M2))


@gpu
def test_every_listed_algorithm_runs():
    a, b, options = randn(512, 2048), randn(2048, 256, scale=0.03), {"epilogue": "RELU"}
    names = blaslt.algorithms(a, b, **options)
    print(*names, sep="\n")
    assert len(set(names)) == len(names) > 1
    assert torch.version.hip or any(re.search(r"tile \d+x\d+", name) for name in names)
    for index in range(len(names)):
        check_epilogue("RELU", a, b, algorithm=index)
    with pytest.raises(ValueError, match=f"algorithm {len(names)}: it has {len(names)} algorithms"):
        matmul(a, b, algorithm=len(names), **options)
    by_index = matmul(a, b, algorithm=len(names) - 1, **options)
    assert_same(matmul(a, b, algorithm=names[-1], **options), by_index)
    with pytest.raises(ValueError, match="algorithm 'fastest': it has no such algorithm"):
        matmul(a, b, algorithm="fastest", **options)


@gpu
def test_opcheck():
    call = checked(randn(2, 5, 16), randn(16, 21), epilogue="GELU_AUX_BIAS", bias=randn(21))
    torch.library.opcheck(op, tuple(call))


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_meta_tensors_compile_as_one_graph():
    def function(a, b):
        out, aux = matmul(a, b, epilogue="RELU_AUX")
        return aux["relu_aux"], matmul(a, b, epilogue="DRELU_BGRAD", **aux)[1]["drelu_bgrad"], out

    torch.compiler.reset()
    outputs = torch.compile(function, fullgraph=True, backend="eager")(meta(3, 5, 8), meta(8, 130))
    assert [x.shape for x in outputs] == [(3, 5, 32), (3, 130), (3, 5, 130)]


INT8 = {"a": meta(5, 8, dtype=torch.int8), "b": meta(8, 6, dtype=torch.int8)}
ONE = meta(dtype=FP32)


@pytest.mark.parametrize(
    "options",
    [
        {"c": meta(6), "alpha": 2.0, "beta": 0.5, "bias": meta(6)},
        INT8 | {"scale_a": ONE, "scale_out": ONE, "bias": meta(6)},
        INT8 | {"b": meta(2, 8, 6, dtype=torch.int8), "batch_sizes": torch.tensor([2, 3])},
    ],
)
def test_each_kind_of_call_compiles_as_one_graph(options):
    torch.compiler.reset()
    compiled = torch.compile(matmul, fullgraph=True, backend="eager")
    out = compiled(**{"a": meta(5, 8), "b": meta(8, 6)} | options)
    assert (out.shape, out.dtype) == ((5, 6), BF16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epilogue": "relu"}, "epilogue is 'relu'; expected one of BIAS, RELU"),
        ({"epilogue": "GELU_BIAS"}, "bias is None; expected a tensor, which epilogue GELU_BIAS"),
        (
            {"epilogue": "RELU", "bias": meta(6)},
            "bias is given; expected none, since epilogue RELU",
        ),
        ({"epilogue": "DGELU", "relu_aux": meta(5, 16)}, "gelu_aux is None"),
        ({"gelu_aux": meta(5, 6)}, "gelu_aux is given; expected none, since there is no epilogue"),
        ({"bias": meta(5)}, "bias has shape [5]; expected [N=6]"),
        ({"bias": meta(2, 6), "a": meta(3, 5, 8)}, "expected [batch=3, N=6]"),
        (
            {"epilogue": "DGELU", "gelu_aux": meta(6, 5)},
            "gelu_aux has shape [6, 5]; expected [M=5, N=6]",
        ),
        ({"epilogue": "DRELU", "relu_aux": meta(5, 16)}, "relu_aux is torch.bfloat16"),
        ({"epilogue": "DRELU", "relu_aux": meta(5, 1, dtype=torch.uint8)}, "mask bytes=16"),
        ({"aux_dtype": FP32}, "aux_dtype is given; expected none, since no gelu_aux is returned"),
        ({"epilogue": "GELU_AUX", "aux_dtype": E4M3}, "expected FP8 only with FP8 operands"),
        ({"epilogue": "GELU_AUX", "aux_amax": True}, "no gelu_aux is returned in FP8"),
        ({"a": meta(8)}, "a has shape [8]; expected [M, K]"),
        ({"b": meta(7, 6)}, "b has shape [7, 6]; expected [K=8, N]"),
        ({"a": meta(2, 5, 8), "b": meta(3, 8, 6)}, "expected a batch that broadcasts"),
        ({"b": meta(8, 6, dtype=FP16)}, "b is torch.float16; expected torch.bfloat16"),
        ({"b": torch.zeros(8, 6, dtype=BF16)}, "b is on cpu"),
        ({"b": meta(8, 6).requires_grad_()}, "b requires grad, but blaslt.matmul has no autograd"),
        ({"c": meta(5, 5)}, "c has shape [5, 5]; expected one that fits [5, 6]"),
        ({"beta": 2}, "beta is 2, but c is None"),
        ({"alpha": ONE}, "alpha is a Tensor; expected a real number"),
        ({"out_dtype": FP16}, "out_dtype is torch.float16"),
        ({"algorithm": -1}, "algorithm is -1"),
        ({"algorithm": ""}, "algorithm is ''"),
        (
            {"scale_a": ONE},
            "scale_a is given; expected none, since the operands are torch.bfloat16",
        ),
        (INT8 | {"scale_a": 2.0}, "scale_a is a float; expected a tensor"),
        (INT8 | {"scale_b": meta(6, dtype=FP32)}, "scale_b has shape [6]; expected []"),
        (
            INT8 | {"epilogue": "RELU"},
            "epilogue is given; expected none, since int8 and batch_sizes",
        ),
        (
            INT8 | {"scale_out": ONE, "out_dtype": torch.int32},
            "an int32 result holds the bare sums",
        ),
        (INT8 | {"batch_sizes": torch.tensor([5])}, "b has shape [8, 6]; expected [E, K=8, N]"),
        ({"a": torch.zeros(5, 8), "b": torch.zeros(8, 6)}, "it needs a GPU, and the device is cpu"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        matmul(**{"a": meta(5, 8), "b": meta(8, 6)} | change)


def test_the_docs_hold_the_table_of_epilogues():
    def names(keys):
        return ", ".join(f"`{key}`" for key in keys)

    rows = [
        f"| `{name}` | `{e.result}` | {names(e.takes)} | {names(e.returns)} |".replace("|  ", "| ")
        for name, e in EPILOGUES.items()
    ]
    assert len(rows) == 15
    assert "\n".join(rows) in (ROOT / "docs" / "blaslt.md").read_text()
