"""Any module that holds a QuantizedWeight stores it as plain tensors, and can be offloaded."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from grouped_gemm.quant._weight import QuantizedWeight, from_state_dict
from grouped_gemm.quant.formats import PARTS

M = TypeVar("M", bound=nn.Module)


def upgrade(module: M) -> M:
    """Makes parameters of the quantised weights of a model that 0.2 or older pickled, in place.

    Our own layers need no call of this.

    Args:
        module: as `torch.load` gave it.

    Returns:
        The module.

    Examples:
        >>> model = grouped_gemm.quant.upgrade(torch.load(path, weights_only=False))
    """
    for name, child in list(module._modules.items()):
        if isinstance(child, QuantizedWeight):
            del module._modules[name]
            setattr(module, name, child.mT if getattr(module, "is_transposed", False) else child)
        elif child is not None:
            upgrade(child)
    return module


def real(module: nn.Module, name: str) -> Any:
    """A parameter's numbers, even if accelerate has offloaded them."""
    stored, own = _offloaded(module), getattr(module, name)
    return stored[name] if own.is_meta and stored is not None else own


def replace(module: nn.Module, name: str, value: Tensor) -> None:
    """Sets a parameter. An offloaded module gets it at each call from now on."""
    if (stored := _offloaded(module)) is not None:
        stored.replaced[name] = value if value.is_cpu else value.cpu()
        value = value.to(getattr(module, name).device)
    setattr(module, name, value if isinstance(value, nn.Parameter) else nn.Parameter(value))


def follow_offloading(module: nn.Module, *_: object) -> None:
    _offloaded(module)


def _offloaded(module: nn.Module) -> "_Assembling | None":
    hook: Any = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False):
            if not isinstance(each.weights_map, _Assembling):
                each.weights_map = _Assembling(each.weights_map, module)
            return each.weights_map
    return None


class _Assembling(Mapping[str, Any]):
    """accelerate looks an offloaded weight up by its name, in a state dict that has its parts."""

    def __init__(self, stored: Any, module: nn.Module) -> None:
        self.stored = stored
        self.replaced: dict[str, Tensor] = {}
        self.weights = {
            name: (weight.transposed, list(weight.state_dict())) for name, weight in _held(module)
        }

    def __getitem__(self, name: str) -> Any:
        if name in self.replaced or name not in self.weights:
            return self.replaced[name] if name in self.replaced else self.stored[name]
        transposed, keys = self.weights[name]
        try:
            weight = from_state_dict({key: self.stored[f"{name}.{key}"] for key in keys})
        except KeyError:  # it was given the parameters
            return self.stored[name]
        return weight.mT if transposed else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _held(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in module._parameters.items() if isinstance(x, QuantizedWeight)]


def _registering(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if isinstance(parameter, QuantizedWeight) and _save not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_save)
        module._register_load_state_dict_pre_hook(_load, with_module=True)


def _save(module: nn.Module, state: Any, prefix: str, metadata: object) -> None:
    for name, weight in _held(module):
        del state[prefix + name]
        weight.state_dict(state, f"{prefix}{name}.")
        # accelerate reads the state dict before it offloads. So no other call pays for a hook.
        weight.marks = weight.marks._replace(on_offload=partial(_watch, weakref.ref(module)))


def _watch(reference: "weakref.ref[nn.Module]") -> None:
    module = reference()
    if module is not None and follow_offloading not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(follow_offloading)


def _load(module: nn.Module, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    """It leaves torch nothing to do but to copy each weight to itself."""
    _, missing, unexpected, _ = rest
    for name, weight in list(module._parameters.items()):
        key: str = prefix + name
        if isinstance(weight, QuantizedWeight):
            if isinstance(state.get(key), QuantizedWeight):
                state.pop(key).state_dict(state, f"{key}.")
            given = {x.removeprefix(f"{key}."): x for x in state if x.startswith(f"{key}.")}
            arrived = {x: state.pop(given[x]) for x in ("header", *PARTS) if x in given}
            names = weight.receive(
                arrived, bool(metadata.get("assign_to_params_buffers")), f"{key}."
            )
            missing += [f"{key}.{x}" for x in names if x not in arrived]
            unexpected += [f"{key}.{x}" for x in arrived if x not in names]
            unexpected += [key] * (key in state)
            state[key] = weight
        elif hasattr(weight, "placements") and f"{key}.header" in state:
            state[key] = _shard_of(state, f"{key}.", weight)


def _shard_of(state: dict[str, Tensor], prefix: str, like: Any) -> Tensor:
    """This rank's part of a whole weight that every rank has."""
    from torch.distributed.tensor import distribute_tensor

    whole = from_state_dict({x: state.pop(x) for x in list(state) if x.startswith(prefix)}, prefix)
    own = whole.mT if like.to_local().transposed else whole
    return distribute_tensor(own, like.device_mesh, like.placements, src_data_rank=None)


register_module_parameter_registration_hook(_registering)
