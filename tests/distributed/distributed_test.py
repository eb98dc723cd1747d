"""Expert parallelism, in real processes. distributed_ranks.py has the checks."""

import json
import re

import pytest
import torch

from support import ROOT, torchrun

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="its FSDP2 sums over gloo")


def test_four_two_and_one_ranks_match_one_process_and_share_a_checkpoint(tmp_path):
    for ranks, loads in ((4, 0), (2, 2), (1, 1)):
        out = torchrun(
            ranks, "tests/distributed/distributed_ranks.py", tmp_path / "checkpoint", "cpu"
        )
        assert out.count("loaded") == loads


def test_the_training_example_learns_under_torchrun(tmp_path):
    options = "--device cpu --steps 30 --hidden 32 --layers 1 --context 16 --batch 8 --lr 0.02"
    torchrun(2, "examples/train.py", "--losses", tmp_path / "losses", *options.split())
    losses = json.loads((tmp_path / "losses").read_text())
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    torchrun(1, "tests/distributed/distributed_ranks.py", tmp_path / "none", "cuda")


def test_the_example_in_the_docs_runs(tmp_path):
    if torch.cuda.device_count() in range(1, 4):
        pytest.skip("needs four GPUs, or none")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)[1]
    end = "assert 0 < norm < 10\ntorch.distributed.destroy_process_group()\n"
    (tmp_path / "example.py").write_text(code + end)
    torchrun(4, tmp_path / "example.py")
