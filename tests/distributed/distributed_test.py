"""Expert parallelism, in real processes. distributed_ranks.py has the checks."""

import json
import math
import re

import pytest
import torch

import grouped_gemm  # noqa: F401 (the docs' example uses it)
from grouped_gemm import moe
from grouped_gemm.distributed import InTurn
from grouped_gemm.steps import Layer
from layer_support import assert_near, reference_mlp
from support import ROOT, Target, python, torchrun, with_gradients

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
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


@pytest.mark.gpu
def test_four_and_two_processes_share_one_gpu_through_their_inboxes(tmp_path):
    for ranks in (4, 2):
        torchrun(ranks, "tests/distributed/inbox_ranks.py", tmp_path / "checkpoint")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "hidden"), [(1, 64), (3, 35), (8, 256)])
@pytest.mark.parametrize("max_tokens", [None, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_number_of_ranks_in_turn(ranks, hidden, max_tokens, dtype):
    target, counts = Target(None, "cuda", dtype), [300, 0, 17, 1, 64, 5, 2, 90][:ranks]
    ids = torch.randint(-1, 25, (sum(counts), 3), device="cuda")
    by_token = [target.randn(len(ids), hidden), target.randn(len(ids), 3)]
    stacks = [target.randn(24, 80, hidden, scale=0.1), target.randn(24, hidden, 40, scale=0.1)]
    expected, grad = with_gradients(lambda x, *rest: moe(x, ids, *rest), by_token + stacks)
    turns = InTurn(ranks, max_tokens)

    def step(rank):
        own_ids, own_grad, *own = (x.split(counts)[rank] for x in (ids, grad, *by_token))

        def run(x, weights, up, down):
            # The weights' gradient is cast long after the next rank's has arrived.
            weights = weights.to(torch.promote_types(dtype, torch.float32)).view_as(weights)
            weights.register_hook(lambda _: torch.cuda._sleep(10**7))
            layer = Layer(x, up, down, None, None, weights, ids=own_ids)
            return turns.shardings[rank].moe(layer, "swiglu", None)

        return with_gradients(run, own + [x.chunk(ranks)[rank] for x in stacks], own_grad)[0]

    *found, up, down = map(torch.cat, zip(*turns.run(step), strict=True))
    assert_near([*found, up * ranks, down * ranks], expected)


def test_the_example_in_the_docs_runs(tmp_path):
    if torch.cuda.device_count() in range(1, 4):
        pytest.skip("needs four GPUs, or none")
    end = "assert 0 < norm < 10\n"
    (tmp_path / "example.py").write_text(EXAMPLES[0] + end)
    torchrun(4, tmp_path / "example.py")


def test_the_docs_calls_for_deepep_agree():
    """On imitations of what its three modes give one rank, with NaN wherever they write nothing."""
    tokens, up, down = torch.randn(9, 16), torch.randn(4, 16, 16) / 4, torch.randn(4, 16, 8)
    local_ids, align = torch.tensor([[0], [3], [-1], [0], [2], [0], [3], [0], [0]]), 4
    owned = [tokens[local_ids[:, 0] == expert] for expert in range(4)]
    stack, rows = torch.full((4, 9, 16), math.nan), torch.full((24, 16), math.nan)
    spans = [slice(0, 5), slice(8, 8), slice(8, 9), slice(12, 14)]
    for expert, span in enumerate(spans):
        stack[expert, : len(owned[expert])] = rows[span] = owned[expert]
    counts, ends = torch.tensor([5, 0, 1, 2]).int(), torch.tensor([x.stop for x in spans]).int()
    exec(EXAMPLES[1], names := globals() | locals() | {"slot_weights": torch.ones(9, 1)})
    for expert, span in enumerate(spans):
        expected = reference_mlp(owned[expert], up[expert], down[expert])
        torch.testing.assert_close(names["normal"][local_ids[:, 0] == expert], expected)
        torch.testing.assert_close(names["low_latency"][expert, : counts[expert]], expected)
        torch.testing.assert_close(names["expanded"][span], expected)


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_sharded_suite(ranks, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = (
        "--suite sharded --hidden 32 --intermediate 16 --experts 4 --top-k 2 --tokens 50 --json"
    )
    if ranks:
        out = torchrun(ranks, "grouped_gemm/bench/__main__.py", *options.split())
    else:
        out = python("-m", "grouped_gemm.bench", *options.split(), check=True).stdout
    cases = ["step", "step, max_tokens", "T=16", "rows at starts", "rows by capacity"]
    assert [case["case"] for case in json.loads(out)["cases"]] == cases
