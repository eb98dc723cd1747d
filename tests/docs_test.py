"""The docs' examples run, and their links lead somewhere."""

import itertools
import re

import pytest
import torch

from grouped_gemm import nn
from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.gpu] * bool(re.search(r"blaslt\.|CUDAGraph", code)),
    )
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name != "distributed.md"  # distributed_test.py runs it under torchrun
]


def saved_model(folder):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    return {"name": folder, "tokens": torch.randint(64, (2, 8))}


def checkpoint():
    tensors, config = {}, {"quant_method": "awq", "bits": 4, "group_size": 32}
    for expert, name in itertools.product(range(2), ["gate", "up", "down"]):
        prefix = f"model.layers.0.mlp.experts.{expert}.{name}_proj"
        tensors[f"{prefix}.qweight"] = torch.randint(2**31, (32, 4)).int()
        tensors[f"{prefix}.qzeros"] = torch.randint(2**31, (1, 4)).int()
        tensors[f"{prefix}.scales"] = torch.rand(1, 32)
    layer, x = nn.MoE(32, 32, 2, 1), torch.randn(5, 32)
    return {"tensors": tensors, "config": {"quantization_config": config}, "layer": layer, "x": x}


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path):
    """Some examples take the reader's own model or checkpoint as given."""
    names = saved_model(tmp_path) if "from_pretrained" in code else {}
    if "peft" in code:
        pytest.importorskip("peft")
    if named := re.search(r'name = "(.+)"', code):
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(named[1], "config.json")
        except OSError as error:
            pytest.skip(f"the Hub cannot be reached: {error}")
    names |= checkpoint() if "from_checkpoint" in code else {}
    exec(code, names)
    assert names["y"].isfinite().all()
    assert names["y"].any()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
