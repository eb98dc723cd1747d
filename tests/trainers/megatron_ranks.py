"""Megatron-Core's MoELayer over its SequentialMLP and over ours, with its DDP and checkpoints."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import without_gpu
from lockstep import DEVICE, FP8, RANKS, draw, finish, lockstep
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.optimizer.emerging_optimizers import _is_muon_excluded
from megatron.core.transformer import TransformerConfig
from megatron.training import global_vars
from torch.nn import functional as F

from grouped_gemm.integrations.megatron import Experts, use_grouped_gemm

if DEVICE == "cpu":
    without_gpu.pretend()
torch.compiler.set_stance("force_eager")

E, H, FOLDER = 4, 64, Path(sys.argv[1])
layout = {}


def start(**sizes):
    layout.clear()
    layout.update(sizes)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)


def build(ours=None, seed=0, later=(), **changes):
    """`later` has options that TransformerConfig takes only beside Transformer Engine."""
    options = {"num_layers": 1, "hidden_size": H, "num_attention_heads": 4, "num_moe_experts": E}
    options |= {"moe_ffn_hidden_size": 32, "gated_linear_unit": True, "activation_func": F.silu}
    options |= {"add_bias_linear": False, "use_cpu_initialization": True, "init_method_std": 0.15}
    options["moe_token_dispatcher_type"] = "allgather"  # the other needs a GPU
    config = TransformerConfig(**options | layout | changes, moe_router_dtype="fp64")
    vars(config).update(later)
    spec = get_gpt_layer_local_spec(num_experts=E)
    spec = spec if ours is None else use_grouped_gemm(spec, **ours)
    torch.manual_seed(seed)
    layer = spec.submodules.mlp(config=config, layer_number=1)
    assert isinstance(layer.experts, Experts) == (ours is not None)
    return layer.to(DEVICE)


def views(module, of):
    layer = getattr(module, "module", module)
    experts, found = layer.experts, [of(layer.router.weight)]
    for name in ("linear_fc1", "linear_fc2"):
        for part in ("weight", "bias")[: 1 + layer.config.add_bias_linear]:
            if isinstance(experts, Experts):
                found += of(experts.get_parameter(f"{name}.{part}")).unbind()
            else:
                found += [of(x.get_parameter(f"{name}.{part}")) for x in experts.local_experts]
    return found


def run(module, step):
    """Two microbatches. Delayed weight gradients wait for both backward passes."""
    is_ddp = isinstance(module, DistributedDataParallel)
    layer = getattr(module, "module", module)
    inputs = [draw(step + i, 24, 2, H, dtype=layer.config.params_dtype) for i in (0, 50)]
    if is_ddp:
        module.zero_grad_buffer()
    with module.no_sync() if is_ddp else contextlib.nullcontext():
        (first := (module(inputs[0])[0] - inputs[0].detach()).square().mean()).backward()
    (second := (module(inputs[1])[0] - inputs[1].detach()).square().mean()).backward()
    if layer.config.delay_wgrad_compute:
        weight = layer.experts.linear_fc1.weight
        assert weight.grad is None
        assert not (is_ddp and weight.main_grad.any())
        with module.no_sync() if is_ddp else contextlib.nullcontext():
            layer.backward_dw()
        layer.backward_dw()
    if is_ddp:
        module.finish_grad_sync()
    return first + second, *(x.grad for x in inputs)


def ddp(layer):
    options = {"overlap_grad_reduce": True, "delay_wgrad_compute": layer.config.delay_wgrad_compute}
    return DistributedDataParallel(layer.config, DistributedDataParallelConfig(**options), layer)


def compare(tolerance=1e-5, wrap=lambda x: x, ours=(), later=(), least=0, steps=2, **options):
    pair = wrap(build(**options)), wrap(build(dict(ours), later=later, **options))
    lockstep(*pair, run, tolerance, least, steps, views)


def parameters(layer):
    return views(layer, torch.Tensor.detach)


def pass_checkpoint(name, source, target):
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    offsets, folder = ((0, 0, 1),), FOLDER / name  # as the only layer of a block
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(source.sharded_state_dict("", offsets, metadata), folder)
    wanted = target.sharded_state_dict("", offsets, metadata)
    target.load_state_dict(dist_checkpointing.load(wanted, folder, strict="raise_all"))
    torch.testing.assert_close(parameters(target), parameters(source), rtol=0, atol=0)


start(expert_model_parallel_size=RANKS)
torch.testing.assert_close(parameters(build({})), parameters(build()), rtol=0, atol=0)
compare(steps=20)
on_gpu = {"params_dtype": torch.bfloat16, "bf16": True, "moe_token_dispatcher_type": "alltoall"}
compare(**FP8, ours={"precision": "fp8"}, steps=20, **on_gpu if DEVICE == "cuda" else {})
if DEVICE == "cuda":
    compare(0.03, ddp, later={"gradient_accumulation_fusion": True}, steps=20, **on_gpu)
compare(activation_func=quick_gelu, glu_linear_offset=1.0, activation_func_clamp_value=1.5)
compare(activation_func=F.mish, glu_linear_offset=0.5)
compare(activation_func=squared_relu, gated_linear_unit=False)
compare(moe_apply_probs_on_input=True, moe_router_topk=1, moe_router_pre_softmax=True)
compare(later={"delay_wgrad_compute": True})
for delay in (False, True):
    for fusion in (False, True):
        later = {"delay_wgrad_compute": delay, "gradient_accumulation_fusion": fusion}
        compare(wrap=ddp, later=later, steps=20 if fusion else 2)
pass_checkpoint("to ours", build(seed=1), build({}))
pass_checkpoint("and back", build({}, seed=2), build())

# Megatron's FSDP makes the buffer only when it is asked to, and may want it overwritten.
layer, plain = build({"fsdp": True}, later={"gradient_accumulation_fusion": True}), build({})
for weight in layer.experts.parameters():
    weight.__fsdp_param__ = weight.overwrite_main_grad = True
    weight.get_main_grad = lambda weight=weight: torch.full_like(weight, torch.nan)
for module in (layer, plain):
    module(draw(0, 24, 2, H))[0].square().sum().backward()
for weight, twin in zip(layer.experts.parameters(), plain.experts.parameters(), strict=True):
    torch.testing.assert_close(weight.main_grad, twin.grad)

rows, probs, sizes = (
    draw(0, 6, H),
    torch.rand(6, device=DEVICE),
    torch.tensor([6] + [0] * (E // RANKS - 1)),
)
out, grad_out = torch.empty(2, 6, H, device=DEVICE)
plain.experts(rows, sizes, probs, output_buffer=out, grad_input_buffer=grad_out)[0].sum().backward()
torch.testing.assert_close((out, grad_out), (plain.experts(rows, sizes, probs)[0], rows.grad))

config = dataclasses.replace(plain.config, num_layers=3, moe_layer_freq=[0, 1, 1])
block = use_grouped_gemm(get_gpt_decoder_block_spec(config, use_transformer_engine=False))
mlps = [spec.submodules.mlp for spec in block.layer_specs[1:]]
assert [type(make(config=config).experts) for make in mlps] == [Experts] * 2

with pytest.raises(ValueError, match="the optimizer is Muon"):
    _is_muon_excluded(plain.experts.linear_fc1.weight)
with (
    mock.patch.object(global_vars, "_GLOBAL_ARGS", argparse.Namespace(optimizer="soap")),
    pytest.raises(ValueError, match="optimizer is 'soap'"),
):
    build({})
for name, value in {"moe_mlp_glu_interleave_size": 32, "fp8": "hybrid", "fp4": "e2m1"}.items():
    with pytest.raises(ValueError, match=f"{name} is {value!r}"):
        build({}, later={name: value})
with pytest.raises(ValueError, match="first_last_layers_bf16 is True"):
    build({"precision": "fp8"}, later={"first_last_layers_bf16": True})
with pytest.raises(ValueError, match="spec has no MoE layer"):
    use_grouped_gemm(get_gpt_layer_local_spec())

if RANKS > 1:
    start(expert_tensor_parallel_size=RANKS)
    torch.testing.assert_close(parameters(build({})), parameters(build()), rtol=0, atol=0)
    compare()
    pass_checkpoint("cut, to ours", build(seed=1), build({}))
    pass_checkpoint("cut, and back", build({}, seed=2), build())
finish()
