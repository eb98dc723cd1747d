"""What changes after we have looked at it is followed, or refused."""

import pytest
import torch

from grouped_gemm import Activation, gmm, linear, mlp, nn
from layer_support import SIZES, E, H, swiglu
from support import BF16, FP16, FP32, each_device

LAYERS = {
    "experts": lambda: (nn.Experts(H, 16, E), torch.zeros(131, 1).long(), torch.ones(131, 1)),
    "callable": lambda: (nn.MoE(H, 16, E, 2, activation=swiglu, gated=True),),
    "grouped": lambda: (nn.GroupedLinear(H, 16, E), torch.tensor(SIZES)),
    "dense": lambda: (nn.FusedDenseGeluDense(H, 16, H),),
    "router": lambda: (nn.Router(H, E, 2),),
}


@each_device
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("change", [FP16, FP32, "shape", "device"], ids=str)
def test_a_weight_that_changes_before_the_backward_pass_is_refused(device, kind, change):
    if change == "device" and device == "cpu":
        pytest.skip("there is no other device")
    module, *rest = LAYERS[kind]()
    x = torch.randn(131, H, device=device, dtype=BF16, requires_grad=True)
    y = module.to(device, BF16)(x, *(each.to(device) for each in rest))
    if change == "shape":
        for parameter in module.parameters():
            parameter.data = parameter.data[1:]
    else:
        module.to("cpu" if change == "device" else change)
    with pytest.raises(RuntimeError, match="expected each to keep its type, device and shape"):
        (y[1] if kind == "router" else y).sum().backward()


class Doubled(Activation):
    def __call__(self, x):
        return 2 * super().__call__(x)


@each_device
def test_a_subclass_of_activation_is_called(device):
    x, up, down = (torch.randn(*shape, device=device) for shape in [(5, 8), (16, 8), (8, 8)])
    own, sizes = Doubled("swiglu"), torch.tensor([5])
    hidden = 2 * swiglu(x @ up.T)
    torch.testing.assert_close(linear(x, up, activation=own), hidden)
    torch.testing.assert_close(gmm(x, up.T[None], sizes, activation=own), hidden)
    torch.testing.assert_close(mlp(x, up, down, activation=own), hidden @ down.T)
    experts = nn.Experts(8, 8, 1, activation=own, device=device)
    experts.load_state_dict({"gate_up_proj": up[None], "down_proj": down[None]})
    ones = torch.ones(5, 1, device=device)
    torch.testing.assert_close(experts(x, 0 * ones.long(), ones), hidden @ down.T)
