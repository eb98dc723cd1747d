"""Each name in the reference documents its arguments, and its example runs."""

import doctest
import inspect
import pkgutil
import re

import pytest
import torch

import grouped_gemm
from docs_test import saved_model
from support import ROOT, torchrun

NAMES = re.findall(r"^::: (.+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)


def public(name):
    if "integrations" in name:
        needs = {"transformers": "transformers", "peft": "peft", "megatron": "megatron.core"}
        pytest.importorskip(needs.get(tool := name.split(".")[2], tool))
    return pkgutil.resolve_name(name)


def test_the_reference_has_every_top_level_name():
    names = [n for n in grouped_gemm.__all__ if not inspect.ismodule(getattr(grouped_gemm, n))]
    assert {f"grouped_gemm.{name}" for name in names} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_every_argument_is_documented(name):
    thing = public(name)
    signature = inspect.signature(
        thing.__init__ if thing is grouped_gemm.QuantizedWeight else thing
    )
    section = re.search(r"^(Args|Attributes):\n(.+\n?)+", inspect.getdoc(thing), re.MULTILINE)
    documented = re.findall(r"^    \**(\w+):", section[0] if section else "", re.MULTILINE)
    assert documented == [x for x in signature.parameters if x != "self" and x[0] != "_"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.gpu] * bool(re.search("matmul|algorithms", name)))
        for name in NAMES
        # A method's example is its class's, and docs/trainers.md has the trainers'.
        if not re.search(r"[A-Z]\w+\.|use_grouped_gemm|distributed", name)
    ],
)
def test_example_runs(name, tmp_path):
    """Some take the reader's own model or pickle as given."""
    text, given = inspect.getdoc(public(name)), {"torch": torch, "grouped_gemm": grouped_gemm}
    if "integrations" in name:
        given |= saved_model(tmp_path) | {"folder": tmp_path / "adapter"}
    if "upgrade" in name:
        torch.save(torch.nn.Linear(2, 2), given.setdefault("path", tmp_path / "model.pt"))
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 0
    assert failed == 0


def test_the_sharded_examples_run_on_two_ranks(tmp_path):
    texts = [inspect.getdoc(public(name)) for name in NAMES if "distributed" in name]
    (script := tmp_path / "examples.py").write_text(
        "import doctest, torch, grouped_gemm\n"
        "mesh = torch.distributed.init_device_mesh('cpu', (2,))\n"
        f"text = {chr(10).join(text + chr(10) for text in texts)!r}\n"
        "example = doctest.DocTestParser().get_doctest(text, globals(), '', None, 0)\n"
        "failed, attempted = doctest.DocTestRunner().run(example)\n"
        "assert attempted and not failed\n"
    )
    torchrun(2, script)
