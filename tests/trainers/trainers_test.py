"""Each trainer's own experts against ours, in real processes. .ci/trainers installs them."""

import importlib.util

import pytest

from support import torchrun

TRAINERS = {"torchtitan": "torchtitan", "megatron": "megatron", "olmo": "olmo_core"}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_trains_as_on_its_own_experts(trainer, ranks, tmp_path, monkeypatch):
    if importlib.util.find_spec(TRAINERS[trainer]) is None:
        pytest.skip(f"needs {TRAINERS[trainer]}")
    if trainer == "torchtitan":  # its script has run only on the CPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert torchrun(ranks, f"tests/trainers/{trainer}_ranks.py", tmp_path).count("passed") == ranks


@pytest.mark.parametrize("trainer", ["torchtitan", "megatron"])
def test_its_whole_loop_trains_saves_and_resumes(trainer, tmp_path, monkeypatch):
    if importlib.util.find_spec(trainer) is None:
        pytest.skip(f"needs {trainer}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert torchrun(2, f"tests/trainers/{trainer}_loop.py", tmp_path).count("passed") == 2
