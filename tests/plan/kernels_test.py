"""The kernels' records against the docs, and every plan's launches against their launchers."""

import random
from functools import partial
from itertools import chain

import pytest
import torch

from grouped_gemm import autograd, gmm, linear, mlp, moe, nn, plan, quantize, runtime
from grouped_gemm.backends import DENSE_KERNELS, KERNELS, default_kernels, make_program
from grouped_gemm.functional import adapted_moe
from grouped_gemm.plan._runner import Runner
from grouped_gemm.steps import Launch, Layer, Rows, Value, Weights
from machines import GPU, amd, gpu, plans
from support import BF16, FP16, FP32, FP64, ROOT

BUILT = runtime.machine(torch.device("cpu"))
compiled = pytest.mark.skipif(not BUILT.has("hopper.product"), reason="built without all kernels")
TYPES = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP64: "fp64"}
MACHINES = {
    "H100 (sm_90)": gpu(90),
    "A100, RTX 30 and 40, L4, L40 (sm_80 to sm_89)": gpu(80),
    "B200, B300 (sm_100, sm_103)": gpu(100),
    "RTX 50 (sm_120) and later": gpu(120),
    "T4, RTX 20 (sm_75)": gpu(75),
    "V100 (sm_70)": gpu(70),
    "AMD": amd(),
    "CPU": BUILT,
}


def kernel_rows():
    for kernel in (*DENSE_KERNELS, *KERNELS):
        types = ", ".join(name for dtype, name in TYPES.items() if dtype in kernel.dtypes)
        rows = "any" if Rows.STARTS in kernel.rows else "packed"
        rows = "dense" if kernel.rows == Rows.DENSE else rows
        yield kernel.name, kernel.weights.value, rows, types, kernel.fusions.words()


def default_rows():
    kinds = [(dtype, Weights.PLAIN) for dtype in TYPES] + [(BF16, Weights.QUANTIZED)]
    for name, machine in MACHINES.items():
        yield name, *(f"`{default_kernels(machine, *kind)[0].backend}`" for kind in kinds)


@pytest.mark.parametrize("rows", [kernel_rows, default_rows])
def test_the_docs_tables_are_the_records(rows):
    """Paste the message into docs/backends.md."""
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows())
    assert f"--- |\n{table}\n" in (ROOT / "docs/backends.md").read_text(), table


def random_call(seed):
    pick = (dice := random.Random(seed)).choice
    dtype, trains = pick([BF16, BF16, FP16, FP32]), pick([False, True])
    format = pick([None, None, None, "int4", "fp8"])
    rows, hidden, inner = pick([1, 40, 128, 20_000]), pick([256, 4096, 100]), pick([13, 512, 4096])
    activation = pick(["swiglu", "relu", "gelu_tanh"])
    width = inner * (1 + (activation == "swiglu"))

    def new(*shape, dtype=dtype, maybe=False):
        x = torch.empty(shape, dtype=dtype, device="meta")
        absent = maybe and dice.random() < 0.5
        return None if absent else x.requires_grad_(trains and dtype.is_floating_point)

    def weight(*shape):
        symmetric = format != "int4" or pick([False, True])
        return quantize(new(*shape), format, symmetric=symmetric) if format else new(*shape)

    def layer(*stack):
        weights = {"up": weight(*stack, width, hidden), "down": weight(*stack, hidden, inner)}
        biases = new(*stack, width, maybe=True), new(*stack, hidden, maybe=True)
        return weights | {"up_bias": biases[0], "down_bias": biases[1], "activation": activation}

    x, sizes, ids = new(rows, hidden), new(8, dtype=torch.int32), new(rows, 2, dtype=torch.int64)
    fp8 = {"precision": pick([None, "fp8"])}
    ending = {"residual": new(rows, width, maybe=True), "final_relu": pick([False, True])}
    rounded = new(rows, hidden, dtype=torch.float8_e4m3fn)
    scaled = {"x_scales": new(rows), "expert_weights": new(rows, 2, dtype=FP32)}
    factors = [new(8, *x, dtype=FP32) for x in ((4, hidden), (width, 4), (4, inner), (hidden, 4))]
    adapted = Layer(x, *list(layer(8).values())[:4], new(rows, 2), *factors, ids)
    router = nn.MoE(hidden, 8, 8, 2, selection_bias=True, device="meta", dtype=dtype)
    return pick(
        [
            partial(gmm, x, weight(8, width, hidden), sizes, trans_b=True, **fp8),
            partial(linear, x, weight(width, hidden), new(width, maybe=True), **ending),
            partial(mlp, x, **layer(), **fp8),
            partial(mlp, x, batch_sizes=sizes, row_weights=new(rows), **layer(8), **fp8),
            partial(mlp, x, batch_sizes=sizes, starts=sizes, zero_unused=False, **layer(8), **fp8),
            partial(mlp, new(8, rows, hidden), batch_sizes=sizes, **layer(8), **fp8),
            partial(moe, x, ids, new(rows, 2), **layer(8), **fp8),
            torch.no_grad()(partial(moe, rounded, ids, **scaled, **layer(8), **fp8)),
            torch.no_grad()(
                partial(adapted_moe, adapted, activation, **fp8, adapter_scales=(1.0, 2.0))
            ),
            partial(adapted_moe, adapted, activation, **fp8, adapter_scales=(1.0, 2.0)),
            lambda: router(x, return_aux=True)[1].z_loss,
        ]
    )


def large_dense_mlp():
    """Too narrow a case for the dice: the one whose backward pass sums columns in its product."""
    shapes = (16384, 768), (3072, 768), (768, 3072), (3072,)
    x, up, down, bias = (torch.empty(s, dtype=BF16, device="meta").requires_grad_() for s in shapes)
    return mlp(x, up, down, up_bias=bias, activation="gelu_tanh")


def inbox_steps():
    """Sharded experts run these with no op around each."""
    ids, places = (torch.empty(9, 2, dtype=torch.int32, device="meta") for _ in range(2))
    x, tag, inboxes = ids.float(), ids.long()[0, 0], ids.long()[0]
    for schedule, tensors, options in [
        (plan.SEND_NOTES, (ids, x, tag, inboxes), plan.NoteOptions(0, 16, 4, False)),
        (plan.READ_NOTES, (ids, x, tag, inboxes), plan.NoteOptions(0, 16, 4, True)),
        (plan.PUSH, (x, places, inboxes), plan.PushOptions(0, 16, 256)),
        (plan.TAKE, (places, x), plan.TakeOptions(0.5)),
    ]:
        plan.find(schedule, tensors, options, keep=False)
    return autograd.cast_rows(x.new_empty(9, 32, dtype=BF16), None)[1]


@compiled
def test_every_launch_gives_its_launcher_what_it_takes():
    """The compiled module checks that as it makes a program."""
    torch.use_deterministic_algorithms(False)
    seen = set()
    calls = (([90, 90, 90, 80, 100, 90, 70][seed % 7], random_call(seed)) for seed in range(2000))
    for sm, call in chain(calls, [(90, large_dense_mlp), (90, inbox_steps)]):
        for each in plans(gpu(sm), call):
            Runner(each)
            seen |= {step.name for step in each.instructions()}
    assert BUILT.build.launchers - seen == {"dots"}  # only for a callable activation


@compiled
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": None}, "hopper.product needs out"),
        ({"grad_bias": "a"}, "would ignore grad_bias"),
        ({"slots": "a"}, "needs top_k"),
        ({"top_k": 2}, "would ignore top_k"),
        ({"bias": 1}, "another kind of bias"),
    ],
)
def test_a_wrong_launch_is_refused(change, message):
    given = dict.fromkeys(["a", "b", "sizes", "out"], "a") | change
    tensor = Value(0, BF16, (8, 8), (8, 1))
    arguments = {key: tensor if x == "a" else x for key, x in given.items() if x is not None}
    with pytest.raises(RuntimeError, match=message):
        make_program([Launch("hopper.product", arguments)], {}, GPU)
