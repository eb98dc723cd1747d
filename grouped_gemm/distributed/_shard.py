"""Finds a model's experts, and shares their parameters among the ranks of a mesh."""

import importlib
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from grouped_gemm.distributed._layer import Sharding
from grouped_gemm.distributed._memory import find_memory
from grouped_gemm.nn import Experts

M = TypeVar("M", bound=nn.Module)


def shard_experts(module: M, mesh: DeviceMesh, *, max_tokens: int | None = None) -> M:
    """Gives each rank of a mesh an equal run of the experts, in place, from rank 0's values.

    Each rank then calls the module on tokens of its own, and all must make the same calls. An
    expert's gradient is that of the mean of the ranks' losses, as DDP and FSDP give for the other
    parameters.

    Args:
        module: an `nn.MoE` or a whole model, ours or transformers'.
        mesh: a 1-D `DeviceMesh`.
        max_tokens: the most that a rank gives in a call. With it, no call waits for the GPU, so
            CUDA graphs and `fullgraph=True` work.

    Returns:
        The module, whose experts' parameters are now DTensors.

    Raises:
        TypeError: if the module has no experts, or they are sharded already.
        ValueError: if the experts do not divide among the ranks.

    Examples:
        >>> from grouped_gemm import distributed
        >>> layer = distributed.shard_experts(grouped_gemm.nn.MoE(16, 32, 4, 2), mesh)
        >>> layer(torch.randn(10, 16)).sum().backward()
    """
    return shard(module, mesh, max_tokens, own=frozenset())


def shard(module: M, mesh: DeviceMesh, max_tokens: int | None, own: frozenset[Tensor]) -> M:
    """`own` has the parameters that hold only this rank's experts already."""
    check_sharding(mesh, max_tokens)
    found = _find(module)
    for path, experts in found.items():
        for name, whole in experts.named_parameters(path, recurse=False):
            if isinstance(whole, DTensor):
                raise TypeError(
                    f"{name} is a DTensor; expected a whole weight: shard the experts once, and "
                    "before fully_shard"
                )
            if whole not in own:
                count_share(name, len(whole), mesh.size())
        if getattr(getattr(experts, "_hf_hook", None), "offload", False):
            raise ValueError(f"{path} is offloaded; expected its weights on this rank's device")
    memory = find_memory(mesh.get_group(), torch.empty(0, device=mesh.device_type).device)
    for experts in found.values():
        for name, x in list(experts.named_parameters(recurse=False)):
            make: Any = DTensor.from_local if x in own else distribute_tensor
            part = make(x.detach(), mesh, [Shard(0)])
            experts.register_parameter(name, nn.Parameter(part, x.requires_grad))
        experts.sharding = Sharding(mesh, max_tokens, memory)
    if not all(isinstance(experts, Experts) for experts in found.values()):
        _transformers().use_our_experts(module)
    return module


def sharded_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Finds the parameters that `shard_experts` made, such as for `fully_shard`'s `ignored_params`.

    Args:
        module: any that holds sharded experts.

    Returns:
        Those parameters.

    Examples:
        >>> from grouped_gemm import distributed
        >>> layer = distributed.shard_experts(grouped_gemm.nn.MoE(16, 32, 4, 2), mesh)
        >>> len(distributed.sharded_parameters(layer))
        2
    """
    return {x for experts in _sharded(module).values() for x in experts.parameters(recurse=False)}


def check_sharding(mesh: DeviceMesh, max_tokens: int | None) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; expected a DeviceMesh")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; expected one, such as mesh['ep']")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError(f"max_tokens is {max_tokens!r}; expected a positive integer or None")


def count_share(name: str, experts: int, ranks: int) -> int:
    if experts % ranks:
        raise ValueError(
            f"{name} has {experts} experts; expected a multiple of the mesh's {ranks} ranks"
        )
    return experts // ranks


def _find(module: nn.Module) -> dict[str, Any]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; expected a torch.nn.Module")
    found = {path: x for path, x in module.named_modules() if isinstance(x, Experts)}
    for path, experts in found.items():
        if type(experts).forward is not Experts.forward:
            raise TypeError(f"{path} has a forward of its own; expected that of nn.Experts")
    if any(type(x).__module__.startswith("transformers") for x in module.modules()):
        for name, experts, _ in _transformers().experts_weights(module):
            found[name.rpartition(".")[0]] = experts
    if not found:
        raise TypeError(
            f"this {type(module).__name__} has no experts; expected a grouped_gemm.nn.MoE, or a "
            "model that holds some, or a transformers model"
        )
    return found


def _sharded(module: nn.Module) -> dict[str, Any]:
    named = module.named_modules()
    return {path: x for path, x in named if isinstance(vars(x).get("sharding"), Sharding)}


def _registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Has DDP leave the experts alone. Another wrapper may have renamed them since the sharding."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    ranks = torch.distributed.get_process_group_ranks(parent.process_group)
    for path, experts in _sharded(child).items():
        own = dict(experts.named_parameters(path, recurse=False))
        is_copied = sorted(ranks) != sorted(experts.sharding.mesh.mesh.tolist())
        if is_copied and any(x.requires_grad for x in own.values()):
            raise ValueError(
                f"{path} is sharded over other ranks than DDP's, so DDP cannot average its copies' "
                "gradients; expected fully_shard on the experts, over the mesh's other dimension"
            )
        parent.parameters_to_ignore.update(own)


def _transformers() -> Any:
    """Our own layers need no transformers."""
    return importlib.import_module("grouped_gemm.integrations.transformers")


register_module_module_registration_hook(_registering)
