"""What each rank of distributed_test.py runs. Arguments: the checkpoint's folder, the device."""

import contextlib
import copy
import datetime
import itertools
import math
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from grouped_gemm import keep_fp8_weights, mlp, nn
from grouped_gemm.distributed import _all_to_all, clip_grad_norm_, shard_experts, sharded_parameters

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group(
    "gloo" if DEVICE == "cpu" else "nccl", timeout=datetime.timedelta(seconds=60)
)
RANK, RANKS = dist.get_rank(), dist.get_world_size()
close = torch.testing.assert_close


def make_layer(seed=0):
    torch.manual_seed(seed)
    return nn.MoE(16, 8, 8, 2, bias=True, selection_bias=True, device=DEVICE)


def carried():
    """Records the all-to-alls."""
    carry = _all_to_all.AllToAll._carry
    return mock.patch.object(_all_to_all.AllToAll, "_carry", autospec=True, side_effect=carry)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_against_one_process(sharded, plain, counts, averages=True):
    """Rank r has counts[r] tokens, and the loss is the mean of the ranks' losses."""
    x = torch.randn(sum(counts), 16, device=DEVICE, requires_grad=True)
    expected = plain(x)
    (expected.square().sum() / RANKS).backward()

    mine = x.detach().split(counts)[RANK].requires_grad_()
    y = sharded(mine)
    y.square().sum().backward()
    close(y, expected.split(counts)[RANK])
    close(mine.grad / RANKS, x.grad.split(counts)[RANK])
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        if averages and ours.requires_grad and not isinstance(ours, DTensor):  # as DDP would
            dist.all_reduce(ours.grad.div_(RANKS))
        close(whole(ours.grad), theirs.grad)

    for limit, order, foreach in [(0.5, 1, False), (1e-3, math.inf, True), (1e-4, 2, None)]:
        norm = clip_grad_norm_(sharded.parameters(), limit, order, foreach=foreach)
        expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
        close(norm, expected, rtol=1e-4, atol=0)
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        close(whole(ours.grad), theirs.grad, rtol=1e-3, atol=1e-9)


mesh = init_device_mesh(DEVICE, (RANKS,))
for counts, favoured in [
    ([9, 5, 7, 3], []),
    ([6, 0, 0, 4], []),
    ([4, 5, 0, 3], [0, 1]),
    ([0] * 4, []),
]:
    for max_tokens, format in itertools.product((None, 9), (None, "int4", "fp8")):
        plain = make_layer()
        plain.gate.selection_bias[favoured] = 10  # then only rank 0 receives tokens
        if format:
            nn.quantize_module(plain, format)
        layer = shard_experts(copy.deepcopy(plain), mesh, max_tokens=max_tokens)
        check_against_one_process(layer, plain, counts[:RANKS])

# Only the gradients that are needed travel, also under checkpointing.
for max_tokens, needs in itertools.product((None, 9), [(0, 0), (0, 1), (1, 0)]):
    plain, ids = make_layer().experts, torch.randint(-1, 9, (7, 2), device=DEVICE)
    x, weights = (torch.randn(7, n, device=DEVICE) for n in (16, 2))
    leaves = [t.requires_grad_() for t, need in zip((x, weights), needs, strict=True) if need]
    grads = []
    for experts in (shard_experts(copy.deepcopy(plain), mesh, max_tokens=max_tokens), plain):
        y = checkpoint(experts, x, ids, weights, use_reentrant=False)
        grads.append(torch.autograd.grad(y.square().sum(), [*leaves, experts.down_proj]))
    close([*map(whole, grads[0])], grads[1])

# With max_tokens, both passes are one graph, which all layers share.
layers = [shard_experts(make_layer(seed), mesh, max_tokens=9) for seed in range(2)]
with torch._dynamo.config.patch(error_on_recompile=True):
    for seed, layer in enumerate(layers):
        layer.compile(fullgraph=True, backend="aot_eager")
        check_against_one_process(layer, make_layer(seed), [9, 5, 7, 3][:RANKS])
with pytest.raises(ValueError, match="x has 10 tokens; expected at most max_tokens, 9"):
    shard_experts(make_layer(), mesh, max_tokens=9)(torch.randn(2, 5, 16, device=DEVICE))

# A whole model, under DDP and under one fully_shard.
for wrapper in ("ddp", "fsdp"):
    plain = torch.nn.Sequential(make_layer(), torch.nn.Linear(16, 16, device=DEVICE), make_layer(1))
    model = shard_experts(copy.deepcopy(plain), mesh)
    if wrapper == "ddp":
        model = DistributedDataParallel(torch.nn.Sequential(model))
    else:
        fully_shard(model, mesh=mesh, ignored_params=sharded_parameters(model))
    check_against_one_process(model, plain, [9, 5, 7, 3][:RANKS], averages=False)

for max_tokens in (None, 9) if RANKS > 1 else ():
    layers = [shard_experts(make_layer(), mesh, max_tokens=max_tokens) for _ in range(2)]
    with pytest.raises(RuntimeError, match="the ranks are calling different layers"):
        layers[RANK == 0](torch.randn(5, 16, device=DEVICE))

# Both of each token's experts live on rank 0, and it travels once.
with mock.patch.dict(os.environ, GROUPED_GEMM_EXCHANGE="all_to_all"):
    layer = shard_experts(make_layer(), mesh)
layer.gate.selection_bias[:2] = 10
with carried() as calls:
    y = layer(torch.randn(5, 16, device=DEVICE))
sent = next(x.args[2] for x in calls.mock_calls if x.args[1].shape[1] == 16)
assert sent == [5, 0, 0, 0][:RANKS]
with pytest.raises(ValueError, match="sharded experts have no second derivative"):
    torch.autograd.grad(y.sum(), layer.gate.weight, create_graph=True)
with (
    mock.patch.dict(os.environ, GROUPED_GEMM_EXCHANGE="nvlink"),
    pytest.raises(ValueError, match="GROUPED_GEMM_EXCHANGE is 'nvlink'"),
):
    shard_experts(make_layer(), mesh)

# In FP8, tokens that need no gradient travel in FP8.
for max_tokens in (None, 9):
    plain, x = make_layer().bfloat16(), torch.randn(9, 16, device=DEVICE).bfloat16()
    plain.experts.precision = "fp8"
    layer = shard_experts(copy.deepcopy(plain), mesh, max_tokens=max_tokens)
    with torch.no_grad(), carried() as calls:
        close(layer(x), plain(x), rtol=0.02, atol=0.004)
    assert DEVICE == "cuda" or torch.uint8 in [call.args[1].dtype for call in calls.mock_calls]

# Shared experts run between the two exchanges. A callable activation's parameter is replicated.
for options in ({"shared_intermediate": 8}, {"activation": torch.nn.PReLU(), "gated": False}):
    torch.manual_seed(0)
    plain = nn.MoE(16, 8, 8, 2, **options).to(DEVICE)
    layer, order = shard_experts(copy.deepcopy(plain), mesh), []
    for name in {"experts", "shared_experts"}.intersection(dict(layer.named_children())):
        getattr(layer, name).register_forward_hook(lambda *_, n=name, o=order: o.append(n))
    check_against_one_process(layer, plain, [9, 5, 7, 3][:RANKS])
    assert order == ["shared_experts"] * ("shared_intermediate" in options) + ["experts"]

# What is kept follows the slots that came, which here are only the first of each token's four.
experts, kept = shard_experts(nn.Experts(16, 64, 8, device=DEVICE), mesh), []
ids = torch.tensor([[RANK * 8 // RANKS, -1, -1, -1]] * 50, device=DEVICE)
with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
    experts(
        torch.randn(50, 16, device=DEVICE, requires_grad=True), ids, torch.ones_like(ids).float()
    )
assert (50, 128) in kept
assert max(shape[0] for shape in kept) == 50

layer = shard_experts(make_layer(), mesh)
with pytest.raises(TypeError, match=r"up is a DTensor; .* to_local\(\)"):
    x = torch.ones(8, 16, device=DEVICE)
    mlp(x, layer.experts.gate_up_proj, layer.experts.down_proj, torch.ones(8, dtype=torch.int32))
with pytest.raises(TypeError, match="shard the experts once"):
    shard_experts(layer, mesh)
with pytest.raises(TypeError, match="this Linear has no experts"):
    shard_experts(torch.nn.Linear(2, 2), mesh)
with pytest.raises(ValueError, match="max_tokens is 0; expected a positive integer"):
    shard_experts(make_layer(), mesh, max_tokens=0)
with pytest.raises(ValueError, match=r"expert_weights has shape \[5, 1\]"):
    layer.experts(x[:5], torch.zeros(5, 2, device=DEVICE).long(), x[:5, :1])
if RANKS > 1:
    with pytest.raises(
        ValueError, match=f"has 7 experts; expected a multiple of the mesh's {RANKS}"
    ):
        shard_experts(nn.MoE(16, 8, 7, 2), mesh)

# With summed counts and as many tokens each, the ranks' mean loss is that of the whole batch.
plain, x = make_layer(), torch.randn(RANKS, 9, 16, device=DEVICE)
expected = plain(x, return_aux=True)[1]
aux = plain(x[RANK], return_aux=True, balance_group=dist.group.WORLD)[1]
dist.all_reduce(loss := aux.load_balancing_loss.detach() / RANKS)
close(loss, expected.load_balancing_loss)
plain.gate.update_selection_bias(aux.tokens_per_expert, 1, group=dist.group.WORLD)
load = expected.tokens_per_expert.float()
close(plain.gate.selection_bias, (load.mean() - load).sign())
if RANKS > 1:
    with pytest.raises(ValueError, match=f"group is None in a job of {RANKS} ranks"):
        plain.gate.update_selection_bias(aux.tokens_per_expert)

# FSDP2 gathers each layer's weights anew for each pass, into memory that another's had.
layers = torch.nn.Sequential(*(make_layer(seed) for seed in range(3))).bfloat16()
for layer in layers:
    layer.experts.precision = "fp8"
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
fully_shard(layers, mesh=mesh)
batches = torch.randn(3, 9, 16, device=DEVICE).bfloat16()
for _ in range(2):
    grads = []
    for scope in (keep_fp8_weights, contextlib.nullcontext):
        layers.zero_grad()
        with scope():
            for x in batches:
                layers(x).square().sum().backward()
        grads.append([p.grad.to_local().clone() for p in layers.parameters()])
    close(*grads, rtol=0, atol=0)
    torch.optim.SGD(layers.parameters(), lr=0.1).step()
with keep_fp8_weights():  # the step changes the shards, which leaves no mark on what is gathered
    before = layers(batches[0])
    before.square().sum().backward()
    torch.optim.SGD(layers.parameters(), lr=1).step()
    after = layers(batches[0])
assert not after.equal(before)
close(after, layers(batches[0]), rtol=0, atol=0)

if RANKS == 4:
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "ep"))
    layer = shard_experts(make_layer(), grid["ep"])
    with pytest.raises(ValueError, match="DDP cannot average its copies' gradients"):
        DistributedDataParallel(layer)
    fully_shard(layer.experts, mesh=grid["dp"])
    fully_shard(layer, mesh=mesh)
    check_against_one_process(layer, make_layer(), [9, 0, 7, 3])
    packed = shard_experts(nn.quantize_module(make_layer(), "int4"), mesh)
    dcp.save({"plain": layer.state_dict(), "int4": packed.state_dict()}, checkpoint_id=FOLDER)
elif FOLDER.exists():
    packed = shard_experts(nn.quantize_module(make_layer(seed=1), "int4"), mesh)
    state = shard_experts(make_layer(seed=1), mesh).state_dict()
    dcp.load(both := {"plain": state, "int4": packed.state_dict()}, checkpoint_id=FOLDER)
    close({k: whole(v) for k, v in state.items()}, make_layer().state_dict(), rtol=0, atol=0)
    packed.load_state_dict(both["int4"])
    check_against_one_process(packed, nn.quantize_module(make_layer(), "int4"), [9, 5][:RANKS])
    print("loaded")

# A rank that makes no call at all gives the others an error, at their group's time limit.
if RANKS == 2:
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    layer = shard_experts(make_layer(), DeviceMesh.from_group(group, DEVICE))
    if RANK == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            layer(torch.randn(5, 16, device=DEVICE))
    dist.barrier()
