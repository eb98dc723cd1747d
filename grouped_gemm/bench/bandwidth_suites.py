"""The suites that memory bounds, as a share of a large copy's bandwidth: decode and routing."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import moe
from grouped_gemm.autograd import combine, gather, sort_slots
from grouped_gemm.bench import layer
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, admit, verify
from grouped_gemm.bench.timing import graphed, race
from grouped_gemm.bench.workloads import Workload

DECODE_TOKENS = (1, 16, 128)
ROUTINGS = 16  # taken in turn, so that weights come from memory and not from L2


def _against_copy(
    contenders: dict[str, Callable[[], object]], moved: int, settings: Settings
) -> dict[str, float]:
    """The baseline is the time in which a copy moves as many bytes, read and written."""
    source = settings.randn(2**28 if settings.device.type == "cuda" else 2**20)
    copy = partial(torch.empty_like(source).copy_, source)
    seconds = race({**contenders, BASELINE: copy}, settings.method, settings.device)
    seconds[BASELINE] *= moved / (2 * source.nbytes)
    return seconds


def _decode(workload: Workload, settings: Settings) -> Iterator[Result]:
    for tokens in DECODE_TOKENS:
        yield _decode_case(replace(workload, tokens=tokens * ROUTINGS), tokens, settings)


def decoder(
    function: layer.Contender, inputs: layer.Inputs, tokens: int
) -> Callable[[], list[Tensor]]:
    """Runs the tokens a few at a time, all from one graph."""
    batches = zip(*(t.split(tokens) for t in inputs[:3]), strict=True)
    calls = [partial(function, *batch, *inputs[3:]) for batch in batches]

    def in_turn() -> list[Tensor]:
        return [call() for call in calls]

    if not inputs.x.is_cuda:
        return in_turn
    replay = graphed([in_turn])
    return lambda: replay()[0]


def decode_bytes(inputs: layer.Inputs, tokens: int) -> int:
    """Of the experts that one call reads, as a mean over the routings."""
    touched = sum(len(ids.unique()) for ids in inputs.ids.split(tokens)[:ROUTINGS])
    return touched * (inputs.up.nbytes + inputs.down.nbytes) // inputs.up.shape[0] // ROUTINGS


def _decode_case(workload: Workload, tokens: int, settings: Settings) -> Result:
    inputs = plain = layer.make_inputs(workload, settings)
    if settings.format is not None:
        inputs, plain = layer.quantized(plain, settings.format)
    expected = layer.reference(*layer.widened(plain))
    contenders: dict[str, Callable[[], object]] = {}

    def enter(name: str, function: layer.Contender) -> None:
        replay = decoder(function, inputs, tokens)
        verify(name, [torch.cat(replay())], [expected])
        contenders[name] = replay

    for name, backend in settings.ours().items():
        enter(name, partial(moe, backend=backend))
    peers = {"composed": partial(enter, "composed", layer.composed)}
    absent = admit(peers if settings.peers else {})
    moved = decode_bytes(inputs, tokens)
    seconds = _against_copy(contenders, moved * ROUTINGS, settings)
    per_call = {name: total / ROUTINGS for name, total in seconds.items()}
    return Result(workload.name, f"T={tokens}", moved, per_call, absent)


def _routing(workload: Workload, settings: Settings) -> Iterator[Result]:
    ids, weights = (t.to(settings.device) for t in workload.routing())
    slots, rows, _ = sort_slots(ids, workload.experts, None)
    x, y = (settings.randn(count, workload.hidden) for count in (workload.tokens, workload.rows))
    cases = {
        "gather": (
            lambda: gather(x, rows, None, workload.rows, True, None),
            x[slots // workload.top_k],
        ),
        "combine": (
            lambda: combine(y, rows, weights, True, None),
            (y[rows] * weights.unsqueeze(-1)).sum(1),
        ),
    }
    for name, (function, expected) in cases.items():
        verify(OURS, [function()], [expected])
        moved = x.nbytes + y.nbytes
        yield Result(workload.name, name, moved, _against_copy({OURS: function}, moved, settings))


DECODE = Suite("decode", "a copy", "TB/s", len(DECODE_TOKENS), _decode)
ROUTING = Suite("routing", "a copy", "TB/s", 2, _routing)
