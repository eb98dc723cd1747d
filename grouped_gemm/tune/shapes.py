"""The problems to tune, from flags or from a CSV file."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from grouped_gemm.bench.workloads import UsageError
from grouped_gemm.blaslt import EPILOGUES, FP8
from grouped_gemm.runtime import files
from grouped_gemm.runtime.checks import FLOATS, MAX_DIMENSION

_TYPES = {str(t).removeprefix("torch."): t for t in (*FLOATS, *FP8, torch.int8, torch.int32)}
_TYPES |= dict(zip(("bf16", "fp16", "fp32", "fp64"), FLOATS, strict=True))
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_CHOICES: dict[str, Mapping[str, Any]] = {
    "dtype": _TYPES,
    "out_dtype": _TYPES,
    "epilogue": {name.lower(): name for name in EPILOGUES} | {"none": None},
    "trans_a": _TRUTHS,
    "trans_b": _TRUTHS,
}


class Shape(NamedTuple):
    """a [m, k] @ b [k, n]. trans_a and trans_b say that they lie in memory as [k, m] and [n, k]."""

    m: int
    k: int
    n: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype | None = None
    epilogue: str | None = None
    trans_a: bool = False
    trans_b: bool = False

    def __str__(self) -> str:
        given = {k: v for k, v in self._asdict().items() if self._field_defaults.get(k) != v}
        return " ".join(f"{key}={value}".replace("torch.", "") for key, value in given.items())


def parse(cells: Mapping[str, str], place: str) -> Shape:
    """An empty cell takes the default."""
    values: dict[str, Any] = {}
    for name in Shape._fields:
        text = cells.get(name, "").strip()
        if not text and name in Shape._field_defaults:
            continue
        if name in _CHOICES:
            expected, key = f"one of {', '.join(_CHOICES[name])}", text.lower()
            if key in _CHOICES[name]:
                values[name] = _CHOICES[name][key]
        else:
            expected = f"a whole number from 1 to {MAX_DIMENSION}, without separators"
            if re.fullmatch(r"[0-9]{1,10}(\.0{1,2})?", text) and 1 <= float(text) <= MAX_DIMENSION:
                values[name] = int(float(text))
        if name not in values:
            raise UsageError(f"{place}: {name} is {text[:40]!r}; expected {expected}")
    return Shape(**values)


def read_csv(path: Path, defaults: Mapping[str, str]) -> list[Shape]:
    try:
        text = files.read(path, files.MIB).decode("utf-8-sig")
        reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
        rows = {line: row for line, row in enumerate(reader, 1) if "".join(row).strip()}
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{path} is not a CSV file in UTF-8: {error}") from None
    if len(rows) < 2:
        raise UsageError(f"{path} has no shapes; expected a header such as m,k,n and then rows")
    header = [name.strip().lower() for name in rows.pop(min(rows))]
    for name in header:
        if name and (name not in Shape._fields or header.count(name) > 1):
            raise UsageError(
                f"{path} has the column {name[:40]!r}; expected each of "
                f"{', '.join(Shape._fields)} at most once, separated by commas"
            )
    shapes = []
    for line, row in rows.items():
        names = header + [""] * len(row)
        filled = [(name, cell) for name, cell in zip(names, row, strict=False) if cell.strip()]
        if any(not name for name, _ in filled):
            raise UsageError(f"{path}, line {line} has a value in a column without a name")
        shapes.append(parse({**defaults, **dict(filled)}, f"{path}, line {line}"))
    return shapes
