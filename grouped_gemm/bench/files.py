"""Reads users' files: a Hugging Face config.json, and recorded group sizes."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from grouped_gemm.bench.workloads import UsageError
from grouped_gemm.runtime import files
from grouped_gemm.runtime.checks import MAX_EXPERTS

MAX_BYTES = 16 * files.MIB

# Each family's name for a quantity. An expert's own widths come before the model's.
CONFIG_KEYS = {
    "hidden": ("moe_latent_size", "moe_hidden_size", "hidden_size", "d_model"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_hidden_size",
        "intermediate_size",
        "d_ff",
    ),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    # A plain "top_k" is the sampler's.
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
}
_MISSING_VALUE = re.compile(r"#.*|[-+]?(nan|inf|infinity|n/?a|null|none|)", re.IGNORECASE)
_TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")


def read_config(path: Path, wanted: list[str], required: bool = True) -> dict[str, int]:
    """The `wanted` quantities of CONFIG_KEYS."""
    config = _parse_json(path, files.read(path, MAX_BYTES))
    if not isinstance(config, dict):
        raise UsageError(f"{path} holds a {type(config).__name__}; expected a JSON object")
    for section in _TEXT_MODELS:
        if isinstance(config.get(section), dict):
            config = config[section]
    if isinstance(config.get("ffn_config"), dict):
        config = config | config["ffn_config"]

    found, missing = {}, []
    for quantity in wanted:
        keys = CONFIG_KEYS[quantity]
        if key := next((key for key in keys if config.get(key) is not None), None):
            found[quantity] = _config_count(path, key, config[key])
        else:
            missing.append(f"{' or '.join(keys)} (or give --{quantity.replace('_', '-')})")
    if missing and required:
        raise UsageError(f"{path} lacks " + "; and ".join(missing))
    return found


def _config_count(path: Path, key: str, value: Any) -> int:
    # Some families give a value for each layer.
    values = value if isinstance(value, list) and value else [value]
    first = values[0]
    whole = type(first) is int or (type(first) is float and first.is_integer())
    if not whole or first < 1 or any(other != first for other in values):
        raise UsageError(f"{path}: {key} is {value!r:.60}; expected one positive integer")
    return int(first)


def read_sizes(path: Path, experts: int | None = None) -> list[int]:
    """Rows per expert: a JSON list, or one row or one column of numbers, under optional titles.

    pandas gives a column with no name the title 0. Only the number of `experts` can tell that.
    """
    try:
        text = files.read(path, MAX_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from None
    if text.lstrip().startswith(("[", "{")):
        values = _parse_json(path, text)
        if not isinstance(values, list):
            raise UsageError(f"{path} holds a JSON object; expected a list of rows per expert")
        _check_count(path, len(values), "items")
        cells = [(f"item {index + 1}", str(value)) for index, value in enumerate(values)]
    else:
        cells = _table_cells(path, text)
        if len(cells) - 1 == experts and cells[0][1] == "0" and cells[0][0] != cells[1][0]:
            del cells[0]
    sizes = [_size(f"{path}, {place}", cell) for place, cell in cells]
    if not any(sizes):
        raise UsageError(f"{path} has no rows; expected a count of rows for each expert")
    return sizes


def _check_count(path: Path, count: int, what: str, spare: int = 0) -> None:
    if count > MAX_EXPERTS + spare:
        raise UsageError(f"{path} has {count} {what}; expected at most {MAX_EXPERTS} experts")


def _table_cells(path: Path, text: str) -> list[tuple[str, str]]:
    lines = text.splitlines()
    _check_count(path, len(lines), "lines", spare=1000)
    rows = [
        (f"line {number}", _split(path, number, line))
        for number, line in enumerate(lines, 1)
        if not line.startswith("# ")
    ]
    # Titles and the gaps above them go. A missing value must stay, to be refused.
    start = None
    for index, (_, row) in enumerate(rows):
        if any(re.search(r"\d", cell) or _MISSING_VALUE.fullmatch(cell) for cell in row if cell):
            rows = rows[index if start is None else start :]
            break
        if any(row):
            start = index + 1
    else:
        return []
    while not any(rows[-1][1]):
        rows.pop()
    if len(rows) == 1:
        place, row = rows[0]
        while not row[-1]:
            row.pop()
        return [(place, cell) for cell in row]

    # A spreadsheet may save empty columns beside the one that it has.
    column = next(i for _, row in rows for i, cell in enumerate(row) if cell)
    for place, row in rows:
        if (count := sum(map(bool, row))) > 1:
            raise UsageError(
                f"{path}, {place} has {count} values and is not the only line; "
                "expected one row or one column of sizes, without thousands separators"
            )
    return [(place, "".join(row[column : column + 1])) for place, row in rows]


def _split(path: Path, number: int, line: str) -> list[str]:
    delimiter = next((mark for mark in ",;\t" if mark in line), " ")
    _check_count(path, line.count(delimiter) if delimiter != " " else len(line.split()), "cells")
    try:
        reader = csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip().strip("'") for cell in next(reader)]
    except csv.Error as error:
        raise UsageError(f"{path}, line {number} is not CSV: {error}") from None
    if delimiter != "\t":
        return cells
    # Between tabs, spaces part values too, unless they could be grouping one number's digits.
    return [part for cell in cells for part in re.split(r"  +| (?!\d{3}\b)", cell)]


def _size(place: str, cell: str) -> int:
    # 512.0 and numpy's 5.12e+02 are whole numbers, but 1.000 may mean a thousand, and 024 may
    # be the rest of 1,024.
    number = re.fullmatch(r"\+?(0|[1-9]\d*)(\.\d*)?([eE]\+?\d+)?", cell)
    if not number or re.fullmatch(r"\d{1,3}\.\d{3}", cell) or not float(cell).is_integer():
        raise UsageError(
            f"{place} has {cell[:40]!r}; expected a whole number of rows, from 0 up and "
            "without separators"
        )
    return int(float(cell))


def _parse_json(path: Path, content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
