"""Runs the tuner."""

import argparse
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from grouped_gemm import blaslt
from grouped_gemm.backends import tuning
from grouped_gemm.bench import timing
from grouped_gemm.bench.workloads import UsageError
from grouped_gemm.blaslt import checked, library_matmul, op
from grouped_gemm.tune import problem, shapes
from grouped_gemm.tune.shapes import Shape

_FINALISTS = 3
_NOISE = 0.01  # a smaller gain leaves the library's own choice in place


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m grouped_gemm.tune",
        description="Times the vendor library's algorithms for a [M, K] @ b [K, N], and stores the "
        "fastest for blaslt.matmul. GROUPED_GEMM_TUNING_FILE names the file.",
    )
    parser.add_argument("--shape", nargs=3, action="append", default=[], metavar=("M", "K", "N"))
    parser.add_argument("--csv", type=Path, help=f"with columns of {','.join(Shape._fields)}")
    group = parser.add_argument_group("for each --shape, and for what the CSV file leaves open")
    group.add_argument("--batch", help="default: 1")
    group.add_argument("--dtype", help="default: bfloat16")
    group.add_argument("--out-dtype", help="default: as in blaslt.matmul")
    group.add_argument("--epilogue", help=", ".join(blaslt.EPILOGUES))
    group.add_argument("--trans-a", action="store_const", const="1", help="a lies as [K, M]")
    group.add_argument("--trans-b", action="store_const", const="1", help="b lies as [N, K]")
    args = parser.parse_args(argv)
    try:
        _run(_shapes(args))
    except (UsageError, OSError, ValueError, TypeError, torch.OutOfMemoryError) as error:
        parser.exit(2, f"error: {error}\n")


def _shapes(args: argparse.Namespace) -> list[Shape]:
    flags = {name: value for name in Shape._field_defaults if (value := vars(args)[name])}
    found = [shapes.parse(flags | dict(zip("mkn", s, strict=True)), "--shape") for s in args.shape]
    found += shapes.read_csv(args.csv, flags) if args.csv else []
    if not found:
        raise UsageError("there is nothing to tune; give --shape or --csv")
    for shape in found:  # refuses now what would otherwise fail after the others' timing
        try:
            checked(**problem.arguments(shape, torch.device("meta")))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{shape}: {error}") from None
    return list(dict.fromkeys(found))


def _run(problems: list[Shape]) -> None:
    file = tuning.path()
    tuning.read(file)
    if not torch.cuda.is_available():
        raise UsageError("tuning needs a GPU, and torch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    # Without auto_refresh, no thread competes with the timed calls for the interpreter.
    with Progress(console=console, transient=True, auto_refresh=False) as progress:
        for shape in progress.track(problems, description="shapes"):
            key, name, report = _tune(shape, device, progress)
            tuning.store(file, *tuning.machine(device), key, name)
            console.print(f"{shape}: {report}")
    console.print(f"Stored in {file}, for {' with '.join(tuning.machine(device))}.")


def _tune(shape: Shape, device: torch.device, progress: Progress) -> tuple[str, str, str]:
    """The problem's key, the winner's name, and a line about it."""
    arguments = problem.arguments(shape, device)
    call, names = checked(**arguments), blaslt.algorithms(**arguments)
    expected = problem.expected(call)
    runs = [partial(op, *call._replace(algorithm=index)) for index in range(len(names))]

    seconds: dict[int, float] = {}
    task = progress.add_task("algorithms", total=len(runs))
    for index, run in enumerate(runs):
        if _passes(run, expected):
            seconds[index] = timing.race({"": timing.repeated(run)}, timing.BRIEF, device)[""]
        progress.update(task, advance=1, refresh=True)
    progress.remove_task(task)
    if not seconds:
        raise UsageError(f"{shape}: none of the {len(names)} algorithms gave the right result")

    first = min(seconds)
    finalists = {first, *sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]}
    final = timing.race({str(i): timing.repeated(runs[i]) for i in finalists}, timing.FULL, device)
    best = min(finalists, key=lambda i: final[str(i)] * (1 - _NOISE * (i == first)))
    report = (
        f"algorithm {best} ({names[best]}), {final[str(best)] / timing.REPEATS * 1e6:.1f} us, "
        f"{final[str(first)] / final[str(best)]:.2f} times as fast as algorithm {first}; "
        f"{len(seconds)} of {len(names)} passed the check"
    )
    return tuning.describe(library_matmul(call)), names[best], report


def _passes(run: partial[list[torch.Tensor]], expected: list[torch.Tensor]) -> bool:
    try:
        return problem.is_right(run(), expected)
    except ValueError:  # the library offered it, and then refused it
        return False


if __name__ == "__main__":
    main()
