"""Runs the benchmark."""

import argparse
import json
import os

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import grouped_gemm
from grouped_gemm.bench import layer_suite, options, report, timing
from grouped_gemm.bench.suite import Result, Settings, Suite
from grouped_gemm.bench.workloads import UsageError, Workload
from grouped_gemm.runtime import files


def main(argv: list[str] | None = None) -> None:
    parser = options.parser()
    args = parser.parse_args(argv)
    try:
        _run(args)
    except (UsageError, OSError, ValueError, torch.OutOfMemoryError) as error:
        parser.exit(2, f"error: {error}\n")


def _run(args: argparse.Namespace) -> None:
    workloads = options.workloads(args)
    options.check_outputs(args)
    suite = options.SUITES[args.suite]
    torch.manual_seed(0)
    reports = os.environ.get("RANK", "0") == "0"  # under torchrun, one rank does
    console = Console(
        stderr=args.json == options.STDOUT,
        markup=False,
        emoji=False,
        highlight=False,
        quiet=not reports,
    )
    if gpu := torch.cuda.is_available():
        device, dtype, name = torch.device("cuda"), torch.bfloat16, torch.cuda.get_device_name()
        method = timing.QUICK if args.quick else timing.FULL
        method = method._replace(window=method.window * suite.stretch)
    else:
        device, dtype, name, method = torch.device("cpu"), torch.float32, "CPU", timing.CPU
        workloads = [workload.scaled_down() for workload in workloads]
        console.print("No GPU found: running a scaled-down suite, which says nothing of GPU speed.")
    kind = str(dtype).removeprefix("torch.")
    parts = f"{suite.name} suite", args.format, name, kind, f"torch {torch.__version__}"
    title = ", ".join(filter(None, parts))
    console.print(title)

    settings = Settings(
        device, dtype, method, not args.quick, tuple(args.backend), args.format, args.precision
    )
    results = _measure(suite, workloads, settings, console)
    if args.kernels and gpu:
        for result, workload in zip(results, workloads, strict=True):
            layer_suite.add_kernel_times(result, workload, settings)
    console.print(
        *report.detail_tables(results),
        report.table(suite, results),
        report.worst_case(results),
        *report.absences(results),
        sep="\n",
    )

    if args.json and reports:
        setup = {
            "device": name,
            "dtype": str(dtype),
            "torch": torch.__version__,
            "grouped_gemm": grouped_gemm.__version__,
            "scaled_down": not gpu,
            "method": method._asdict(),
        }
        text = json.dumps(report.document(suite, results, workloads, setup), indent=1)
        if args.json == options.STDOUT:
            print(text)
        else:
            files.replace(args.json, f"{text}\n".encode())
    if args.plot and reports:
        report.plot(suite, results, title, args.plot)


def _measure(
    suite: Suite, workloads: list[Workload], settings: Settings, console: Console
) -> list[Result]:
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}", markup=False)
    results: list[Result] = []
    # Without auto_refresh, no thread competes with the timed calls for the interpreter.
    with Progress(*columns, label, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads) * suite.cases)
        for w in workloads:
            first = len(results)
            for result in suite.run(w, settings):
                results.append(result)
                progress.update(
                    task, advance=1, description=f"{w.name} {result.case}", refresh=True
                )
            mean, *_ = report.ratios(results[first:]).values()
            shape = f"H={w.hidden} I={w.intermediate} E={w.experts} rows={w.rows}"
            console.print(f"{w.name} ({shape}): {mean:.3f} of {suite.baseline}")
    return results


if __name__ == "__main__":
    main()
