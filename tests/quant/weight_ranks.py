"""Quantised weights under DDP, fully_shard and DTensor. weight_tensor_test.py runs it."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from grouped_gemm import QuantizedWeight, nn

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))


def make(format, seed=0, **options):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(nn.MoE(64, 32, 4, 2), nn.FusedDenseGeluDense(64, 40, 64))
    return nn.quantize_module(model, format, **options)


def step(model, x):
    model.zero_grad()
    (y := model(x)).square().mean().backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return y, [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads]


for format, options in [("int4", {"group_size": 32, "symmetric": False}), ("nvfp4", {})]:
    whole, x = make(format, **options), torch.randn(9, 64)
    expected = step(copy.deepcopy(whole), x)

    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    assert not model.modules_buffers  # which it would broadcast at every step
    for _ in range(2):
        torch.testing.assert_close(step(model, x), expected)

    model = copy.deepcopy(whole)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    for name, weight in whole.named_parameters():
        if isinstance(weight, QuantizedWeight):
            own = model.get_parameter(name).to_local()
            assert isinstance(own, QuantizedWeight)
            assert len(own) <= -(-len(weight) // ranks)
    for _ in range(2):
        torch.testing.assert_close(step(model, x), expected)

    full = StateDictOptions(full_state_dict=True)
    other = make(format, seed=1, **options)
    fully_shard(other, mesh=mesh)
    state = get_model_state_dict(model, options=full)
    set_model_state_dict(other, dict(state), options=full)
    torch.testing.assert_close(step(other, x), expected)
    (plain := make(format, seed=2, **options)).load_state_dict(state)
    torch.testing.assert_close(step(plain, x), expected)

    narrow = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model := copy.deepcopy(whole), mesh=mesh, mp_policy=narrow)
    torch.testing.assert_close(step(model, x)[0], copy.deepcopy(whole).bfloat16()(x.bfloat16()))

    weight = whole[0].experts.down_proj
    sharded = distribute_tensor(weight.clone(), mesh, [Shard(0)])
    assert isinstance(sharded.to_local(), QuantizedWeight)
    assert sharded.full_tensor().dequantize().equal(weight.dequantize())
