"""Imports point down docs/architecture.md's table, and each folder keeps its private names."""

import ast
import re

import pytest

from support import ROOT, python

LAYERS = [
    ("bench", "tune", "info"),
    ("integrations", "distributed"),
    ("ops", "backend"),
    ("nn",),
    ("functional", "blaslt"),
    ("autograd",),
    ("plan",),
    ("backends",),
    ("steps",),
    ("quant",),
    ("runtime",),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = sorted(path.relative_to(ROOT) for path in (ROOT / "grouped_gemm").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("grouped_gemm"):
            yield from ([*node.module.split("."), each.name][1:] for each in node.names)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_imports(path):
    home = path.with_suffix("").parts[1:]
    for parts in imports(path):
        if home[0] in DEPTH and parts[0] in DEPTH:
            assert DEPTH[parts[0]] >= DEPTH[home[0]], parts
        for index, part in enumerate(parts):
            assert not part.startswith("_") or tuple(parts[:index]) == home[:index] != (), parts


def test_importing_the_package_leaves_dynamo_unloaded():
    run = python("-c", "import sys, grouped_gemm; print('torch._dynamo' in sys.modules)")
    assert run.stdout == "False\n", run.stderr


@pytest.mark.parametrize("path", FILES, ids=str)
def test_torchs_private_names_are_in_one_file(path):
    if path.name != "private.py" and "bench" not in path.parts:
        pattern = r"\b(?:torch|forward_ad|Tensor)(?:\.\w+)*\._[a-zA-Z]\w*|from torch\S* import _\w+"
        assert re.findall(pattern, (ROOT / path).read_text()) == []
