"""What each release stored still loads.

data/release-0.1.0.pt was saved by commit b168560, and release-0.2.0.pt by ad9592b: modules pickled
whole, their state dicts, an input, and each module's output for it.
"""

import copy
import io

import pytest
import torch

from grouped_gemm import Activation, QuantizedWeight, quant
from support import ROOT

NAMES = ["moe", "int4 moe", "dense", "gelu", "int8 gelu", "grouped"]


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_and_its_state_dict(name):
    stored = torch.load(ROOT / "tests/data/release-0.1.0.pt", weights_only=False)
    module, sizes = stored["modules"][name], [torch.tensor([2, 3])] * (name == "grouped")
    blank = copy.deepcopy(module).to_empty(device="cpu")
    blank.load_state_dict(stored["states"][name])
    for each in (module, blank):
        torch.testing.assert_close(each(stored["x"], *sizes), stored["outputs"][name])


def test_what_0_2_pickled():
    stored = torch.load(ROOT / "tests/data/release-0.2.0.pt", weights_only=False)
    for name, module in stored["modules"].items():
        blank = copy.deepcopy(module).to_empty(device="cpu")
        blank.load_state_dict(stored["states"][name])
        for each in (module, blank):
            torch.testing.assert_close(each(stored["x"]), stored["outputs"][name])
            assert any(isinstance(x, QuantizedWeight) for x in each.parameters())
            torch.testing.assert_close(each.state_dict(), stored["states"][name], rtol=0, atol=0)
    assert stored["weight"].dequantize().equal(stored["plain"])
    with pytest.raises(TypeError, match=r"expected grouped_gemm\.quant\.upgrade"):
        list(stored["holder"].parameters())
    (weight,) = quant.upgrade(stored["holder"]).parameters()
    assert weight.dequantize().equal(stored["plain"])


def test_an_activation_keeps_its_pickled_name():
    torch.save(Activation("swiglu", limit=7), file := io.BytesIO())
    assert b"grouped_gemm.functional._activation\nActivation" in file.getvalue()
    with torch.serialization.safe_globals([Activation]):
        assert torch.load(io.BytesIO(file.getvalue())) == Activation("swiglu", limit=7)
