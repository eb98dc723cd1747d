"""Seeded random problems over ops, back ends, types, strides, offsets and sizes."""

import math
import os
import random
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from arena import Arena
from grouped_gemm import gmm, linear, mlp, moe, nn, plan, quantize
from grouped_gemm.distributed import InTurn
from grouped_gemm.functional import adapted_moe
from grouped_gemm.plan import _plan
from grouped_gemm.quant.formats import FORMATS, cast_lines
from grouped_gemm.steps import Layer
from layer_support import ACTIVATIONS, reference_mlp
from support import BF16, FP16, FP32, FP64, KERNELS_HERE, MODES, flags, set_rule

PROBLEMS, PARTS = int(os.environ.get("STRESS_PROBLEMS", "20000")), 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {BF16: 0.04, FP16: 0.005, FP32: 1e-4, FP64: 1e-6, "fp8": 0.15}
# A rounding next to a kink changes a derivative by more than any tolerance.
SMOOTH = [ACTIVATIONS[i] for i in (1, 2, 3, 4, 5, 6, 8, -2, -1)]


class Draw(random.Random):
    """One problem's choices. Its inputs go into the arena."""

    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        gpu = DEVICE == "cuda"
        self.backend = self.choice([None, "torch"] + ["blaslt", *KERNELS_HERE * 2] * gpu)
        wider = (
            [FP32] * (self.backend == "cutlass") if self.backend in KERNELS_HERE else [FP32, FP64]
        )
        self.dtype = self.choice([BF16, FP16, *wider])
        self.lean = self.backend == "grouped_mm"  # which has no other type
        self.dtype = BF16 if self.lean else self.dtype
        self.odd, self.arena = self.random() < 0.4, None
        has_fp8 = self.backend in ("torch", "hopper")
        self.precision = "fp8" if has_fp8 and self.random() < 0.2 else None
        self.trains = self.choice([0, 0.5, 1, 1])  # the share of the inputs that get a gradient
        self.arrives = not self.trains and self.dtype == BF16 and self.random() < 0.5  # in FP8
        self.splits = self.random() < 0.3  # the backward pass

    def length(self):
        if self.random() < 0.03:
            return 0
        return self.randint(1, 200) if self.odd else 8 * self.choice([1, 4, 8, 9, 16, 26, 33, 48])

    def sizes(self):
        """The sizes, and each row's expert as a one-hot matrix whose unused rows are zero."""
        most = self.choice([3, 40, 420])
        values = [
            self.choice([0, *[self.randint(0, most)] * 3])
            for _ in range(self.randint(1, 40 if most == 3 else 5))
        ]
        owners = torch.eye(len(values)).repeat_interleave(torch.tensor(values), 0)
        owners = F.pad(owners, (0, 0, 0, self.choice([0, 0, 1, 70])))
        sizes = torch.tensor(values, dtype=self.choice([torch.int32, torch.int64]))
        if self.backend in KERNELS_HERE and self.random() < 0.7:
            sizes = self.place(sizes)
        return sizes, owners.to(DEVICE, FP64, non_blocking=True)

    def as_they_lie(self, function, sizes, by_row=1, result_by_row=True):
        """`function` on rows in any layout, with NaN in the gaps, as one on packed rows."""
        counts, kind = sizes.tolist(), self.choice(["packed", "starts", "capacity"])
        options = {"zero_unused": self.random() < 0.5}
        starts, end = [0] * len(counts), 0
        order = (
            self.sample(range(len(counts)), len(counts)) if kind == "starts" else range(len(counts))
        )
        capacity = max(counts) + self.choice([0, 1, 50])
        for group in order:
            starts[group] = end + (kind == "starts") * self.choice([0, 1, 70])
            end = starts[group] + (capacity if kind == "capacity" else counts[group])
        leading = (
            (len(counts), capacity) if kind == "capacity" else (end + self.choice([0, 1, 70]),)
        )
        if kind == "starts":
            options["starts"] = torch.tensor(starts, dtype=sizes.dtype, device=sizes.device)
        used = [
            start + i for start, count in zip(starts, counts, strict=True) for i in range(count)
        ]
        used = torch.tensor(used, dtype=torch.int64, device=DEVICE)
        gaps = torch.ones(math.prod(leading), dtype=torch.bool, device=DEVICE).index_fill(
            0, used, 0
        )

        def spread(x):
            rows = x.new_full((len(gaps), *x.shape[1:]), math.nan).index_copy(
                0, used, x[: len(used)]
            )
            return self.place(rows.unflatten(0, leading))

        def run(*inputs):
            y = function(*map(spread, inputs[:by_row]), *inputs[by_row:], **options)
            if not result_by_row:
                return y
            y = y.flatten(0, -2).clone()
            if y.requires_grad:
                y.register_hook(lambda grad: grad.masked_fill(gaps[:, None], math.nan))
            stray = y.detach()[gaps].abs().sum() * 1e9 if options["zero_unused"] else 0
            return F.pad(y[used], (0, 0, 0, len(inputs[0]) - len(used))) + stray

        return run

    def sent(self, x, name):
        """The rows, and the option for their scales if they arrive in FP8."""
        if not self.arrives or x.shape[-1] == 0:
            return x, {}
        rows, scales = cast_lines(x)
        spans = self.choice([1, -(-x.shape[-1] // 128)])
        return self.place(rows), {name: self.place(scales.expand(*x.shape[:-1], spans))}

    def place(self, values):
        order, strides, step = list(range(values.dim())), [0] * values.dim(), 1
        if self.random() < 0.3:
            self.shuffle(order)
        for dim in reversed(order):
            strides[dim] = step
            step = step * max(values.shape[dim], 1) + self.choice([0, 0, 0, 8, self.odd * 3])
        tensor = self.arena.take(values.shape, strides, values.dtype, self.choice([0, 8, self.odd]))
        return tensor.copy_(values, non_blocking=True)

    def randn(self, *shape, scale=1):
        return self.place(torch.empty(shape, device=DEVICE, dtype=self.dtype).normal_(0, scale))

    def bias(self, *shape):
        return None if self.random() < 0.5 else self.randn(*shape)

    def room(self, *shape, dtype=None):
        """Zeros for the package to write to."""
        return self.place(torch.zeros(shape, device=DEVICE, dtype=dtype or self.dtype))

    def trainer_options(self, x, up, down, routed):
        """With a buffer, the function hands autograd what was added to it."""

        def through_a_buffer(weight, add):
            wide = self.dtype.itemsize == 2 and not self.lean and self.random() < 0.5
            buffer = self.room(*weight.shape, dtype=FP32 if wide else None)
            add(buffer, accumulate=self.random() < 0.7)
            return buffer

        options = {"precision": self.precision, "recompute": self.random() < 0.3}
        if self.random() < 0.3:
            options["grad_buffers"] = [
                partial(through_a_buffer, w)
                if type(w) is torch.Tensor and self.random() < 0.8
                else None
                for w in (up, down)
            ]
        for name, width in (("out", down.shape[-2]), ("input_grad_out", x.shape[-1])):
            if not routed and x.dim() == 2 and self.random() < 0.3:
                options[name] = self.room(len(x), width).fill_(math.nan)
        return options

    def weight(self, *shape):
        weight = self.randn(*shape, scale=max(shape[-1], 1) ** -0.5)
        takes = self.backend in (None, "torch", "hopper") or (
            self.backend == "cutlass" and self.dtype != FP32
        )
        if not takes or self.random() < 0.6:
            return weight
        format = self.choice(
            [x for x in FORMATS.values() if not self.precision or x.name != "int8"]
        )
        symmetric = not format.takes_zeros or self.random() < 0.5
        packed = quantize(weight, format.name, self.choice(format.group_sizes), symmetric=symmetric)
        for name, buffer in list(packed.state_dict().items())[1:]:  # after the header
            setattr(
                packed,
                name,
                self.arena.take(buffer.shape, buffer.stride(), buffer.dtype).copy_(buffer),
            )
        return packed


def each_expert(x, weight, bias):
    """[M, K] or [E, M, K] -> [E, M, N]."""
    return x @ weight.mT + (0 if bias is None else bias.unsqueeze(-2))


def mix(outputs, shares):
    return (outputs * shares.T.unsqueeze(-1)).sum(0)


def draw_gmm(draw):
    (sizes, owners), mode, k, n = draw.sizes(), draw.choice(MODES), draw.length(), draw.length()
    a, ours = (
        draw.randn(len(owners), k),
        partial(gmm, batch_sizes=sizes, backend=draw.backend, **flags(mode)),
    )
    if mode == "trans_a":
        ours = draw.as_they_lie(ours, sizes, by_row=2, result_by_row=False)
        return ours, lambda a, b: (owners.T.unsqueeze(1) * a.T) @ b, [a, draw.randn(len(a), n)]
    name, meaning, ratio = draw.choice([(None, lambda x: x, 1)] * 6 + SMOOTH)
    shape = len(sizes), ratio * n, k
    b = draw.weight(*shape) if mode == "trans_b" else draw.randn(*shape, scale=max(k, 1) ** -0.5).mT

    def product(a, b, bias, **rows):
        a, scales = draw.sent(a, "a_scales")
        return ours(a, b, bias=bias, activation=name, precision=draw.precision, **scales, **rows)

    return (
        draw.as_they_lie(product, sizes),
        lambda a, b, bias: mix(
            meaning(each_expert(a, b if mode == "trans_b" else b.mT, bias)), owners
        ),
        [a, b, draw.bias(*shape[:2])],
    )


def draw_linear(draw):
    rows, k, n, (name, meaning, ratio) = (
        draw.length(),
        draw.length(),
        draw.length(),
        draw.choice(SMOOTH),
    )
    multiplies, whole = draw.random() < 0.3, [rows] * (draw.random() < 0.3)
    options = {"activation": name, "multiply_residual": multiplies, "backend": draw.backend}
    return (
        lambda x, w, bias, r: linear(x, w, bias, residual=r, **options),
        lambda x, w, bias, r: (torch.mul if multiplies else torch.add)(
            meaning(F.linear(x, w, bias)), r
        ),
        [
            draw.randn(rows, k),
            draw.weight(ratio * n, k),
            draw.bias(*whole, ratio * n),
            draw.randn(rows, n),
        ],
    )


def draw_router(draw):
    """Its weights and both losses. The reference replays its choice of experts."""
    groups, h, shape = (
        draw.randint(1, 9),
        max(draw.length(), 1),
        (draw.randint(1, 3), draw.length()),
    )
    experts, chosen = groups * draw.randint(1, 30), []
    options = {"score": draw.choice(["softmax", "sigmoid", "sqrt_softplus"]), "scale": 2}
    options |= {"renormalize": draw.random() < 0.5, "selection_bias": draw.random() < 0.5}
    options |= {"num_groups": groups, "top_groups": groups // 2 + 1} if draw.random() < 0.5 else {}
    layer = nn.MoE(h, 1, experts, draw.randint(1, max(experts // 4, 1)), device=DEVICE, **options)
    layer.experts.forward = lambda x, ids, weights: chosen.append(ids) or weights
    given = {"balance_by_sequence": draw.random() < 0.5, "return_aux": True}
    if draw.random() < 0.5:
        given["padding_mask"] = torch.rand(shape, device=DEVICE) < 0.3

    def run(x, weight, **more):
        weights, aux = torch.func.functional_call(layer, {"gate.weight": weight}, x, given | more)
        return weights + aux.load_balancing_loss + aux.z_loss / 10

    inputs = [draw.randn(*shape, h), draw.randn(experts, h, scale=h**-0.5)]
    run(*inputs)
    return run, partial(run, expert_ids=chosen[0]), inputs


def draw_dense_mlp(draw):
    rows, h, i, n = (draw.length() for _ in range(4))
    name, meaning, ratio = draw.choice(SMOOTH)

    def ours(x, up, down, up_bias, down_bias):
        options = draw.trainer_options(x, up, down, routed=False)
        return mlp(x, up, down, up_bias=up_bias, down_bias=down_bias, activation=name, **options)

    weights = [draw.randn(*s, scale=max(s[1], 1) ** -0.5) for s in [(ratio * i, h), (n, i)]]
    inputs = [draw.randn(rows, h), *weights, draw.bias(ratio * i), draw.bias(n)]
    return ours, partial(reference_mlp, activation=meaning), inputs


def draw_layer(draw):
    (sizes, owners), h, i = draw.sizes(), draw.length(), draw.length()
    (name, meaning, ratio), (rows, e), routed = (
        draw.choice(SMOOTH),
        owners.shape,
        draw.random() < 0.6,
    )
    sharded = routed and DEVICE == "cuda" and draw.random() < 0.3
    rows = min(rows, 100 if sharded else 300) if routed else rows
    ids = draw.place(torch.randint(-1, e + 1, (rows, draw.randint(1, 4)), device=DEVICE))

    def ours(x, w, up, down, up_bias, down_bias, **rows):
        options = {
            "up_bias": up_bias,
            "down_bias": down_bias,
            "activation": name,
            "backend": draw.backend,
            **draw.trainer_options(x, up, down, routed),
        }
        x, scales = draw.sent(x, "x_scales")
        options |= scales | rows
        return (
            moe(x, ids, w, up, down, **options)
            if routed
            else mlp(x, up, down, sizes, row_weights=w, **options)
        )

    def reference(x, w, up, down, up_bias, down_bias):
        hits = ids.unsqueeze(-1) == torch.arange(e, device=DEVICE)
        shares = (hits * w.unsqueeze(-1)).sum(1) if routed else owners * w.unsqueeze(1)
        return mix(each_expert(meaning(each_expert(x, up, up_bias)), down, down_bias), shares)

    inputs = [draw.randn(rows, h), draw.randn(*ids.shape[: 1 + routed])]
    inputs += [
        draw.weight(e, ratio * i, h),
        draw.weight(e, h, i),
        draw.bias(e, ratio * i),
        draw.bias(e, h),
    ]
    if sharded:
        ours = partial(Sharded.apply, draw, ids, name)
    return ours if routed else draw.as_they_lie(ours, sizes, by_row=2), reference, inputs


class Sharded(torch.autograd.Function):
    """moe on ranks that take turns, each with some of the tokens and some of the experts."""

    @staticmethod
    def forward(ctx, draw, ids, activation, x, w, *stacks):
        ranks = draw.choice([n for n in range(1, 6) if len(stacks[0]) % n == 0])
        ctx.cuts = sorted(draw.randint(0, len(x)) for _ in range(ranks - 1))
        ctx.turns, each = InTurn(ranks, draw.choice([None, len(x) + 1])), len(stacks[0]) // ranks

        def run(rank):
            own = [t.tensor_split(ctx.cuts)[rank] for t in (x, w)]
            own += [t if t is None else t[rank * each : rank * each + each] for t in stacks]
            needs = zip(own, ctx.needs_input_grad[3:], strict=True)
            own = [t.detach().requires_grad_(n) if type(t) is torch.Tensor else t for t, n in needs]
            layer = Layer(own[0], *own[2:], own[1], ids=ids.tensor_split(ctx.cuts)[rank])
            with torch.enable_grad():
                y = ctx.turns.shardings[rank].moe(layer, activation, draw.precision, draw.backend)
            return y, [t for t in own if t is not None and t.requires_grad]

        ctx.results = ctx.turns.run(run)
        return torch.cat([y for y, _ in ctx.results])

    @staticmethod
    def backward(ctx, grad):
        def run(rank):
            own = grad.tensor_split(ctx.cuts)[rank]
            return torch.autograd.grad(*ctx.results[rank], own, retain_graph=True)

        found, ranks = map(torch.cat, zip(*ctx.turns.run(run), strict=True)), len(ctx.results)
        needs = enumerate(ctx.needs_input_grad)
        return tuple(next(found) * (ranks if i > 4 else 1) if n else None for i, n in needs)


def draw_adapted(draw):
    rows, e, h, i, rank = (
        draw.randint(0, 200),
        draw.randint(1, 5),
        draw.length(),
        draw.length(),
        draw.choice([3, 4, 8, 40]),
    )
    name, meaning, ratio = draw.choice(SMOOTH)
    ids = draw.place(torch.randint(-1, e + 1, (rows, 2), device=DEVICE))

    def ours(x, w, up, down, *factors):
        scales = draw.choice([None, (2.0, 2.0)])
        if scales:  # as peft keeps them
            factors = [t.float() / 2 if i % 2 else t.float() for i, t in enumerate(factors)]
        layer = Layer(x, up, down, None, None, w, *factors, ids)
        with torch.set_grad_enabled(bool(draw.trains)):
            return adapted_moe(layer, name, draw.precision, draw.backend, adapter_scales=scales)

    def reference(x, w, up, down, up_a, up_b, down_a, down_b):
        shares = ((ids.unsqueeze(-1) == torch.arange(e, device=DEVICE)) * w.unsqueeze(-1)).sum(1)
        hidden = meaning(each_expert(x, up + up_b @ up_a, None))
        return mix(each_expert(hidden, down + down_b @ down_a, None), shares)

    inputs = [
        draw.randn(rows, h),
        draw.randn(rows, 2),
        draw.weight(e, ratio * i, h),
        draw.weight(e, h, i),
    ]
    for n, k in [(rank, h), (ratio * i, rank), (rank, i), (h, rank)]:
        inputs.append(draw.randn(e, n, k, scale=0.5 * max(k, 1) ** -0.5))
    return ours, reference, inputs


def results(function, inputs, trained, grad, splits=False):
    found = [function(*inputs)]
    leaves = [inputs[i] for i in trained]
    for half in filter(None, (leaves[:1], leaves[1:]) if splits else [leaves]):
        found += torch.autograd.grad(found[0], half, grad, splits, materialize_grads=True)
    return found


def run_problem(seed, arena):
    """Whether the results are right, the inputs unchanged and the guards whole, on the device."""
    arena.reset()
    draw = Draw(seed)
    draw.arena = arena
    ours, reference, inputs = draw.choice(
        [
            draw_gmm,
            draw_gmm,
            draw_linear,
            draw_dense_mlp,
            draw_layer,
            draw_layer,
            draw_adapted,
            draw_router,
        ]
    )(draw)
    inputs = [x.detach() if type(x) is torch.Tensor else x for x in inputs]
    wide = [
        x
        if x is None
        else x.double().clone()
        if type(x) is torch.Tensor
        else x.dequantize(draw.dtype).double()
        for x in inputs
    ]
    trained = [
        i for i, x in enumerate(inputs) if type(x) is torch.Tensor and draw.random() < draw.trains
    ]
    for i in trained:
        inputs[i].requires_grad_(), wide[i].requires_grad_()
    exact = reference(*wide)
    grad = draw.randn(*exact.shape)
    expected = results(lambda *_: exact, wide, trained, grad.double())

    before = arena.memory[: arena.used].clone()
    plan.clear()
    # A launch at a time gives each temporary guards of its own.
    runs = _plan._runs if seed % 2 else lambda steps: [[step] for step in steps]
    with pytest.MonkeyPatch.context() as patch, arena.serving_allocations():
        set_rule(patch, "depth_splits", lambda *_: 1 + seed % 7 // 3)
        if seed % 3:
            set_rule(patch, "against_small_dense", lambda *_: None)
        if seed % 5 > 1:
            set_rule(patch, "against_listing_routed_rows", lambda *_: None)
        patch.setattr(_plan, "_runs", runs)
        actual = results(ours, inputs, trained, grad, draw.splits)
    assert [x.shape for x in actual] == [x.shape for x in expected], seed
    right = torch.ones((), dtype=torch.bool, device=DEVICE)
    for x, y in zip(actual, expected, strict=True):
        # A few values may all be small by chance, and their errors are not. Each may be a sum over
        # all of `grad`, as is the bias's gradient of a layer with one hidden feature.
        scale = y.detach().norm() + min(y.numel(), 16) ** 0.5 * 4
        scale += (y.numel() < 16) * grad.double().norm() / 4
        right &= (x.detach() - y.detach()).norm() <= TOLERANCES[
            "fp8" if draw.precision or draw.arrives else draw.dtype
        ] * scale
    return torch.stack([right, (arena.memory[: len(before)] == before).all(), arena.guards_hold()])


@pytest.mark.filterwarnings("ignore:grouped_gemm is using the per-expert loop")
@pytest.mark.parametrize("part", range(PARTS))
def test_soak(part):
    torch.use_deterministic_algorithms(False)
    arena, seeds = Arena(DEVICE), range(part, PROBLEMS, PARTS)
    verdicts = torch.stack([run_problem(seed, arena) for seed in seeds]).cpu()
    faults = ("wrong result", "changed input", "broken guard")
    assert [(seeds[i], faults[j]) for i, j in (~verdicts).nonzero().tolist()] == []


def test_the_arena_notices_a_stray_write():
    arena = Arena(DEVICE, 2**16)
    with arena.serving_allocations():
        x = arena.memory.new_empty(5, dtype=FP32).zero_()
    assert arena.guards_hold()
    x.as_strided((6,), (1,))[5] = 0
    assert not arena.guards_hold()
