"""OLMo-core's two dropless experts modules. Its whole layers need a GPU."""

from functools import partial

import pytest
import torch
from lockstep import DEVICE, FP8, RANKS, draw, finish, lockstep
from olmo_core.config import DType
from olmo_core.nn.moe.mlp import DroplessMoEMLP
from olmo_core.nn.moe.v2 import routed_experts
from olmo_core.nn.moe.v2.ep_config import ExpertParallelConfig
from olmo_core.nn.transformer import TransformerConfig
from torch.distributed.device_mesh import init_device_mesh

from grouped_gemm.integrations.olmo_core import use_grouped_gemm

E, H, INNER = 4, 64, 32
SIZES = torch.tensor([40, 0, 1, 23][: E // RANKS], device=DEVICE)
ROWS = int(SIZES.sum())
DTYPE, TOLERANCE = (torch.float32, 1e-5) if DEVICE == "cpu" else (torch.bfloat16, 0.03)


def loop(a, b, sizes, trans_b=False, **_):
    """In place of the GPU's grouped product, which here would be ours."""
    pairs = zip(a.split(sizes.tolist()), b.mT if trans_b else b, strict=True)
    return torch.cat([x @ w for x, w in pairs])


if DEVICE == "cpu":
    routed_experts.gmm, routed_experts.USE_TORCH_GROUPED_MM = loop, False


def new(activation="swiglu", bias=False, **options):
    config = routed_experts.RoutedExpertsConfig(
        H, INNER, E, bias, DType.float32, activation=activation, **options
    )
    module = config.build()
    if RANKS > 1:
        module.apply_ep(init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("ep_dp", "ep_mp")))
    for parameter in module.parameters():
        parameter.data.normal_(std=1 / 6)
    return module.to(DEVICE, DTYPE)


def old():
    torch.manual_seed(0)
    module = DroplessMoEMLP(d_model=H, hidden_size=INNER, num_experts=E)
    module._gmm = loop
    if RANKS > 1:
        module.apply_ep(init_device_mesh("cpu", (RANKS,)))
    return module.to(DEVICE, DTYPE)


def run(module, step, weighted=False):
    x, weights, options = draw(step, ROWS, H, dtype=DTYPE), draw(step + 50, ROWS, 1), {}
    if weighted:
        options = {"row_weights": weights}
        if hasattr(module, "precision"):
            options["down_proj_out"], options["up_proj_input_grad_out"] = x.new_empty(2, ROWS, H)
    y = module(x, SIZES, **options)
    (loss := (y.float() - x.detach()).square().mean()).backward()
    if len(options) > 1:
        assert y.data_ptr() == options["down_proj_out"].data_ptr()
    return loss, options.get("up_proj_input_grad_out", x.grad), *[weights.grad] * weighted


def local(module, of):
    return [x.to_local() if hasattr(x, "to_local") else x for x in map(of, module.parameters())]


lockstep(new(), use_grouped_gemm(new()), run, TOLERANCE)
lockstep(new(), use_grouped_gemm(new()), partial(run, weighted=True), TOLERANCE)
lockstep(new(), use_grouped_gemm(new(), precision="fp8"), run, **FP8)
for options in (
    {"activation": "relu2"},
    {"activation": "gpt_oss_swiglu", "bias": True, "activation_limit": 1.5},
):
    # bf16 often lands on the limit exactly, where the two pass the gradient differently.
    lockstep(
        new(**options),
        use_grouped_gemm(new(**options)),
        run,
        TOLERANCE * (5 if DEVICE == "cuda" else 1),
        steps=2,
    )
lockstep(old(), use_grouped_gemm(old()), run, 0.03, views=local)
lockstep(old(), use_grouped_gemm(old(), precision="fp8"), run, **FP8, views=local)
assert use_grouped_gemm(new()).state_dict().keys() == new().state_dict().keys()
whole = TransformerConfig.olmoe_1B_7B(vocab_size=128, n_layers=2).build(init_device="meta")
assert sum(hasattr(x, "precision") for x in use_grouped_gemm(whole).modules()) == 2

model = torch.nn.Sequential(new(), second := new())
second.rowwise_fp8 = routed_experts.MoERowwiseFP8Config(enabled=True)
with pytest.raises(ValueError, match="1 has rowwise_fp8"):
    use_grouped_gemm(model)
assert type(model[0]) is routed_experts.RoutedExperts
second = use_grouped_gemm(new())
second.rowwise_fp8 = routed_experts.MoERowwiseFP8Config(enabled=True)
with pytest.raises(ValueError, match="RoutedExperts has rowwise_fp8"):
    run(second, 0)
block = torch.nn.ModuleDict({"routed_experts": new()})
block.ep = ExpertParallelConfig(path="rowwise_wave")
with pytest.raises(ValueError, match="model has the expert-parallel path rowwise_wave"):
    use_grouped_gemm(block)
with pytest.raises(ValueError, match="Linear has no dropless experts"):
    use_grouped_gemm(torch.nn.Linear(2, 2))
finish()
