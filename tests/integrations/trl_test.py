"""TRL's trainers over quantised experts, against the same run on dequantised ones."""

import importlib

import pytest
import torch
from safetensors.torch import load_file

from support import torchrun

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


@pytest.mark.parametrize("way", ["DDP", "FSDP2"])
def test_sft_on_two_ranks(tmp_path, way):
    _, plain = bases(tmp_path)
    torchrun(2, loop.__file__, tmp_path, way)
    assert_same_adapter(tmp_path / way, loop.train("SFT", plain, tmp_path / "runs"))
