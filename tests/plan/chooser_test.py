"""The plan that each call gets, on every GPU that the docs name, without that GPU."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grouped_gemm import gmm, linear, mlp, moe, plan, quantize, runtime
from grouped_gemm.backends import torch_steps
from grouped_gemm.plan._runner import Runner
from grouped_gemm.steps import Launch
from machines import amd, gpu, names, plans
from support import BF16, FP16, FP32, FP64, Target, each_mode, flags, operands, reference_gmm

GPUS = [70, 75, 80, 86, 89, 90, 100, 103, 120]


def meta(*shape, dtype=BF16, trains=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)


def product_plan(machine, dtype=BF16, experts=8, host_sizes=False, **options):
    sizes = torch.zeros(experts, dtype=torch.int32, device="cpu" if host_sizes else "meta")
    a, b = meta(64, 32, dtype=dtype), meta(experts, 32, 16, dtype=dtype)
    return plans(machine, lambda: gmm(a, b, sizes, **options))[0]


def chosen(*arguments, **options):
    return names(product_plan(*arguments, **options))[-1].partition(".")[0]


def layer_plans(machine, tokens=4096, inner=512, dtype=BF16, format=None, trains=True, **options):
    new = partial(meta, dtype=dtype, trains=trains)
    up, down = new(8, 2 * inner, 256), new(8, 256, inner)
    if format:
        up, down = quantize(up, format), quantize(down, format)
    routing = meta(tokens, 2, dtype=torch.int64), new(tokens, 2)
    return plans(machine, lambda: moe(new(tokens, 256), *routing, up, down, **options))


@pytest.mark.parametrize(
    ("sm", "bf16", "fp16"),
    [
        (70, "torch", "blaslt"),
        (75, "torch", "cutlass"),
        (80, "cutlass", "cutlass"),
        (86, "cutlass", "cutlass"),
        (89, "cutlass", "cutlass"),
        (90, "hopper", "hopper"),
        (100, "grouped_mm", "cutlass"),
        (103, "grouped_mm", "cutlass"),
        (120, "cutlass", "cutlass"),
    ],
)
def test_the_default_on_each_gpu(sm, bf16, fp16):
    found = [chosen(gpu(sm), dtype) for dtype in (BF16, FP16, FP32, FP64)]
    assert found == [bf16, fp16, "cutlass" if sm >= 75 else "blaslt", "blaslt"]
    assert chosen(gpu(sm), FP32, host_sizes=True) == "blaslt"


@pytest.mark.parametrize("option", [{"out_dtype": FP32}, {"experts": 1024}])
def test_what_torchs_op_lacks_goes_to_cutlass(option):
    assert chosen(gpu(100), **option) == "cutlass"
    with pytest.raises(ValueError, match="'grouped_mm' cannot run this: torch's op"):
        chosen(gpu(100), backend="grouped_mm", **option)


def test_a_bias_and_an_fp32_sum_are_passes_after_torchs_op():
    native = ["grouped_mm.find_ends", "torch.grouped_mm", "grouped_mm.zero_gaps"]
    assert names(product_plan(gpu(100), bias=meta(8, 16))) == [*native, "torch.add_bias"]
    a, b, sizes = meta(64, 32), meta(64, 16), meta(8, dtype=torch.int32)
    for out in (meta(8, 32, 16, dtype=FP32), meta(8, 16, 32, dtype=FP32).mT):
        call = partial(gmm, a, b, sizes, trans_a=True, out=out, accumulate=True)
        assert names(plans(gpu(100), call)[0]) == [*native, "torch.add"]


def test_the_bias_pass_leaves_unused_rows_alone():
    matrix, bias = torch.ones(6, 2), torch.tensor([[1.0, 2], [3, 4], [5, 6]])
    torch_steps.add_bias(matrix, bias, torch.tensor([1, 0, 3], dtype=torch.int32))
    assert matrix.tolist() == [[2, 3], [6, 7], [6, 7], [6, 7], [1, 1], [1, 1]]


def test_a_b200_says_why_it_runs_the_older_kernel():
    assert product_plan(gpu(100)).warnings == product_plan(gpu(100), FP32).warnings == []
    assert "it takes torch.bfloat16, and" in product_plan(gpu(100), FP16).warnings[0]
    assert "needs torch 2.9" in product_plan(gpu(100, torch_version=(2, 8))).warnings[0]


@pytest.mark.parametrize(("sm", "name"), [(86, "cutlass"), (90, "hopper"), (121, "cutlass")])
def test_machine_code_runs_on_an_older_driver_of_its_major_version(sm, name):
    assert chosen(gpu(sm, "8.0+PTX 9.0 10.0 12.0", toolkit=(13, 4))) == name


@pytest.mark.parametrize(("sm", "name"), [(100, "grouped_mm"), (103, "cutlass")])
def test_a_torch_for_cuda_12_8_has_no_grouped_op_for_sm_103(sm, name):
    assert chosen(gpu(sm, torch_cuda=(12, 8))) == name


def test_an_amd_gpu_defaults_to_torch_and_may_opt_in():
    assert (chosen(amd()), chosen(amd(), backend="blaslt")) == ("torch", "blaslt")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        chosen(amd(), backend="cutlass")
    assert chosen(amd(platform="cuda")) == "torch"
    with pytest.raises(ValueError, match="GROUPED_GEMM_TARGET=rocm"):
        chosen(amd(platform="cuda"), backend="blaslt")


@pytest.mark.parametrize("built", ["gfx90a", "gfx90a gfx942:xnack-"])
@pytest.mark.parametrize("backend", [None, "blaslt"])
def test_amd_step_kernels_run_only_if_built_for_it_and_asked_for(built, backend):
    forward, backward = map(names, layer_plans(amd(built), backend=backend))
    expected = "gfx942" in built and backend == "blaslt"
    assert ["sort" in forward, "differentiate" in backward] == [expected] * 2


@pytest.mark.parametrize(
    ("built", "dtype", "cause"),
    [("8.0+PTX", BF16, "TORCH_CUDA_ARCH_LIST=9.0"), ("9.0", FP64, "inputs are torch.float64")],
)
def test_a_slower_path_warns_with_the_cause(built, dtype, cause):
    assert [cause in text for text in product_plan(gpu(90, built), dtype).warnings] == [True]


def test_sizes_on_the_host_cost_a_loop_nothing():
    assert product_plan(gpu(90), FP32, host_sizes=True).warnings == []


def test_the_layer_on_an_h100():
    forward, backward = map(names, layer_plans(gpu(90)))
    assert forward == ["sort", "hopper.activate+gather", "hopper.product", "combine"]
    assert backward == [
        *("hopper.differentiate+gather", "hopper.product+gather"),
        *("hopper.product", "combine", "hopper.product+gather"),
    ]


def test_wide_experts_gather_by_a_pass_unless_the_rows_are_few():
    forward, backward = map(names, layer_plans(gpu(90), inner=2048))
    assert (forward.count("gather"), backward.count("gather")) == (1, 2)
    forward, backward = map(names, layer_plans(gpu(90), tokens=500, inner=2048))
    assert "gather" not in forward + backward


@pytest.mark.parametrize(("precision", "in_load"), [(None, True), ("fp8", False)])
def test_a_forward_pass_of_middling_width_gathers_in_its_load(precision, in_load):
    (forward,) = layer_plans(gpu(90), inner=1024, trains=False, precision=precision)
    assert any(name.endswith("+gather") for name in names(forward)) == in_load


@pytest.mark.parametrize(("inner", "most_tokens"), [(768, 8), (12288, 2)])
def test_the_larger_the_experts_the_fewer_slots_may_repeat_one(inner, most_tokens):
    torch.use_deterministic_algorithms(False)
    stacks = [quantize(meta(128, *shape), "int4") for shape in [(2 * inner, 2048), (2048, inner)]]
    for tokens in (most_tokens, most_tokens + 1):
        routing = meta(tokens, 8, dtype=torch.int64), meta(tokens, 8)
        (forward,) = plans(gpu(90), partial(moe, meta(tokens, 2048), *routing, *stacks))
        assert ("few_slots.up" in names(forward)) == (tokens == most_tokens)


def test_tokens_that_span_64_gib_gather_by_a_pass():
    def gathers_by_a_pass(stride):
        x, ids = meta(1024, stride)[:, :256], meta(1024, 1, dtype=torch.int64)
        call = partial(moe, x, ids, meta(1024, 1), meta(8, 512, 256), meta(8, 256, 256))
        return "gather" in names(plans(gpu(90), call)[0])

    assert gathers_by_a_pass(2**25)
    assert not gathers_by_a_pass(2**25 - 16)


@pytest.mark.parametrize("sm", [80, 86, 89, 90, 120])
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_each_pass_is_one_call(sm, format, tokens):
    for each in layer_plans(gpu(sm), tokens, format=format):
        assert [type(stage.work) for stage in each.stages] == [list], str(each)


@pytest.mark.parametrize("sm", GPUS)
@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_gpu_keeps_only_the_pre_activation_and_the_routing(sm, format, dtype):
    forward, _ = layer_plans(gpu(sm), dtype=dtype, format=format)
    kept = [str(forward.buffers[i]).partition("[")[2] for i in forward.outputs[1:] if i]
    assert kept == ["M, 1024]", "M]", "M]", "T, 2]", "8]"]
    assert ("torch.activate" in names(forward)) == (sm < 75 or dtype == FP32)


def test_temporaries_that_are_not_in_use_at_once_share_memory():
    (stage,) = layer_plans(gpu(90), 20_000, inner=2048)[1].stages
    sorted_rows = [region for x, region in stage.temporaries.items() if x.shape[1] == 256]
    assert sorted_rows == [sorted_rows[0]] * 3


@pytest.mark.parametrize(("tokens", "lent"), [(2048, True), (2049, False)])
def test_the_activation_lies_in_ups_gradient_if_it_fits(tokens, lent):
    backward = layer_plans(gpu(90), tokens, inner=2048)[1]
    (scaled,) = (x.arguments["scaled"] for x in backward.instructions() if "scaled" in x.arguments)
    assert (scaled.buffer == backward.outputs[1]) == lent


def test_few_rows_take_the_warp_level_kernel():
    torch.use_deterministic_algorithms(False)
    for tokens, name in ((4, "cutlass.quantized"), (4096, "hopper.quantized")):
        (forward,) = layer_plans(gpu(90), tokens, format="int4", trains=False)
        assert names(forward) == ["sort", f"{name}+gather", name, "combine"]


@pytest.mark.parametrize("sm", [80, 90, 120])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_one_token_takes_the_kernels_for_few_slots_unless_its_bits_must_hold(sm, format):
    for deterministic in (True, False):
        torch.use_deterministic_algorithms(deterministic)
        (forward,) = layer_plans(gpu(sm), 1, format=format, trains=False)
        assert (names(forward) == ["few_slots.up", "few_slots.down"]) != deterministic
        assert not any(step.arguments.get("may_split") for step in forward.instructions())


def test_a_large_dense_mlp_is_one_call_for_each_pass():
    new = partial(meta, trains=True)
    tensors, biases = (new(16384, 768), new(3072, 768), new(768, 3072)), (new(3072), new(768))
    call = partial(mlp, *tensors, up_bias=biases[0], down_bias=biases[1], activation="gelu_tanh")
    forward, backward = map(names, plans(gpu(90), call))
    assert forward == ["hopper.activate", "blaslt.matmul"]
    assert backward == ["hopper.differentiate_dense", "hopper.column_sums", *["blaslt.matmul"] * 3]


@pytest.mark.parametrize("sm", [80, 89, 100, 120])
def test_off_hopper_a_dense_mlp_trains_by_the_librarys_epilogues(sm):
    new = partial(meta, trains=True)
    tensors, biases = (new(4096, 768), new(3072, 768), new(768, 3072)), (new(3072), new(768))
    call = partial(mlp, *tensors, up_bias=biases[0], down_bias=biases[1], activation="gelu_tanh")
    steps = [step for each in plans(gpu(sm), call) for step in each.instructions()]
    fused = [
        step.arguments["epilogue"]
        for step in steps
        if step.name != "torch.multiply" and step.name != "torch.outer"
    ]
    assert fused == ["GELU_AUX_BIAS", "DGELU_BGRAD", "BGRADA"]


def test_a_t4_keeps_the_sizes_on_the_gpu():
    forward, backward = layer_plans(gpu(75), dtype=FP16)
    assert names(forward) == [
        "sort",
        "gather",
        "cutlass.product",
        "activate",
        "cutlass.product",
        "combine",
    ]
    assert not any(name.startswith("torch.") for name in names(backward))
    assert "TORCH_CUDA_ARCH_LIST=7.5" in product_plan(gpu(75, "8.0+PTX"), FP16).warnings[0]
    assert "bfloat16 from sm_80 on" in product_plan(gpu(75), BF16).warnings[0]
    with pytest.raises(RuntimeError, match=r"TORCH_CUDA_ARCH_LIST=8\.6"):
        product_plan(gpu(86, "7.5+PTX"))


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_quantised_linear_with_every_option_is_one_launch(sm, rows):
    torch.use_deterministic_algorithms(False)
    options = {"residual": meta(rows, 2048), "multiply_residual": True, "final_relu": True}
    weight = quantize(meta(4096, 4096), "int4")
    call = partial(
        linear, meta(rows, 4096), weight, meta(rows, 4096), activation="swiglu", **options
    )
    assert list(map(names, plans(gpu(sm), call))) == [["cutlass.quantized"]]


@pytest.mark.parametrize(
    ("rows", "launches"),
    [
        (16, ["cutlass.quantized"]),
        (128, ["hopper.quantized", "hopper.add_splits"]),
        (8192, ["hopper.quantized"]),
    ],
)
def test_a_quantised_linear_takes_the_kernel_that_suits_its_rows(rows, launches):
    torch.use_deterministic_algorithms(False)
    call = partial(linear, meta(rows, 4096), quantize(meta(4096, 4096), "int4"))
    assert names(plans(gpu(90), call)[0]) == launches


@pytest.mark.parametrize(("sms", "splits"), [(132, 4), (114, 3), (78, 2)])
def test_the_depth_is_split_for_the_gpus_own_sms(sms, splits):
    torch.use_deterministic_algorithms(False)
    call = partial(linear, meta(128, 4096), quantize(meta(4096, 4096), "int4"))
    assert plans(gpu(90, sms=sms), call)[0].instructions()[0].arguments["splits"] == splits


def test_a_dense_product_needs_no_kernels():
    call = partial(linear, meta(8192, 1024), meta(4096, 1024), activation="relu")
    (found,) = plans(gpu(90, build="missing"), call)
    assert names(found) == ["torch.multiply", "torch.activate"]


def test_a_plan_says_why_each_faster_choice_was_refused():
    text = str(layer_plans(gpu(86), inner=2048)[0])
    assert "layer(x bfloat16[T, 256], up bfloat16[8, 4096, 256]," in text
    assert "not hopper: it runs on sm_90 only, and this GPU is sm_86" in text
    assert "not activate in cutlass's epilogue: it fuses gather" in text
    assert "cutlass.product" in text


@given(
    st.integers(0, 20_000),
    st.sampled_from([{}, {"format": "int4"}, {"precision": "fp8"}]),
    st.sampled_from([512, 2048]),
)
def test_a_plan_is_the_same_all_over_its_range(tokens, options, inner):
    for found in layer_plans(gpu(90), tokens, inner, **options):
        assert 2 * tokens in found.rows
        for rows in (found.rows[0], found.rows[-1]):
            other = plan.choose(found.spec, rows, gpu(90))
            assert (other.rows, other.instructions()) == (found.rows, found.instructions())


@pytest.mark.parametrize("backend", ["hopper", "cutlass", "grouped_mm", "blaslt"])
@pytest.mark.parametrize("inner", [512, 13])
def test_the_compiled_module_takes_the_plans(backend, inner):
    built = runtime.machine(torch.device("cpu"))
    if not built.has("hopper.product"):
        pytest.skip("built without the Hopper kernel")
    formats = [None, "int4", "fp8"] if backend in ("hopper", "cutlass") else [None]
    variants = [{"format": format} for format in formats]
    if backend == "hopper":
        variants += [{"format": format, "precision": "fp8"} for format in (None, "fp8")]
    for options in variants:
        for each in layer_plans(gpu(90), inner=inner, backend=backend, **options):
            assert Runner(each).rows == each.rows


def test_fp8_on_hopper_casts_before_each_product_and_keeps_the_weight_gradients():
    forward, backward = map(names, layer_plans(gpu(90), precision="fp8"))
    casts = ["fp8.cast_weight", "fp8.cast_rows"]
    first = forward.index(casts[0])
    assert forward[first:][:6] == [
        *casts,
        "hopper.fp8_activate+gather",
        *casts,
        "hopper.fp8_product",
    ]
    assert [name.partition("+")[0] for name in backward if name.startswith("hopper")] == [
        "hopper.fp8_differentiate",
        "hopper.product",
        "hopper.fp8_product",
        "hopper.product",
    ]


def test_the_kernels_for_few_slots_cast_their_rows_but_no_weights():
    torch.use_deterministic_algorithms(False)
    options = {"trains": False, "precision": "fp8"}
    (forward,) = layer_plans(gpu(90), 1, format="fp8", **options)
    assert [step.arguments["casts"] for step in forward.instructions()] == [True, True]
    assert "hopper.fp8_product" in names(layer_plans(gpu(90), 1, **options)[0])


@pytest.mark.parametrize("tokens", [1, 4096])
def test_of_rows_that_arrive_in_fp8_only_the_activation_is_cast(tokens):
    torch.use_deterministic_algorithms(False)
    x, routing = meta(tokens, 256, dtype=torch.float8_e4m3fn), meta(tokens, 2, dtype=torch.int64)
    stacks = quantize(meta(8, 1024, 256), "fp8"), quantize(meta(8, 256, 512), "fp8")
    options = {"x_scales": meta(tokens, 2), "precision": "fp8"}
    (forward,) = plans(gpu(90), lambda: moe(x, routing, meta(tokens, 2), *stacks, **options))
    expected = ["fp8.order_rows", "hopper.fp8_activate", "fp8.cast_rows", "hopper.fp8_product"]
    assert [x for x in names(forward) if "fp8" in x] == expected


@pytest.mark.parametrize("tokens", [16, 4096])
def test_fp8_weights_multiply_in_fp8_in_any_batch(tokens):
    (forward,) = layer_plans(gpu(90), tokens, format="fp8", trains=False, precision="fp8")
    products = [name.partition("+")[0] for name in names(forward) if "fp8" in name]
    assert products[::2] == ["fp8.cast_rows"] * 2
    assert products[1::2] == ["hopper.fp8_activate", "hopper.fp8_product"]


@pytest.mark.parametrize("format", [None, "fp8"])
@pytest.mark.parametrize("machine", [gpu(80), gpu(89), gpu(120), amd()])
def test_another_gpu_runs_its_usual_products_and_says_so(machine, format):
    found = layer_plans(machine, format=format, precision="fp8")
    assert list(map(names, found)) == list(map(names, layer_plans(machine, format=format)))
    assert any("although precision is 'fp8'" in text for text in found[0].warnings)


@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_gradient_buffer_is_added_to_by_its_product(sm, dtype):
    buffers = meta(8, 1024, 256, dtype=dtype), meta(8, 256, 512, dtype=dtype)
    backward, *products = layer_plans(
        gpu(sm), grad_buffers=buffers, backend="cutlass" if sm == 100 else None
    )
    assert not any(x.shape[0] == 8 and len(x.shape) == 3 for x in backward.buffers.values())
    assert len(products) == 2
    for each in products:
        *before, product = each.instructions()
        assert product.arguments["accumulate"]
        assert product.arguments["out"].buffer == len(each.spec.operands) - 1
        assert [step.name for step in before] == ["gather"] * (dtype == FP32 and sm != 90)
        if runtime.machine(torch.device("cpu")).has("hopper.product"):
            assert Runner(each).rows == each.rows


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its grouped op has no CPU side")
@each_mode
@pytest.mark.parametrize(("k", "unused"), [(32, 0), (32, 5), (33, 5)])
def test_the_cpu_takes_torchs_own_loop_where_the_operands_suit_it(mode, k, unused, steps):
    sizes = [9, 0, 1, 20]
    a, b = operands(Target(None, "cpu", FP32), mode, sizes, k, 16, unused)
    a[sum(sizes) :] = torch.nan
    found = gmm(a, b, torch.tensor(sizes), **flags(mode))
    torch.testing.assert_close(found, reference_gmm(a, b, sizes, mode))
    assert (steps[-1] == "torch.torchs_loop") == (k == 32)


@pytest.mark.parametrize("backend", [None, "hopper", "cutlass", "blaslt", "torch"])
@pytest.mark.parametrize("rows", [64, 2**16])
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_bias_gradient_goes_only_to_a_kernel_that_writes_it(backend, rows, precision):
    new = partial(meta, trains=True)
    options = {"activation": "gelu", "backend": backend, "precision": precision}
    inputs = new(rows, 64), new(4096, 64), new(64, 4096)
    backward = plans(gpu(90), lambda: mlp(*inputs, up_bias=new(4096), **options))[1]
    users = [
        (step.name, "grad_bias" in step.arguments)
        for step in backward.instructions()
        if backward.outputs[3] in [x.buffer for x in step.values()]
    ]
    assert users
    assert all(name == "hopper.differentiate_dense" for name, is_fused in users if is_fused)


def head_starts(plan):
    """The launches that read the sizes, or let the next one, before the last has ended."""
    launches = [x for x in plan.instructions() if isinstance(x, Launch)]
    return [x.name for x in launches if x.arguments.keys() & {"head_start", "is_early"}]


def test_a_product_has_a_head_start_only_once_its_sizes_are_written():
    serving = partial(layer_plans, gpu(90), trains=False)
    assert head_starts(serving()[0]) == ["hopper.product"]
    in_fp8 = serving(format="fp8", precision="fp8")[0]
    assert head_starts(in_fp8) == ["hopper.fp8_activate", "fp8.cast_rows", "hopper.fp8_product"]
    assert not any(map(head_starts, [serving(inner=0)[0], product_plan(gpu(90))]))
    # The caller's kernel may be writing the sizes, so this cast waits for it first.
    assert head_starts(product_plan(gpu(90), precision="fp8")) == ["hopper.fp8_product"]


@pytest.mark.parametrize("tokens", [8192, 8193])
def test_passes_over_many_sorted_rows_skip_those_of_dropped_slots(tokens):
    def listed(**options):
        last = layer_plans(gpu(90), tokens, **options)[-1].instructions()
        launches = [x for x in last if isinstance(x, Launch) and x.name != "spans"]
        return [(x.name, "rows" in x.arguments) for x in launches if "used" in x.arguments]

    many = tokens > 8192
    # The casts of tokens, which have `rows`, take them all.
    assert listed(format="fp8", precision="fp8", trains=False) == [("fp8.cast_rows", False)] * many
    assert listed(precision="fp8") == [("fp8.cast_rows", False)] * many
    assert listed(backend="cutlass") == [("differentiate", True)] * many
    assert listed() == []
