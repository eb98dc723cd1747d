"""examples/train.py, run as a user runs it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import torch

from support import ROOT, on_hopper, python


def train(*arguments):
    return python("examples/train.py", *arguments, env=os.environ | {"PYTHONPATH": str(ROOT)})


def losses(path, *arguments):
    run = train("--losses", path, *arguments)
    assert run.returncode == 0, run.stderr
    return torch.tensor(json.loads(path.read_text()))


def test_learns_a_text_on_the_cpu(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Grüße aus der Ferne. " * 50, encoding="utf-8")
    options = "--device cpu --steps 40 --hidden 64 --layers 1 --context 16 --batch 8 --lr 0.01"
    curve = losses(tmp_path / "losses.json", "--text", text, *options.split())
    assert curve[0] > 5
    assert curve[-1] < 1


def test_names_a_text_that_is_too_short(tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    assert "the text has 3 bytes" in train("--text", tmp_path / "short.txt").stderr


@on_hopper
def test_gives_the_same_falling_curve_as_the_torch_backend(target, tmp_path):
    with ThreadPoolExecutor() as pool:
        names = [target.backend, "torch"]
        curves = pool.map(lambda name: losses(tmp_path / name, "--backend", name), names)
    ours, torchs = (curve.view(10, 20).mean(1) for curve in curves)
    assert ours[-1] < 0.6 * ours[0]
    torch.testing.assert_close(ours, torchs, rtol=0.02, atol=0)
