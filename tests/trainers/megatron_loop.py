"""Megatron-Core's whole loop: a GPT, its schedule, DDP or FSDP, the optimiser and checkpoints."""

import argparse
import contextlib
import itertools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import without_gpu
from lockstep import RANK, RANKS, finish
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core import optimizer as optimizers
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp import mcore_adapter_v2
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import unwrap_model
from megatron.training import global_vars
from megatron.training.checkpointing import preprocess_fsdp_dtensor_state_dict
from torch.nn import functional as F

from grouped_gemm.integrations.megatron import use_grouped_gemm

E, TOKENS, FOLDER = 4, 16, Path(sys.argv[1])
without_gpu.pretend()
torch.compiler.set_stance("force_eager")
tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()
context = mcore_adapter_v2.FsdpContext  # which takes a device only for its streams
mcore_adapter_v2.FsdpContext = lambda device, **rest: context(mock.Mock(type="cuda"), **rest)


class Run:
    """`ours` has use_grouped_gemm's options, or is None for Megatron's own experts."""

    def __init__(self, ours, seed=0, fsdp=0, optimizer="adam"):
        options = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
        options |= {"num_moe_experts": E, "moe_ffn_hidden_size": 16, "moe_router_topk": E}
        options |= {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
        options |= {"use_cpu_initialization": True, "init_method_std": 0.2}
        options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}
        options |= {"bf16": True, "params_dtype": torch.bfloat16}
        self.config = config = TransformerConfig(
            **options,
            moe_token_dispatcher_type="allgather",
            expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
            finalize_model_grads_func=finalize_model_grads,
        )
        spec = get_gpt_layer_local_spec(num_experts=E)
        spec = spec if ours is None else use_grouped_gemm(spec, **ours)
        torch.manual_seed(seed)
        model = GPTModel(config, spec, 64, TOKENS)
        with torch.no_grad():  # Megatron draws the same experts on each rank
            for name, weight in model.named_parameters():
                weight *= 1 + parallel_state.get_expert_model_parallel_rank() * ("experts" in name)
        model = Float16Module(config, model)
        wrapping = {"use_distributed_optimizer": fsdp != 2}
        if fsdp:
            wrapping |= {"use_megatron_fsdp": True, "megatron_fsdp_version": fsdp}
            ddp = DistributedDataParallelConfig(
                **wrapping, data_parallel_sharding_strategy="optim_grads_params"
            )
            groups = ProcessGroupCollection.use_mpu_process_groups()
            self.model = FullyShardedDataParallel(
                config, ddp, model, device=torch.device("cpu"), pg_collection=groups
            )
        else:
            ddp = DistributedDataParallelConfig(**wrapping)
            self.model = DistributedDataParallel(config, ddp, model)
        self.optimizer_config = optimizers.OptimizerConfig(
            optimizer=optimizer,
            lr=0.01,
            clip_grad=0,  # FSDP v2 clips only with Transformer Engine
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=fsdp != 2,
        )
        if optimizer == "adam":
            self.optimizer = optimizers.get_megatron_optimizer(self.optimizer_config, [self.model])

    def train(self, steps):
        return [self.step(step) for step in steps]

    def step(self, step):
        generator = torch.Generator().manual_seed(step % 2 * RANKS + RANK)
        batches = iter(torch.randint(64, (2, 4, TOKENS), generator=generator))
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=batches,
            model=[self.model],
            num_microbatches=2,
            seq_length=TOKENS,
            micro_batch_size=4,
            forward_only=False,
        )
        assert self.optimizer.step()[0]
        return sum(result["loss"] for result in results) / 2

    def state(self, format, is_loading):
        metadata = {"distrib_optim_sharding_type": format, "checkpoint_version": 3.1}
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        if format == "fsdp_dtensor":
            for adam in self.adams():  # unlike Transformer Engine's, it has skipped empty shards
                for p in itertools.chain.from_iterable(x["params"] for x in adam.param_groups):
                    moments = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
                    adam.state[p] = adam.state[p] or {"step": torch.tensor(3.0), **moments}
            state = {"model": unwrap_model(self.model).state_dict_for_save_checkpoint()}
        else:
            state = {"model": unwrap_model(self.model).sharded_state_dict(metadata=metadata)}
        state["optimizer"] = self.optimizer.sharded_state_dict(
            state, is_loading=is_loading, metadata=metadata
        )
        return state

    def save(self, name, format):
        (FOLDER / name).mkdir(exist_ok=True)
        state = self.state(format, False)
        if format == "fsdp_dtensor":
            state = preprocess_fsdp_dtensor_state_dict(self.config, state, unwrap_model(self.model))
            dcp.save(state, checkpoint_id=FOLDER / name)
        else:
            dist_checkpointing.save(state, FOLDER / name)

    def load(self, name, format):
        if format != "fsdp_dtensor":
            self.step(1)  # without Transformer Engine, the optimiser has no state to fill till then
        state = self.state(format, True)
        if format == "fsdp_dtensor":
            renamed = preprocess_fsdp_dtensor_state_dict(
                self.config, state, unwrap_model(self.model)
            )
            dcp.load(renamed, checkpoint_id=FOLDER / name)
        else:
            state = dist_checkpointing.load(state, FOLDER / name)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        # And it gives all parameters one step counter, which torch's Adam would raise for each.
        for adam in self.adams():
            for kept in adam.state.values():
                kept["step"] = kept["step"].clone()
        return self

    def adams(self):
        chain = getattr(self.optimizer, "chained_optimizers", [self.optimizer])
        return [each.optimizer for each in chain]


def forward(batches, model):
    tokens = next(batches)
    positions = torch.arange(TOKENS).expand_as(tokens)
    mask = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    losses = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return losses, lambda x: (x.mean(), {"loss": x.mean().item()})


def assert_alike(found, expected, tolerance=0.02):
    assert found == pytest.approx(expected, rel=tolerance), (found, expected)


def launched_with(**options):
    return mock.patch.object(global_vars, "_GLOBAL_ARGS", argparse.Namespace(**options))


FIRST, REST, PORTABLE, FLAT = range(3), range(3, 7), "fully_reshardable", "dp_reshardable"
parallel_state.initialize_model_parallel(expert_model_parallel_size=min(RANKS, 2))

theirs, ours = Run(None), Run({})
expected = theirs.train(FIRST)
assert_alike(ours.train(FIRST), expected)
theirs.save("theirs", PORTABLE)
theirs.save("theirs, flat", FLAT)
ours.save("ours", PORTABLE)
expected, unbroken = expected + theirs.train(REST), ours.train(REST)
assert expected[-1] < 0.8 * expected[0]
assert_alike(unbroken, expected[3:])
assert Run({}, seed=1).load("ours", PORTABLE).train(REST) == unbroken
assert_alike(Run({}, seed=1).load("theirs", PORTABLE).train(REST), expected[3:])
assert_alike(Run(None, seed=1).load("ours", PORTABLE).train(REST), unbroken)

# Megatron's default format is right only between like experts.
refused = pytest.raises(ValueError, match=f"is {FLAT!r}, .* expected {PORTABLE!r}")
with refused:
    ours.save("refused", FLAT)
with refused:
    ours.load("theirs, flat", FLAT)
usual = {"save": "folder", "use_distributed_optimizer": True, "ckpt_format": "torch_dist"}
with launched_with(**usual), refused:
    Run({})
with launched_with(**usual, dist_ckpt_optim_fully_reshardable=True, finetune=True):
    Run({}).model.sharded_state_dict(metadata={"distrib_optim_sharding_type": FLAT})
(bound := Run({"portable": False})).train(FIRST)
bound.save("ours, flat", FLAT)
assert Run({"portable": False}, seed=1).load("ours, flat", FLAT).train(REST) == unbroken

for version in (1, 2):
    run = Run({"fsdp": True}, fsdp=version)
    assert_alike(run.train(FIRST), expected[:3])
    run.save(f"fsdp {version}", "fsdp_dtensor")
    assert_alike(unbroken := run.train(REST), expected[3:])
    run = Run({"fsdp": True}, seed=1, fsdp=version).load(f"fsdp {version}", "fsdp_dtensor")
    assert_alike(run.train(REST), unbroken, 1e-3)
    with pytest.raises(ValueError, match=r"expected use_grouped_gemm\(spec, fsdp=True\)"):
        Run({}, fsdp=version).train(FIRST)

# Without the package emerging-optimizers, Megatron gets only as far as marking the weights.
run = Run({}, optimizer="soap")
with (
    mock.patch.object(optimizers, "HAVE_EMERGING_OPTIMIZERS", True),
    mock.patch.dict(optimizers._EMERGING_OPTIMIZERS, soap=None),
    pytest.raises(AttributeError, match="default_param_overrides"),
):
    optimizers.get_megatron_optimizer(run.optimizer_config, [run.model])
with pytest.raises(ValueError, match="the optimizer is one for matrices, such as SOAP"):
    forward(iter(torch.zeros(1, 4, TOKENS, dtype=torch.int64)), run.model)
finish()
