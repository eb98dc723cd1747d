"""What torch's ops do with a QuantizedWeight. None reads the packed bits as numbers.

Those with a handler keep it packed, unless the handler returns NotImplemented.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from grouped_gemm.quant import _cuts
from grouped_gemm.runtime import private
from grouped_gemm.runtime.checks import FLOATS, is_packed
from grouped_gemm.runtime.private import Overload, tree_leaves, tree_map

if TYPE_CHECKING:
    from grouped_gemm.quant._weight import QuantizedWeight

Handler = TypeVar("Handler", bound=Callable[..., object])
_HANDLERS: dict[str, Callable[..., object]] = {}


def dispatch(op: Overload, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    if op.is_view and torch.is_inference_mode_enabled() and not arguments[0].is_inference():
        with torch.inference_mode(False):  # a view is an inference tensor only if its base is
            return dispatch(op, arguments, options)
    handler = _HANDLERS.get(private.schema(op).name)
    result = handler(op, *arguments, **options) if handler else NotImplemented
    if result is NotImplemented and op.is_view | (private.schema(op).name == "aten::to"):
        result = op.decompose(*arguments, **options)  # under inference_mode they come whole
    if result is not NotImplemented:
        return result
    for place, parameter in enumerate(private.schema(op).arguments):
        given = arguments[place] if place < len(arguments) else options.get(parameter.name)
        writes = op.namespace == "c10d" or (parameter.alias_info and parameter.alias_info.is_write)
        if writes and any(map(is_packed, tree_leaves(given))):
            raise frozen(private.schema(op).name)
    arguments, options = tree_map(_plain, (arguments, options))
    return op(*arguments, **options)


def frozen(what: str) -> TypeError:
    return TypeError(
        f"{what} would change a QuantizedWeight, which is frozen; expected a plain weight, such as "
        "dequantize() gives"
    )


def _plain(x: Any) -> Any:
    return x.dequantize() if is_packed(x) else x


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update({name if "::" in name else f"aten::{name}": handler for name in names})
        return handler

    return register


def _copied(
    weight: QuantizedWeight, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
) -> Tensor:
    marks = weight.marks._replace(origin=None)
    return weight.like(weight.packed().map(function), dtype=dtype or weight.dtype, marks=marks)


@_handles("detach", "alias")
def _alias(op: Overload, weight: QuantizedWeight) -> Tensor:
    # Even of one that has loaded a part of its state, so that a state dict can say so.
    return weight.like(weight._data())


@_handles("clone", "_pin_memory")
def _each_part(op: Overload, weight: QuantizedWeight, *_: object, **__: object) -> Tensor:
    return _copied(weight, op)


@_handles("is_pinned")
def _is_pinned(op: Overload, weight: QuantizedWeight, *_: object) -> bool:
    return weight.packed_values.is_pinned()


@_handles("_to_copy")
def _to_copy(
    op: Overload,
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: object,
) -> Tensor:
    """A cast changes only the type that it stands for. Then the two share their parts."""
    if dtype not in (None, *FLOATS):
        return NotImplemented
    copies = dtype in (None, weight.dtype)
    return _copied(weight, lambda x: x.to(device, non_blocking=non_blocking, copy=copies), dtype)


@_handles("empty_like")
def _empty_like(
    op: Overload,
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    if dtype not in (None, *FLOATS):
        return NotImplemented
    return _copied(weight, lambda x: torch.empty_like(x, device=device), dtype)


@_handles("new_zeros", "new_empty")
def _new(op: Overload, weight: QuantizedWeight, shape: Sequence[int], **options: Any) -> Tensor:
    """FSDP makes a shard so."""
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    is_alike = (tuple(shape[1:]), dtype, device) == (weight.shape[1:], weight.dtype, weight.device)
    if is_alike and _cuts.can_cut(weight):
        return _cuts.zeros(weight, shape[0])
    return torch.zeros(shape, dtype=dtype, device=device)


@_handles("copy_")
def _copy(op: Overload, target: Any, source: Any, *_: object) -> Tensor:
    if not is_packed(target):
        return NotImplemented
    if target is source:
        return target
    if is_packed(source) and _cuts.fit(target, source):
        _cuts.copy(target, source)
    # When DDP starts, it copies rank 0's numbers over each parameter.
    elif not target.is_meta and not (target.dequantize() == _plain(source).to(target.device)).all():
        raise ValueError(
            "copy_ would give a QuantizedWeight other numbers, which are not packed as it is; "
            "expected a weight of its format. Under DDP, give every rank the same weights."
        )
    return target


@_handles("t", "transpose", "permute")
def _transpose(op: Overload, weight: QuantizedWeight, *arguments: int | Sequence[int]) -> Tensor:
    count = weight.dim()
    dims = [dim % count for dim in tree_leaves(arguments or (0, 1))]
    if private.schema(op).name == "aten::permute":
        exchanges = dims == [*range(count - 2), count - 1, count - 2]
    else:
        exchanges = sorted(dims) == [count - 2, count - 1]
    if not exchanges or _cuts.is_reshaped(weight):
        return NotImplemented
    shape = *weight.shape[:-2], weight.shape[-1], weight.shape[-2]
    return weight.like(weight.packed(), shape, transposed=not weight.transposed)


@_handles("view", "_unsafe_view")
def _view(op: Overload, weight: QuantizedWeight, shape: Sequence[int] | torch.dtype) -> Tensor:
    if isinstance(shape, torch.dtype):
        return NotImplemented
    return weight.like(weight.packed(), torch.empty(weight.shape, device="meta").view(shape).shape)


@_handles("unsqueeze", "squeeze")
def _squeeze(op: Overload, weight: QuantizedWeight, *arguments: int | Sequence[int]) -> Tensor:
    return _view(op, weight, op(torch.empty(weight.shape, device="meta"), *arguments).shape)


@_handles("slice")
def _slice(
    op: Overload,
    weight: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Tensor:
    start, stop, _ = slice(start, stop).indices(weight.shape[dim])
    if step == 1 and stop - start == weight.shape[dim]:
        return _alias(op, weight)
    if dim % weight.dim() or step != 1 or not _cuts.can_cut(weight):
        return NotImplemented
    return _cuts.cut(weight, start, max(start, stop))


@_handles("select")
def _select(op: Overload, weight: QuantizedWeight, dim: int, index: int) -> Tensor:
    if dim % weight.dim() or weight.dim() < 3 or not _cuts.can_cut(weight):
        return NotImplemented
    start = range(len(weight))[index]
    return _view(op, _cuts.cut(weight, start, start + 1), weight.shape[1:])


@_handles("split", "split_with_sizes")
def _split(
    op: Overload, weight: QuantizedWeight, sizes: int | Sequence[int], dim: int = 0
) -> list[Tensor]:
    if dim % weight.dim() or not _cuts.can_cut(weight):
        return NotImplemented
    parts = op(torch.empty(len(weight), device="meta"), sizes)
    return [_cuts.cut(weight, x.storage_offset(), x.storage_offset() + len(x)) for x in parts]


@_handles("as_strided")
def _as_strided(
    op: Overload,
    weight: QuantizedWeight,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None = None,
) -> Tensor:
    """FSDP drops its padding so."""
    is_start = not offset and (tuple(shape[1:]), tuple(strides)) == (
        weight.shape[1:],
        weight.stride(),
    )
    if is_start and _cuts.can_cut(weight):
        return _cuts.cut(weight, 0, shape[0])
    return op(weight.dequantize().contiguous(), shape, strides, offset)


@_handles("cat")
def _cat(op: Overload, weights: Sequence[QuantizedWeight], dim: int = 0) -> Tensor:
    if not all(map(is_packed, weights)) or dim % weights[0].dim() or not _cuts.can_join(weights):
        return NotImplemented
    return _cuts.joined(weights)


@_handles("constant_pad_nd")
def _pad(op: Overload, weight: QuantizedWeight, amounts: Sequence[int], value: float = 0) -> Tensor:
    """A DTensor evens its shards so."""
    at_end = len(amounts) == 2 * weight.dim() and not any(amounts[:-1]) and amounts[-1] >= 0
    if value or not at_end or not _cuts.can_cut(weight):
        return NotImplemented
    return _cuts.padded(weight, len(weight) + amounts[-1])


@_handles("c10d::broadcast_", "c10d::scatter_")
def _collective(op: Overload, *arguments: Any, **options: Any) -> object:
    """Part by part. The first argument receives."""
    if not all(is_packed(x) for x in tree_leaves(arguments) if isinstance(x, Tensor)):
        return NotImplemented
    # The one flag is async_op. Without it, NCCL gives a null Work, which crashes whoever waits.
    arguments = tuple(True if x is False else x for x in arguments)
    for index, part in enumerate(arguments[0][0].packed()[:4]):
        if part is not None:
            own = tree_map(lambda x, i=index: x.packed()[i] if is_packed(x) else x, arguments)
            work = op(*own, **options)[1]
            work.wait()
    return arguments[0], work


@_handles("_c10d_functional::all_gather_into_tensor")
def _all_gather(op: Overload, weight: QuantizedWeight, ranks: int, group: str) -> Tensor:
    if not _cuts.can_cut(weight):
        return NotImplemented
    parts = [private.wait(op(x, ranks, group)) for x in weight.packed()[:4] if x is not None]
    return _cuts.gathered(weight, parts, len(weight), ranks)


@_handles("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _wait(op: Overload, weight: QuantizedWeight) -> Tensor:
    return weight
