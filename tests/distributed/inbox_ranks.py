"""Ranks on one GPU, which move rows through symmetric memory. Argument: a checkpoint's folder.

NCCL refuses two ranks on one GPU, so the group is gloo's.
"""

import copy
import datetime
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from grouped_gemm import nn
from grouped_gemm.distributed import shard_experts

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
torch.cuda.set_device(0)
torch.cuda.init()
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
FOLDER, RANK, RANKS, H = Path(sys.argv[1]), dist.get_rank(), dist.get_world_size(), 64
mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")


def make_layer(seed=0, **options):
    torch.manual_seed(seed)
    options |= {"bias": True, "selection_bias": True, "device": "cuda", "dtype": torch.bfloat16}
    return nn.MoE(H, 32, 8, 2, shared_intermediate=32, **options)


def tokens(*counts):
    return torch.randn(sum(counts[:RANKS]), H, device="cuda").bfloat16().split(counts[:RANKS])


def step(layer, x):
    """The result, and the gradients of x and of this rank's experts."""
    y = layer(x := x.detach().requires_grad_())
    leaves = [x, *(p for p in layer.experts.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(y.float().square().sum(), leaves)
    return [y.detach(), *(x.to_local() if isinstance(x, DTensor) else x for x in grads)]


def of_one_process(plain, xs):
    results, counts = step(plain, torch.cat(xs)), [len(x) for x in xs]
    by_token = [x.split(counts)[RANK] for x in results[:2]]
    return by_token + [x.chunk(RANKS)[RANK] / RANKS for x in results[2:]]


def near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.float() - theirs).norm() <= 0.015 * theirs.float().norm()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# The first call has no room in the inboxes. Then idle ranks, and all tokens on two experts.
plain = make_layer()
layers = [shard_experts(copy.deepcopy(plain), mesh, max_tokens=most) for most in (None, 64)]
assert layers[0].experts.sharding.memory is not None
with mock.patch.dict(os.environ, GROUPED_GEMM_EXCHANGE="all_to_all"):
    layers.append(shard_experts(copy.deepcopy(plain), mesh))
for counts, bias in [((9, 50, 7, 3), 0), ((6, 0, 0, 4), 0), ((0,) * 4, 0), ((4, 5, 0, 3), 10)]:
    for each in (plain, *layers):
        each.gate.selection_bias[:2] = bias
    xs = tokens(*counts)
    counted, fixed, by_all_to_all = (step(layer, xs[RANK]) for layer in layers)
    near(counted, of_one_process(plain, xs))
    near(fixed, counted)
    same(by_all_to_all, counted)

# A graph follows new routing, also while one rank runs ahead of the others.
plain = make_layer()
layer, x = shard_experts(copy.deepcopy(plain), mesh, max_tokens=64), tokens(*[20] * 4)[RANK].clone()
with torch.cuda.stream(stream := torch.cuda.Stream()):
    torch.cuda.synchronize()
    step(layer, x)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
    results = step(layer, x)
batches, found = [tokens(*[20] * 4) for _ in range(3)], []
for xs in batches:
    time.sleep(0.2 * (RANK > 0))
    x.copy_(xs[RANK])
    graph.replay()
    found.append([each.clone() for each in results])
torch.cuda.set_sync_debug_mode("error")
same_batch = step(layer, x)
torch.cuda.set_sync_debug_mode("default")
same(same_batch, found[-1])
for xs, results in zip(batches, found, strict=True):
    near(results, of_one_process(plain, xs))

layer.compile(fullgraph=True, backend="aot_eager")
near(step(layer, x), found[-1])

for format, precision in [("int4", None), ("fp8", "fp8")]:
    plain, xs = nn.quantize_module(make_layer(precision=precision), format), tokens(9, 30, 7, 3)
    layer = shard_experts(copy.deepcopy(plain), mesh)
    expected = of_one_process(plain, xs)
    near(step(layer, xs[RANK]), expected)
    with torch.no_grad():
        near([layer(xs[RANK])], expected[:1])

if RANKS == 4:
    dcp.save(shard_experts(make_layer(), mesh).state_dict(), checkpoint_id=FOLDER)
else:
    layer, xs = shard_experts(make_layer(seed=1), mesh), tokens(9, 5)
    dcp.load(state := layer.state_dict(), checkpoint_id=FOLDER)
    layer.load_state_dict(state)
    near(step(layer, xs[RANK]), of_one_process(make_layer(), xs))

with pytest.raises(RuntimeError, match="the ranks are calling different layers"):
    [shard_experts(make_layer(), mesh) for _ in range(2)][RANK == 0](x)

# A rank that makes no call stops the other's GPU, at the group's time limit.
if RANKS == 2:
    group = dist.new_group(timeout=datetime.timedelta(seconds=8))
    dist.barrier()
    layer = shard_experts(make_layer(), DeviceMesh.from_group(group, "cuda"), max_tokens=64)
    layer(x)
    torch.cuda.synchronize()
    if RANK == 0:
        with pytest.raises(RuntimeError, match="CUDA error"):
            layer(x)
            torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))
