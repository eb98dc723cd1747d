"""Shows results as a table, as JSON and as a plot."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from grouped_gemm.bench.suite import BASELINE, OURS, Result, Suite
from grouped_gemm.bench.workloads import Workload
from grouped_gemm.runtime import files

FORMAT_VERSION = 1
MEAN = "mean"


def ratios(results: list[Result]) -> dict[str, float]:
    """The geometric mean of the ratio to the baseline, for each contender that ran every case."""
    return {
        name: geometric_mean(result.ratio(name) for result in results)
        for name in results[0].seconds
        if name != BASELINE and all(name in result.seconds for result in results)
    }


def by_workload(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.workload, []).append(result)
    return groups


def _rows(results: list[Result]) -> list[tuple[str, list[Result]]]:
    """One row per workload and per case, where there are several; then the mean."""
    workloads = by_workload(results)
    cases: dict[str, list[Result]] = {}
    for result in results:
        cases.setdefault(result.case, []).append(result)
    if len(workloads) == 1 and len(cases) > 1:
        workloads = {}
    elif len(cases) == 1:
        cases = {}
    return [*workloads.items(), *cases.items(), (MEAN, results)]


def _rate(results: list[Result], name: str) -> float:
    return geometric_mean(result.work / result.seconds[name] / 1e12 for result in results)


def _contenders(results: list[Result]) -> list[str]:
    names = (name for result in results for name in (*result.seconds, *result.absent))
    return [name for name in dict.fromkeys(names) if name != BASELINE]


def table(suite: Suite, results: list[Result]) -> Table:
    names = _contenders(results)
    shown = _table(f"Speed as a ratio to {suite.baseline}")
    _add_columns(shown, [f"{suite.baseline} {suite.unit}", *names])
    for label, group in _rows(results):
        means = ratios(group)
        cells = [f"{means[name]:.3f}" if name in means else "n/a" for name in names]
        style = "bold" if group is results else None
        shown.add_row(Text(label), f"{_rate(group, BASELINE):.3g}", *cells, style=style)
    return shown


def _table(title: str) -> Table:
    shown = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    shown.add_column(no_wrap=True)
    return shown


def _add_columns(shown: Table, headings: Iterable[str]) -> None:
    for heading in headings:
        # One word to a line, so that many contenders fit a narrow terminal.
        shown.add_column("\n".join(heading.split()), justify="right", overflow="fold")


def detail_tables(results: list[Result]) -> Iterator[Table]:
    """Figures by contender share a table. Those by kernel differ for each workload."""
    for title, first in results[0].details.items():
        if any(name.startswith(OURS) for name in first):
            shown = _table(title)
            _add_columns(shown, first)
            for result in results:
                if (figures := result.details.get(title)) is None:
                    continue
                cells = [f"{figures[name]:.0f}" if name in figures else "n/a" for name in first]
                several = len(by_workload(results)) < len(results)
                shown.add_row(Text(result.workload + f", {result.case}" * several), *cells)
            yield shown
            continue
        for result in results:
            shown = _table(f"{title}: {result.workload}")
            shown.add_column(justify="right")
            for name, value in result.details[title].items():
                shown.add_row(Text(name), f"{value:.1f}")
            yield shown


def worst_case(results: list[Result]) -> str:
    name = next(name for name in results[0].seconds if name != BASELINE)
    worst = min(results, key=lambda result: result.ratio(name))
    return f"The worst case of {name}: {worst.ratio(name):.3f}, on {worst.workload}, {worst.case}"


def absences(results: list[Result]) -> list[str]:
    reasons = {name: why for result in results for name, why in result.absent.items()}
    return [f"{name} is n/a: {why}" for name, why in reasons.items()]


def document(
    suite: Suite, results: list[Result], workloads: list[Workload], setup: dict[str, Any]
) -> dict[str, Any]:
    groups = by_workload(results)
    return {
        "version": FORMAT_VERSION,
        "suite": suite.name,
        **setup,
        MEAN: ratios(results),
        "workloads": [{**asdict(w), MEAN: ratios(groups[w.name])} for w in workloads],
        "cases": [{**asdict(result), "ratio": ratios([result])} for result in results],
    }


def plot(suite: Suite, results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows, names = _rows(results), _contenders(results)
    if len(workloads := by_workload(results)) > 1:
        rows = rows[len(workloads) :] if suite.charts_cases else [*workloads.items(), rows[-1]]
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(names)
    blues = cycle(("#1668c7", "#5b9be6", "#a3c8f5"))
    greys = cycle(("#8f98a3", "#c9ced4", "#4d555e"))
    for index, name in enumerate(names):
        heights = [ratios(group).get(name, float("nan")) for _, group in rows]
        places = [row + (index - (len(names) - 1) / 2) * width for row in range(len(rows))]
        color = next(blues if name.startswith(OURS) else greys)
        bars = axes.bar(places, heights, width, label=name, color=color)
        axes.bar_label(
            bars,
            fmt="%.2f",
            fontsize=7,
            padding=2,
            rotation=90 * (len(names) > 3),
            bbox={"color": "white", "pad": 0},
        )
    axes.margins(x=0.01, y=0.1)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label=suite.baseline)
    axes.set_xticks(range(len(rows)), [label for label, _ in rows], fontsize=8, parse_math=False)
    axes.set_ylabel(f"speed / {suite.baseline}")
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(names) + 1, 4), frameon=False)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    files.replace(path, image.getvalue())
