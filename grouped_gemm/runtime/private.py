"""Every private name of torch's or Python's that the package calls, with what it is for.

They may change in any release, so tests/runtime/private_test.py holds each to what we need of it.
Not here: the tables and hooks of nn.Module, which its subclasses use, and the benchmark's rivals.
"""

import importlib
import operator
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import utils as _functorch
from torch.autograd import forward_ad, function
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device, _pytree

_C = torch._C
Overload = torch._ops.OpOverload  # an op as a tensor subclass is given it


def _needs_a_gpu(*_: object) -> object:
    raise RuntimeError("this torch is built without a GPU")


def _of_gpu_builds(module: object, name: str) -> Callable:
    return getattr(module, name, _needs_a_gpu)


# Each costs the host a fraction of its public twin.
current_device = _of_gpu_builds(_C, "_cuda_getDevice")
current_stream = _of_gpu_builds(_C, "_cuda_getCurrentRawStream")  # of a device's index
empty_on_gpu = _of_gpu_builds(_C._dynamo.guards, "_empty_strided_cuda")  # Inductor's
is_deterministic = _C._get_deterministic_algorithms
variable = os.environ._data.get  # type: ignore[attr-defined]  # the environment, in bytes

# Who is watching a call.
has_function_modes = _C._is_torch_function_mode_enabled
has_transforms = _C._are_functorch_transforms_active
is_profiled = _C._autograd._profiler_enabled
is_jit_tracing = _C._is_tracing
dispatch_modes = _C._len_torch_dispatch_stack
profiled = _C._profiler._RecordFunctionFast  # of a name and the inputs
without_function_modes = _C.DisableTorchFunction
untraced = torch._disable_dynamo  # torch.compiler.disable would import Dynamo with the package: 2 s


def has_only_default_devices() -> bool:
    """As its function modes."""
    return all(type(x) is _device.DeviceContext for x in _get_current_function_mode_stack())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


# To record an op as torch records its own: for one of torch.func's levels at a time.
SingleLevelFunction = function._SingleLevelFunction
single_level = _functorch.enable_single_level_autograd_function
compiled_autograd_key = function.Function._compiled_autograd_key
below_autograd = _C._AutoDispatchBelowADInplaceOrView
forward_mode = forward_ad._set_fwd_grad_enabled

# The backward pass that is running.
backward_id = _C._current_graph_task_id  # -1 outside one
is_retained = _C._autograd._get_current_graph_task_keep_graph
is_plain_backward = torch.autograd._is_checkpoint_valid  # with no `inputs`, and not autograd.grad
will_run = _C._will_engine_execute_node  # raises for a leaf whose gradient autograd.grad returns


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tensors.
has_storage = _C._has_storage
is_zeros = Tensor._is_zerotensor  # that autograd makes, with no memory
version = operator.attrgetter("_version")
base = operator.attrgetter("_base")

# Tensor subclasses.
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
schema = operator.attrgetter("_schema")  # of an op
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map

# Ops.
assert_on_device = torch._assert_async
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """From torch 2.9 on."""
    return torch._grouped_mm(a, b, offs=ends)


# Symmetric memory, which each of a group's ranks maps from the others.
def has_symmetric_memory(device: torch.device) -> bool:
    """Of the kind that has a barrier."""
    return torch.__version__ >= "2.9" and _symmetric().get_backend(device) in (None, "CUDA")


def symmetric_bytes(size: int, device: torch.device, group: Any) -> tuple[Tensor, Any]:
    """With its handle, for `buffer_ptrs` and `barrier`. A collective."""
    memory = _symmetric().empty(size, dtype=torch.uint8, device=device)
    return memory, _symmetric().rendezvous(memory, group)


def _symmetric() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")


def time_limit(group: Any, device: torch.device) -> float:
    """Of a process group's collectives, in seconds."""
    return group._get_backend(device).options._timeout.total_seconds()


def wait(collective: Tensor) -> Tensor:
    """For the result of a functional collective."""
    return torch.ops._c10d_functional.wait_tensor(collective)
