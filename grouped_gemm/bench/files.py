"""Reads users' files: a Hugging Face config.json, and recorded group sizes."""

import json
import re
from pathlib import Path
from typing import Any

from grouped_gemm.bench.workloads import UsageError

# Each family's name for a quantity. An expert's own width comes before the dense MLP's.
CONFIG_KEYS = {
    "hidden": ("hidden_size", "d_model"),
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


def read_config(path: Path, wanted: list[str]) -> dict[str, int]:
    """The `wanted` quantities of CONFIG_KEYS."""
    config = _parse_json(path, path.read_bytes())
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
    if missing:
        raise UsageError(f"{path} lacks " + "; and ".join(missing))
    return found


def _config_count(path: Path, key: str, value: Any) -> int:
    # Some families give a value for each layer.
    values = value if isinstance(value, list) and value else [value]
    first = values[0]
    whole = type(first) is int or (type(first) is float and first.is_integer())
    if not whole or first < 1 or any(other != first for other in values):
        raise UsageError(f"{path}: {key} is {value!r}; expected one positive integer")
    return int(first)


def read_sizes(path: Path) -> list[int]:
    """Rows per expert: a JSON list, or one row or one column of numbers, under optional titles."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from None
    if text.lstrip().startswith(("[", "{")):
        values = _parse_json(path, text)
        if not isinstance(values, list):
            raise UsageError(f"{path} holds a JSON object; expected a list of rows per expert")
        cells = [(f"item {index + 1}", str(value)) for index, value in enumerate(values)]
    else:
        cells = _table_cells(path, text)
    sizes = [_size(f"{path}, {place}", cell) for place, cell in cells]
    if not any(sizes):
        raise UsageError(f"{path} has no rows; expected a count of rows for each expert")
    return sizes


def _table_cells(path: Path, text: str) -> list[tuple[str, str]]:
    first = text[: len(text) - len(text.lstrip())].count("\n") + 1
    lines = {
        number: line.strip().strip(",;")
        for number, line in enumerate(text.strip().splitlines(), first)
        if not line.startswith("# ")
    }
    # Titles and the gaps above them go. A missing value must stay, to be refused.
    for number, line in list(lines.items()):
        if re.search(r"\d", line) or (line and _MISSING_VALUE.fullmatch(line.strip("\"'"))):
            break
        if line:
            lines = {later: kept for later, kept in lines.items() if later > number}
    rows = {number: re.split(r"\s*[,;]\s*|\s+", line) for number, line in lines.items()}
    for number, row in rows.items():
        if len(rows) > 1 and len(row) > 1:
            raise UsageError(
                f"{path}, line {number} has {len(row)} values and is not the only line; "
                "expected one row or one column of sizes, without thousands separators"
            )
    return [(f"line {number}", cell.strip("\"'")) for number, row in rows.items() for cell in row]


def _size(place: str, cell: str) -> int:
    # 512.0 and numpy's 5.12e+02 are whole numbers, but 1.000 may mean a thousand.
    number = re.fullmatch(r"\+?\d+(\.\d*)?([eE]\+?\d+)?", cell)
    if not number or re.fullmatch(r"\d{1,3}\.\d{3}", cell) or not float(cell).is_integer():
        raise UsageError(f"{place} has {cell[:40]!r}; expected a whole number of rows, from 0 up")
    return int(float(cell))


def _parse_json(path: Path, content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
