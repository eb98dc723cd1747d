"""TRL's trainers over quantised experts, against the same run on dequantised ones."""

import importlib
import os

import pytest
import torch
from safetensors.torch import load_file

from support import ROOT, python, torchrun

pytest.importorskip("trl")
models, loop = importlib.import_module("tiny_models"), importlib.import_module("trl_loop")


def bases(folder):
    """A quantised model, and one of the same numbers that runs none of our code."""
    models.make("qwen3_moe").save_pretrained(folder)
    ours, plain = (loop.from_pretrained(folder, quantize="int4", group_size=32) for _ in range(2))
    plain.dequantize().set_experts_implementation("eager")
    return ours, plain


def assert_same_adapter(folder, trainer):
    trainer.save_model(folder.with_name("expected"))
    actual, expected = (
        load_file(x / "adapter_model.safetensors") for x in (folder, folder.with_name("expected"))
    )
    learnt = [x for key, x in actual.items() if ".experts." in key and "lora_B" in key]
    assert len(learnt) == 4
    assert all(x.abs().max() > 1e-4 for x in learnt)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "adapted"), [("SFT", False), ("DPO", False), ("DPO", True), ("GRPO", False)]
)
def test_a_few_steps(tmp_path, kind, adapted):
    ours, plain = bases(tmp_path)
    loop.train(kind, ours, tmp_path / "runs", adapted).save_model(tmp_path / "actual")
    assert_same_adapter(tmp_path / "actual", loop.train(kind, plain, tmp_path / "runs", adapted))


def test_resuming(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    loop.train("SFT", bases(tmp_path)[0], tmp_path, **saving).save_model(tmp_path / "actual")
    base = loop.from_pretrained(tmp_path, quantize="int4", group_size=32)
    resumed = loop.train("SFT", base, tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert_same_adapter(tmp_path / "actual", resumed)


@pytest.mark.parametrize("way", ["DDP", "FSDP2"])
def test_sft_on_two_ranks(tmp_path, way):
    _, plain = bases(tmp_path)
    torchrun(2, loop.__file__, tmp_path, way)
    assert_same_adapter(tmp_path / way, loop.train("SFT", plain, tmp_path / "runs"))


GENERATE = """
import sys, transformers
generate = transformers.pipeline("text-generation", sys.argv[1])
print(generate("w3 w1", max_new_tokens=4, do_sample=False)[0]["generated_text"])
assert "grouped_gemm" not in sys.modules
"""


def test_the_example_ships_a_model_that_has_learnt(tmp_path):
    pytest.importorskip("compressed_tensors")
    models.make("qwen3_moe").save_pretrained(tmp_path)
    loop.make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("w3 w1 w4 w15 w9 w2 w6\n\n" * 8)
    arguments = tmp_path, tmp_path / "text", tmp_path / "new", "--steps", 40, "--lr", 0.01
    run = python("examples/ship.py", *arguments, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert run.returncode == 0, run.stderr
    run = python("-c", GENERATE, tmp_path / "new")
    assert "".join(run.stdout.split()) == "w3w1w4w15w9w2", run.stderr
