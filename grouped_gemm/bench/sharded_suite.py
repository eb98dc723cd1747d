"""The sharded suite: experts over torchrun's ranks, and rows as dispatchers leave them."""

import atexit
import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from grouped_gemm import mlp, moe, nn
from grouped_gemm.bench import layer
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, peak_mib, verify
from grouped_gemm.bench.timing import race, race_graphs
from grouped_gemm.bench.workloads import WORKLOADS, Workload
from grouped_gemm.steps import Layer

DECODED = 16  # tokens
RANKS = 8  # that take turns on one GPU
ROOM = 8  # rows of a buffer, for each that is used


@functools.cache
def _mesh(device_type: str) -> DeviceMesh:
    if "WORLD_SIZE" not in os.environ:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(device_type, (int(os.environ.get("WORLD_SIZE", 1)),))
    atexit.register(dist.destroy_process_group)
    return mesh


def _sharded(inputs: layer.Inputs, max_tokens: int | None) -> nn.Experts:
    from grouped_gemm.distributed import shard_experts  # not every torch can import it

    count, hidden, intermediate = inputs.down.shape
    experts = nn.Experts(hidden, intermediate, count, device="meta")
    experts.load_state_dict({"gate_up_proj": inputs.up, "down_proj": inputs.down}, assign=True)
    return shard_experts(experts, _mesh(inputs.x.device.type), max_tokens=max_tokens)


def _step(workload: Workload, settings: Settings, is_fixed: bool) -> Result:
    """All ranks have the same tokens, so the mean of their gradients is one rank's."""
    inputs = layer.make_inputs(workload, settings)
    plain = Step(moe, inputs, settings.randn(*inputs.x.shape))
    experts = _sharded(inputs, workload.tokens if is_fixed else None)
    ours = Step(lambda *x: experts(*x[:3]), [*inputs[:3], *experts.parameters()], plain.grad)
    *by_token, up, down = cast(list[Any], ours())
    verify(OURS, [*by_token, up.full_tensor(), down.full_tensor()], plain())
    del by_token, up, down
    steps, case = {OURS: ours, BASELINE: plain}, "step, max_tokens" if is_fixed else "step"
    details = {}
    if settings.device.type == "cuda":
        details["MiB at the peak"] = {name: peak_mib(step) for name, step in steps.items()}
    seconds = (race_graphs if is_fixed else race)(steps, settings.method, settings.device)
    return Result(workload.name, case, 3 * _flops(workload), seconds, details=details)


def _in_turn(workload: Workload, settings: Settings) -> Result:
    """Every kernel of each of RANKS ranks, against moe on all their tokens."""
    from grouped_gemm.distributed import InTurn

    whole = replace(workload, tokens=RANKS * workload.tokens, recorded=None)
    inputs = layer.make_inputs(whole, settings)
    plain = Step(moe, inputs, settings.randn(*inputs.x.shape))
    ranks = InTurn(RANKS, None)

    def run(rank: int, x: Tensor, ids: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        own = Layer(*(x, *stacks, None, None, weights, *[None] * 4, ids))
        return ranks.shardings[rank].moe(own, "swiglu", None)

    shares = zip(*(x.detach().chunk(RANKS) for x in (*inputs, plain.grad)), strict=True)
    steps = [Step(functools.partial(run, i), x[:-1], x[-1]) for i, x in enumerate(shares)]
    ours = functools.partial(ranks.run, lambda rank: steps[rank]())
    *by_token, up, down = map(torch.cat, zip(*ours(), strict=True))
    verify(OURS, [*by_token, up.mul_(RANKS), down.mul_(RANKS)], plain())
    del by_token, up, down
    seconds = race_graphs({OURS: ours, BASELINE: plain}, settings.method, settings.device)
    return Result(workload.name, f"{RANKS} ranks in turn", 3 * _flops(whole), seconds)


@torch.no_grad()
def _decode(workload: Workload, settings: Settings) -> Result:
    few = replace(workload, tokens=DECODED, recorded=None)
    inputs = layer.make_inputs(few, settings)
    ours = functools.partial(_sharded(inputs, DECODED), *inputs[:3])
    verify(OURS, [ours()], [moe(*inputs)])
    calls = {OURS: ours, BASELINE: functools.partial(moe, *inputs)}
    seconds = race_graphs(calls, settings.method, settings.device)
    return Result(workload.name, f"T={DECODED}", _flops(few), seconds)


def _roomy(workload: Workload, settings: Settings, by_capacity: bool) -> Result:
    """Each expert has an equal share of the buffer, which must hold the largest."""
    up, down = layer.make_inputs(workload, settings)[3:]
    sizes, experts = torch.tensor(workload.sizes(), device=settings.device), workload.experts
    capacity = max(-(-ROOM * workload.rows // experts), *workload.sizes())
    used = (torch.arange(capacity, device=sizes.device) < sizes.unsqueeze(1)).flatten()
    x, grad = (settings.randn(experts * capacity, workload.hidden) for _ in range(2))
    packed = Step(mlp, [x[used], up, down, sizes], grad[used])
    starts: Tensor | None = torch.arange(experts, device=sizes.device) * capacity
    if by_capacity:
        x, grad, starts = x.unflatten(0, (experts, -1)), grad.unflatten(0, (experts, -1)), None
    function = functools.partial(mlp, starts=starts, zero_unused=False)
    ours = Step(function, [x, up, down, sizes], grad)
    results = ours()
    verify(OURS, [*(each.flatten(0, -2)[used] for each in results[:2]), *results[2:]], packed())
    del results
    seconds = race_graphs({OURS: ours, BASELINE: packed}, settings.method, settings.device)
    case = "rows by capacity" if by_capacity else "rows at starts"
    return Result(workload.name, case, 3 * _flops(workload), seconds)


def _flops(workload: Workload) -> int:
    return 6 * workload.rows * workload.hidden * workload.intermediate


def _run(workload: Workload, settings: Settings) -> Iterator[Result]:
    _mesh(settings.device.type)  # which chooses this rank's GPU
    yield from (_step(workload, settings, is_fixed) for is_fixed in (False, True))
    yield _decode(workload, settings)
    if settings.device.type == "cuda" and workload.experts % RANKS == 0:
        yield _in_turn(workload, settings)
    yield from (_roomy(workload, settings, by_capacity) for by_capacity in (False, True))


_WORKLOADS = WORKLOADS["qwen3-30b-a3b"], WORKLOADS["deepseek-v3-ep8"]
SUITE = Suite("sharded", "one GPU's packed layer", "TFLOP/s", 6, _run, _WORKLOADS)
