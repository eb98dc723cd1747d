"""torchtitan's RoutedExperts, through its override, its dispatcher, its remat and FSDP2."""

import dataclasses
import importlib
from functools import partial

import pytest
import torch
import torch_remat as remat
from lockstep import FP8, RANK, RANKS, draw, finish, lockstep
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode
from torchtitan.config import Configurable, OverrideConfig, ParallelismConfig, apply_overrides
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.lora import get_lora_grouped_linear
from torchtitan.models.common.moe.moe import MoE, RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

from grouped_gemm.integrations.torchtitan import Experts

E, H, INNER, TOKENS = 4, 64, 32, 48
TARGET = "grouped_gemm.integrations.torchtitan.experts"


@dataclasses.dataclass(kw_only=True, slots=True)
class Root(Configurable.Config):
    experts: RoutedExperts.Config


def build(override=None, w2=None, sharded=RANKS > 1, **options):
    config = RoutedExperts.Config(
        w13=GroupedLinear.Config(group_size=E, in_features=H, out_features=INNER, num_linears=2),
        w2=w2 or GroupedLinear.Config(group_size=E, in_features=INNER, out_features=H),
        token_dispatcher=AllToAllTokenDispatcher.Config(num_experts=E, top_k=2),
        **options,
    )
    root = Root(experts=config)
    if override is not None:
        assert apply_overrides(OverrideConfig(imports=[(TARGET, override)]), root)
    module = root.experts.build()
    torch.manual_seed(0)
    for parameter in module.parameters():
        whole = torch.randn_like(parameter) / 6
        parameter.data = whole.chunk(RANKS)[RANK].clone() if sharded else whole
    return module


def run(module, step):
    """Every expert has the same load, which the dispatcher needs over gloo."""
    x, scores = draw(step, TOKENS, H, dtype=torch.bfloat16), draw(step, TOKENS, 2)
    ids = (torch.arange(TOKENS)[:, None] + torch.tensor([step, step + 1])) % E
    y = module(x, scores.softmax(1), ids, ids.flatten().bincount())
    (loss := (y.float() - x.detach()).square().mean()).backward()
    return loss, x.grad, scores.grad


def checkpointed(module, *patterns):
    module.configure_remat_regions(*patterns)
    module.forward = remat.checkpoint(region_name="block")(module.forward)
    return module


if RANKS > 1:
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
assert {k: v.shape for k, v in build({}).state_dict().items()} == {
    k: v.shape for k, v in build().state_dict().items()
}
lockstep(build(), build({}), run, 0.03)
lockstep(build(), build({"precision": "fp8"}), run, **FP8)
# At exactly the limit, which bf16 often is, torch's clamp passes no gradient and ours does.
for activation, tolerance in [
    (ClampedSwiGLU.Config(swiglu_limit=1.5), 0.15),
    (SiTUGLU.Config(), 0.03),
]:
    make = partial(build, activation_fn=activation)
    lockstep(make(), make({}), run, tolerance, steps=2)

# In units of the down product: nine for both passes, and two more for each rerun of up.
for patterns, work in [([["*"]], 9), ([["*"], ["w13.*"]], 11), ([[]], 12)]:
    lockstep(build(), checkpointed(build({}), *patterns), run, 0.03, steps=2)
    with FlopCounterMode(display=False) as counter:
        run(checkpointed(build({}), *patterns), 0)
    assert counter.get_total_flops() == work * 2 * 2 * TOKENS * H * INNER, patterns

set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)
pair = [
    fully_shard(build(x, sharded=False), mesh=init_device_mesh("cpu", (RANKS,))) for x in (None, {})
]
lockstep(*pair, run, 0.03, views=lambda m, of: [of(p).to_local() for p in m.parameters()])


def block(family, flavor, ours):
    """The last MoE block of one of its own models, with the override applied to the whole."""
    models = importlib.import_module(f"torchtitan.models.{family}")
    config = models.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=128)
    if ours:
        apply_overrides(OverrideConfig(imports=[TARGET]), config)
    module = list(config.traverse(MoE.Config))[-1][1].build()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.05)
    assert isinstance(module.routed_experts, Experts) == ours
    return module


def run_block(module, step):
    x = draw(step, TOKENS, module.routed_experts.w13.in_features)
    y = module(x, aux_loss_denominator=torch.tensor(float(TOKENS)))
    (loss := (y - x.detach()).square().mean()).backward()
    return loss, x.grad


for model in [
    ("qwen3", "debugmodel_moe"),
    ("gpt_oss", "debugmodel"),
    ("deepseek_v3", "debugmodel"),
]:
    lockstep(block(*model, False), block(*model, True), run_block, 0.03, steps=2)

lora = get_lora_grouped_linear(GroupedLinear).Config
adapted = lora(group_size=E, in_features=INNER, out_features=H, rank=8, alpha=1.0)
with pytest.raises(ValueError, match="w2 is a LoRAGroupedLinear"):
    build({}, w2=adapted)
with pytest.raises(ValueError, match="precision is 'mxfp8'"):
    build({"precision": "mxfp8"})
finish()
