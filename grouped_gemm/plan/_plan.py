"""A plan: what to launch, and when each buffer is made and freed."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from grouped_gemm.plan._spec import Spec
from grouped_gemm.steps import ROWS, Builder, Count, Launch, Run, Value


class Stage(NamedTuple):
    """One call: of C++ for a run of launches, or of a function of torch's ops."""

    allocates: list[Value]
    work: list[Launch] | Run
    temporaries: dict[Value, int]  # that only these launches use, by region of the scratch
    frees: list[int]


class Plan(NamedTuple):
    spec: Spec
    rows: range  # for which it holds
    buffers: dict[int, Value]
    stages: list[Stage]
    outputs: list[int | None]
    notes: dict[str, int]
    warnings: list[str]

    @staticmethod
    def of(spec: Spec, builder: Builder, outputs: Sequence[Value | None]) -> "Plan":
        results = [x and x.buffer for x in outputs]
        kept = [x for x in results if x is not None]
        _lend_outputs(builder, kept)
        stages = list(_stages(builder, kept))
        rows, buffers = builder.row_range, builder.buffers
        return Plan(spec, rows, buffers, stages, results, builder.notes, builder.warnings)

    def instructions(self) -> list[Launch | Run]:
        runs = (x.work if isinstance(x.work, list) else [x.work] for x in self.stages)
        return list(itertools.chain.from_iterable(runs))

    def __str__(self) -> str:
        spec, last = self.spec, self.rows[-1]
        inputs = zip(spec.schedule.inputs, spec.values(), strict=False)
        lines = [
            f"{spec.schedule.name}({', '.join(f'{name} {x}' for name, x in inputs if x)})",
            f"  on {spec.device}, for M from {self.rows.start} to {last}",
        ]
        for index, step in enumerate(self.instructions()):
            lines += [f"    {note}" for note, place in self.notes.items() if place == index]
            gathers = isinstance(step, Launch) and "top_k" in step.arguments
            lines.append(f"  {index + 1}. {step.name}" + ", gathering" * gathers)
        return "\n".join(lines)


def _runs(instructions: list[Launch | Run]) -> list[list]:
    """Launches in a row go together."""
    runs: list[list] = []
    for step in instructions:
        if runs and isinstance(step, Launch) and isinstance(runs[-1][0], Launch):
            runs[-1].append(step)
        else:
            runs.append([step])
    return runs


def _lend_outputs(builder: Builder, outputs: list[int]) -> None:
    """A result that no launch has written yet holds the largest temporary that is done by then.

    That keeps the activation out of the layer's peak: it lies in up's gradient.
    """
    steps = builder.instructions
    spans: dict[int, list[int]] = {}
    for index, step in enumerate(steps):
        for x in step.values():
            spans.setdefault(x.buffer, []).append(index)
    made = sorted(
        (x for x in builder.buffers.values() if x.buffer in spans), key=_size, reverse=True
    )
    guests = [x for x in made if x.buffer not in outputs and x.shape[0] is ROWS]
    for host in (x for x in made if x.buffer in outputs and _is_fixed(x)):
        written = spans[host.buffer][0]
        for guest in guests:
            first, last = spans[guest.buffer][0], spans[guest.buffer][-1]
            if last >= written or not all(
                isinstance(x, Launch) for x in steps[first : written + 1]
            ):
                continue
            if builder.rows_pass(partial(operator.ge, _size(host) // max(_size(guest), 1))):
                _move(steps[first : last + 1], guest.buffer, host.buffer)
                guests.remove(guest)
                break


def _move(launches: list[Launch | Run], source: int, target: int) -> None:
    """Points the launches' views of one buffer at another."""
    for step in launches:
        assert isinstance(step, Launch)
        for name, view in step.arguments.items():
            if isinstance(view, Value) and view.buffer == source:
                step.arguments[name] = view._replace(buffer=target)


def _is_fixed(x: Value) -> bool:
    return not any(isinstance(n, Count) for n in x.shape)


def _size(x: Value) -> int:
    """In bytes: for each row or token, unless it is fixed."""
    return math.prod(n for n in x.shape if not isinstance(n, Count)) * x.dtype.itemsize


def _stages(builder: Builder, outputs: list[int]) -> Iterator[Stage]:
    runs = _runs(builder.instructions)
    uses = [
        {x.buffer for step in run for x in step.values()} & builder.buffers.keys() for run in runs
    ]
    for index, (run, used) in enumerate(zip(runs, uses, strict=True)):
        new, done = used.difference(*uses[:index]), used.difference(*uses[index + 1 :], outputs)
        if isinstance(step := run[0], Run):
            new -= {step.result.buffer} if step.result else set()
            yield Stage([builder.buffers[i] for i in sorted(new)], step, {}, sorted(done))
        else:
            allocates = [builder.buffers[i] for i in sorted(new - done)]
            yield Stage(allocates, run, _regions(builder, run, new & done), sorted(done - new))
    if untouched := set(outputs).intersection(builder.buffers).difference(*uses):
        yield Stage([builder.buffers[i] for i in sorted(untouched)], [], {}, [])


def _regions(builder: Builder, launches: list[Launch], buffers: set[int]) -> dict[Value, int]:
    """A temporary takes over the region nearest to its size, of those that have fallen free."""
    uses = [{x.buffer for x in launch.values()} & buffers for launch in launches]
    regions: dict[int, int] = {}
    sizes: list[int] = []
    free: set[int] = set()
    for index, used in enumerate(uses):
        for buffer in sorted(used - regions.keys(), key=lambda i: -_bytes(builder, i)):
            size = _bytes(builder, buffer)
            region = min(free, key=lambda i: abs(sizes[i] - size), default=len(sizes))
            free.discard(region)
            sizes[region : region + 1] = [max([size, *sizes[region : region + 1]])]
            regions[buffer] = region
        free |= {regions[buffer] for buffer in used.difference(*uses[index + 1 :])}
    return {builder.buffers[buffer]: region for buffer, region in regions.items()}


def _bytes(builder: Builder, buffer: int) -> int:
    """Roughly, since it takes the tokens to be as many as the rows."""
    x = builder.buffers[buffer]
    return _size(x) * (1 if _is_fixed(x) else builder.rows)
