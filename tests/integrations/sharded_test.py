"""transformers' models with sharded experts, in real processes."""

import pytest
import torch

from support import torchrun

pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("peft")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="as the tests of expert parallelism")
def test_two_ranks_match_one_process(tmp_path):
    assert torchrun(2, "tests/integrations/sharded_ranks.py", tmp_path).count("passed") == 2
