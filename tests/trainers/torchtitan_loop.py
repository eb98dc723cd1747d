"""torchtitan's whole Trainer: FSDP2, expert parallelism, a zero-bubble pipeline and checkpoints."""

import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lockstep import RANK, RANKS, finish
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn import functional as F
from torchtitan.tools import utils

# Before the rest of torchtitan reads them.
utils.device_type, utils.device_module = "cpu", mock.MagicMock()
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties().total_memory = 1
utils.device_module.memory_stats.return_value = {}
utils.device_module.current_device.return_value = 0
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, OverrideConfig, ParallelismConfig
from torchtitan.models.common.attention.attention import InnerAttention
from torchtitan.models.qwen3 import flavors
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

from grouped_gemm.integrations.torchtitan import Experts
from grouped_gemm.plan._runner import Runner

TOKENS, STEPS, SAVED, FOLDER = 32, 6, 3, Path(sys.argv[1])
torch.compiler.set_stance("force_eager")
torch.library.impl("aten::mm.dtype", "CPU", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
torch.library.impl(
    "aten::addmm.dtype_out",
    "CPU",
    lambda c, a, b, dtype, out, **more: torch.addmm(c, a.to(dtype), b.to(dtype), out=out, **more),
)


class Attention(InnerAttention):
    """Its own have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
        heads = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*heads, is_causal=True, **options).transpose(0, 1)


class Tokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


class Batches(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, dp_rank, **_):
        self.rank, self.count = dp_rank, 0

    def __iter__(self):
        while True:
            self.count += 1
            generator = torch.Generator().manual_seed(self.count % 2 * RANKS + self.rank)
            tokens = torch.randint(64, (TOKENS + 1,), generator=generator)
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def small_layers(build=flavors._build_qwen3_moe_layers, **options):
    """Each token takes every expert, so no rounding changes its choice."""
    sizes = {"n_layers": 4, "n_heads": 2, "n_kv_heads": 1, "moe_hidden_dim": 32}
    layers = build(**options | sizes | {"num_experts": 4, "top_k": 4})
    for layer in layers:
        theirs = layer.attention.inner_attention
        layer.attention.inner_attention = Attention.Config(sharding_config=theirs.sharding_config)
    return layers


flavors._build_qwen3_moe_layers = small_layers


def train(folder, ours, parallelism):
    """Each step's loss and gradient norm. It resumes, if the folder has a checkpoint."""
    _clear_sharding_prop_cache()  # which would hand out the meshes of an earlier run
    config = qwen3_moe_debug(TOKENS, parallelism=ParallelismConfig(**parallelism))
    config.dump_folder, config.debug.seed = str(folder), 0
    config.tokenizer, config.dataloader = Tokenizer.Config(), Batches.Config()
    config.training.steps, config.training.disable_cuda_graphs = STEPS, True
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.optim = Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=5e-4)]),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
    )
    config.checkpointer = CheckpointManager.Config(interval=SAVED, keep_latest_k=0)
    if "num_pp_microbatches" in parallelism:
        config.activation_remat = None  # which cannot run a backward pass twice
    if ours:
        config.override = OverrideConfig(imports=["grouped_gemm.integrations.torchtitan.experts"])
    trainer, figures = config.build(), []
    modules = [module for part in trainer.engine.model_parts for module in part.modules()]
    for module in modules:
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    assert any(isinstance(module, Experts) for module in modules) == ours
    trainer.metrics_processor.log = lambda _, loss, __, norm, **___: figures.append((loss, norm))
    with mock.patch("time.sleep"):
        trainer.train()
    trainer.close()
    return torch.tensor(figures)


def resume(source, ours, parallelism):
    target = source.with_name(f"{source.name}, resumed on {ours}")
    if RANK == 0:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(f"step-{STEPS}"))
    dist.barrier()
    return train(target, ours, parallelism)


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0, msg=f"{found}\n{expected}")


ZERO_BUBBLE = {"pipeline_parallel_degree": RANKS, "num_pp_microbatches": 4}
ZERO_BUBBLE["pipeline_parallel_schedule"] = "InterleavedZeroBubble"
for name, parallelism in {"ep": {"expert_parallel_degree": RANKS}, "zb": ZERO_BUBBLE}.items():
    expected = train(theirs := FOLDER / f"{name}, theirs", False, parallelism)
    with mock.patch.object(Runner, "__call__", autospec=True, side_effect=Runner.__call__) as spy:
        found = train(ours := FOLDER / f"{name}, ours", True, parallelism)
    assert_alike(found, expected)
    assert RANK < RANKS - 1 or found[-1, 0] < 0.95 * found[0, 0]
    assert resume(ours, True, parallelism).equal(found[SAVED:])
    assert_alike(resume(ours, False, parallelism), found[SAVED:])
    assert_alike(resume(theirs, True, parallelism), expected[SAVED:])

    ops = Counter(call.args[0].plan.spec.schedule.name for call in spy.call_args_list)
    if name == "zb":  # a first half leaves two products to the second, which runs nothing else
        assert ops["outer"] == 2 * ops["layer_backward_into"] > 0, ops
        assert ops["layer_backward_into"] + ops["layer_backward"] <= ops["layer"], ops
finish()
