"""QuantizedWeight, and its stored form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grouped_gemm import _checks as check
from grouped_gemm.dispatch import packed
from grouped_gemm.dispatch.packed import Packed

FORMAT_VERSION = 1
BITS = {"int8": 8, "int4": 4}
GROUP_SIZES = (32, 64, 128)
_BUFFERS = Packed._fields[:4]
_INTEGERS = (torch.int8, torch.uint8, torch.int16, *check.INTEGERS)


def check_format(format: str, group_size: int | None) -> int:
    """Returns the bits."""
    if not isinstance(format, str) or format not in BITS:
        raise ValueError(f"format is {format!r}; expected 'int8' or 'int4'")
    if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
        raise ValueError(
            f"group_size is {group_size!r}; expected 32, 64, 128, or None for channels"
        )
    return BITS[format]


def stack_shape(name: str, matrices: Tensor) -> tuple[int, int, int]:
    check.shape(name, matrices, [("E", None)] * (matrices.dim() - 2) + [("N", None), ("K", None)])
    return math.prod(matrices.shape[:-2]), matrices.shape[-2], matrices.shape[-1]


class QuantizedWeight(nn.Module):
    """Frozen matrices [..., N, K] that stand for (values - zeros) * scales.

    It is a module, so that it moves and is saved with the module that holds it.

    Args:
        values: integers [..., N, K]. uint8 counts from 0, and the other types are signed.
        scales: [..., N, groups] in bf16, fp16 or fp32; without groups also [..., N].
        zeros: integers of the scales' shape, in the values' range. None stands for 0.
        format: "int8" or "int4".
        group_size: 32, 64 or 128 along K, where the last group may be short; or None for one scale
            per output channel.
        group_index: [..., K], each column's group, if they are not in order (GPTQ's g_idx).
    """

    values: Tensor
    scale_bits: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        format: str,
        group_size: int | None = None,
        group_index: Tensor | None = None,
    ) -> None:
        super().__init__()
        bits = check_format(format, group_size)
        check.tensor("values", values, _INTEGERS)
        count, n, _ = shape = stack_shape("values", values)
        offset = 2 ** (bits - 1) if values.dtype == torch.uint8 else 0
        order = _order(group_index, values, group_size)
        has_zeros = zeros is not None or offset > 0
        data = packed.allocate(shape, bits, group_size or 0, has_zeros, False, values.device)

        def per_group(name: str, x: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
            check.tensor(name, x, dtypes)
            check.device(name, x, values.device)
            rows = [("rows", size) for size in values.shape[:-1]]
            bare = group_size is None and x.dim() < values.dim()
            check.shape(name, x, rows if bare else [*rows, ("groups", data.groups)])
            return x.detach().reshape(count, n, data.groups)

        scales = per_group("scales", scales, check.FLOATS[:3])
        zeros = (
            values.new_zeros(scales.shape)
            if zeros is None
            else per_group("zeros", zeros, _INTEGERS)
        )
        if not scales.isfinite().all():
            raise ValueError("scales has NaN or infinity; expected finite numbers")
        _check_range("values", values, bits, offset)
        _check_range("zeros", zeros, bits, offset)

        flat = values.reshape(shape)
        for place in data.slices():
            part = flat[place].short() - offset
            if order is not None:
                part = part.gather(2, order[place[0]].unsqueeze(1).expand_as(part))
            data.write(place, part, scales[place], zeros[place].short() - offset)
        self._adopt(data._replace(order=order), values.shape, scales.dtype)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def dim(self) -> int:
        return len(self._shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the type of the weight, or of the scales, that it was made from."""
        return self._packed().dequantize(dtype or self._dtype).view(self._shape)

    def extra_repr(self) -> str:
        return f"{list(self._shape)}, format={self.format}, group_size={self.group_size}"

    def _packed(self) -> Packed:
        numbers = self._shape[-2], self._shape[-1], BITS[self.format], self.group_size or 0
        return Packed(self.values, self.scale_bits, self.zeros, self.order, *numbers)

    def _adopt(self, data: Packed, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.format, self.group_size = f"int{data.bits}", data.group_size or None
        self._shape, self._dtype = tuple(shape), dtype
        for name in _BUFFERS:
            self.register_buffer(name, getattr(data, name))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The header is a tensor too, since safetensors holds nothing else."""
        header = [FORMAT_VERSION, BITS[self.format], self.group_size or 0]
        header += [self.zeros is not None, self.order is not None, check.FLOATS.index(self._dtype)]
        destination[f"{prefix}header"] = torch.tensor([*header, *self._shape], device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Takes on the stored format, whatever its own was."""
        _, missing, *_ = rest
        if f"{prefix}header" not in state:
            missing.append(f"{prefix}header")
            return
        stored = from_state_dict(state, prefix)
        if stored.shape != self.shape:
            raise ValueError(
                f"{prefix}header has shape {list(stored.shape)}; expected {list(self.shape)}"
            )
        theirs, ours = stored._packed(), self._packed()
        if metadata.get("assign_to_params_buffers"):
            ours = theirs
        elif _kind(theirs) != _kind(ours):
            ours = packed.allocate(*_kind(theirs), self.device)
        self._adopt(ours, stored.shape, stored._dtype)
        for name, buffer in self.named_buffers() if ours is not theirs else ():
            buffer.copy_(getattr(stored, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_state_dict, (dict(self.state_dict()),)


def wrap(data: Packed, shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
    weight = QuantizedWeight.__new__(QuantizedWeight)
    nn.Module.__init__(weight)
    weight._adopt(data, shape, dtype)
    return weight


def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> QuantizedWeight:
    """The weight whose keys start with `prefix`. It shares their memory."""

    def damaged(name: str, why: str) -> ValueError:
        return ValueError(
            f"{prefix}{name} {why}; expected what a QuantizedWeight's state_dict holds"
        )

    header = state.get(f"{prefix}header")
    if header is None or header.dtype != torch.int64 or header.dim() != 1 or len(header) == 0:
        raise damaged("header", "is missing, or no int64 vector")
    version, *fields = header.tolist()
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{prefix}header has version {version}; this release reads {FORMAT_VERSION}"
        )
    if len(fields) < 7 or min(fields) < 0:
        raise damaged("header", f"is {header.tolist()}")
    bits, group_size, zeros, order, dtype, *shape = fields
    if (
        bits not in BITS.values()
        or group_size not in (0, *GROUP_SIZES)
        or dtype >= len(check.FLOATS)
    ):
        raise damaged("header", f"is {header.tolist()}")

    stack = math.prod(shape[:-2]), shape[-2], shape[-1]
    data = packed.allocate(stack, bits, group_size, zeros, order, torch.device("meta"))
    buffers = {}
    for name in _BUFFERS:
        if (wanted := getattr(data, name)) is None:
            continue
        found = state.get(prefix + name)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise damaged(name, f"is missing, or not {wanted.dtype} {list(wanted.shape)}")
        buffers[name] = found.clone() if found.data_ptr() % 16 else found.contiguous()
    return wrap(data._replace(**buffers), shape, check.FLOATS[dtype])  # type: ignore[arg-type]


# A pickled weight names this function, so it goes by its public name.
from_state_dict.__module__ = "grouped_gemm.quant"
torch.serialization.add_safe_globals([from_state_dict])


def _kind(data: Packed) -> tuple[tuple[int, int, int], int, int, bool, bool]:
    shape = len(data.values), data.n, data.k
    return shape, data.bits, data.group_size, data.zeros is not None, data.order is not None


def _check_range(name: str, x: Tensor, bits: int, offset: int) -> None:
    low = offset - 2 ** (bits - 1)
    high = low + 2**bits - 1
    for value in (end.item() for end in x.aminmax()) if x.numel() else ():
        if not low <= value <= high:
            raise ValueError(f"{name} has {value}; expected {low} to {high}")


def _order(group_index: Tensor | None, values: Tensor, group_size: int | None) -> Tensor | None:
    """The columns [E, K] by group, unless they lie so already."""
    if group_index is None:
        return None
    count, _, k = stack_shape("values", values)
    check.tensor("group_index", group_index, check.INTEGERS)
    check.device("group_index", group_index, values.device)
    check.shape("group_index", group_index, [*(("E", e) for e in values.shape[:-2]), ("K", k)])
    groups, order = group_index.reshape(count, k).sort(stable=True)
    columns = torch.arange(k, device=values.device)
    if (groups != columns // (group_size or max(k, 1))).any():
        raise ValueError(
            f"group_index has uneven groups; expected {group_size or k} columns in all but the last"
        )
    return None if (order == columns).all() else order
