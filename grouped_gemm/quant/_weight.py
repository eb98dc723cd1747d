"""QuantizedWeight, and its stored form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grouped_gemm.quant import formats
from grouped_gemm.quant.formats import BY_CODE, FORMATS, Format, Levels, Packed, Packing
from grouped_gemm.runtime import checks as check
from grouped_gemm.runtime.layout import flat

FORMAT_VERSION = 2  # which added the floats. Integers are still stored as version 1.
_BUFFERS = Packed._fields[:4]


def check_format(
    format: str, group_size: int | None, symmetric: bool = True
) -> tuple[Format, int | None]:
    """Returns it, and the group size with its default filled in."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(map(repr, FORMATS))}")
    kind = FORMATS[format]
    if not (symmetric or kind.takes_zeros):
        raise ValueError(f"zero points are asked for; expected none, since {format} has none")
    if group_size is None:
        return kind, kind.group_sizes[0]
    if type(group_size) is not int or group_size not in kind.group_sizes:
        sizes = ", ".join(str(size) for size in kind.group_sizes if size)
        default = "channels" if None in kind.group_sizes else "the same"
        raise ValueError(f"group_size is {group_size!r}; expected {sizes}, or None for {default}")
    return kind, group_size


def stack_shape(name: str, matrices: Tensor) -> tuple[int, int, int]:
    check.shape(name, matrices, [("E", None)] * (matrices.dim() - 2) + [("N", None), ("K", None)])
    return math.prod(matrices.shape[:-2]), matrices.shape[-2], matrices.shape[-1]


class QuantizedWeight(nn.Module):
    """Frozen matrices [..., N, K] that stand for (values - zeros) * scales.

    It is a module, so that it moves and is saved with the module that holds it.

    Args:
        values: integers [..., N, K]. uint8 counts from 0, and the other types are signed. For the
            four-bit floats, each one's bits as a uint8. For fp8, float8_e4m3fn.
        scales: [..., N, groups] in bf16, fp16 or fp32; without groups also [..., N]. mxfp4 takes
            uint8 exponents, and nvfp4 float8_e4m3fn.
        zeros: integers of the scales' shape, in the values' range. None stands for 0.
        format: "int8", "int4", "mxfp4", "nvfp4" or "fp8".
        group_size: along K, where the last group may be short: 32, 64 or 128 for integers, and 128
            for fp8; or None for one scale per output channel.
        global_scale, global_divisor: nvfp4's scales are multiplied by the one and divided by the
            other. Each is fp32, and broadcasts to [..., N].
        group_index: [..., K], each column's group, if they are not in order (GPTQ's g_idx).
    """

    header: Tensor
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
        global_scale: Tensor | None = None,
        global_divisor: Tensor | None = None,
    ) -> None:
        super().__init__()
        kind, group_size = check_format(format, group_size, zeros is None)
        check.tensor("values", values, kind.value_types)
        count, n, _ = shape = stack_shape("values", values)
        if group_index is not None and format == "fp8":
            raise ValueError(
                "group_index is given; expected None, since fp8's columns lie in order"
            )
        order = _order(group_index, values, group_size)
        has_zeros = zeros is not None or (kind.takes_zeros and values.dtype == torch.uint8)
        data = formats.allocate(shape, kind, group_size or 0, has_zeros, False, values.device)

        def per_group(name: str, x: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
            check.tensor(name, x, dtypes)
            check.device(name, x, values.device)
            rows = [("rows", size) for size in values.shape[:-1]]
            bare = group_size is None and x.dim() < values.dim()
            check.shape(name, x, rows if bare else [*rows, ("groups", data.groups)])
            return x.detach().reshape(count, n, data.groups)

        given = Levels(
            values.reshape(shape),
            per_group("scales", scales, kind.scale_types),
            None if zeros is None else per_group("zeros", zeros, kind.value_types),
            _factors(kind, values, global_scale=global_scale, global_divisor=global_divisor),
        )
        for place in data.slices():
            part = kind.accept(Levels._make(x if x is None else x[place] for x in given))
            if order is not None:
                columns = order[place[0]].unsqueeze(1).expand_as(part.values)
                part = part._replace(values=part.values.gather(2, columns))
            data.write(place, part)
        dtype = scales.dtype if scales.dtype in check.FLOATS else torch.float32
        self._adopt(data._replace(order=order), values.shape, dtype)

    @property
    def dtype(self) -> torch.dtype:
        """That dequantize gives by default."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self.header.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for name, buffer in self.named_buffers() if name != "header")

    def dim(self) -> int:
        return len(self._shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the type of the weight, or of the scales, that it was made from."""
        return self.packed().dequantize(dtype or self._dtype).view(self._shape)

    def extra_repr(self) -> str:
        return f"{list(self._shape)}, format={self.format}, group_size={self.group_size}"

    def forward(self) -> "QuantizedWeight":
        """The weight as it is now. Offloading hooks put the buffers in place only for this call."""
        return wrap(self.packed(), self._shape, self._dtype)

    def parts(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        """The four buffers, not yet checked, and the Packing that they must have."""
        buffers = self._buffers
        if self._pending:
            raise ValueError(
                f"the QuantizedWeight has loaded only {', '.join(self._pending)} of another "
                "format; expected the rest of its state dict"
            )
        if not torch.compiler.is_compiling() and buffers["header"] is not self._seen_header:
            self._follow_header()
        tensors = buffers["values"], buffers["scale_bits"], buffers["zeros"], buffers["order"]
        return tensors, self._packing

    def packed(self) -> Packed:
        """The buffers, checked: tools that offload or load a model assign to them directly."""
        buffers = self.parts()[0]
        for name, found, expected in zip(_BUFFERS, buffers, self._layout, strict=True):
            if (None if found is None else (found.dtype, found.shape)) != expected or (
                found is not None and found.device != self.device
            ):
                given = found if found is None else (found.dtype, found.shape, found.device)
                raise ValueError(
                    f"the QuantizedWeight's {name} is {given}; expected {expected} on {self.device}"
                )
        numbers = self._shape[-2], self._shape[-1], FORMATS[self.format], self.group_size or 0
        return Packed(self.values, self.scale_bits, self.zeros, self.order, *numbers)

    def _follow_header(self) -> None:
        """A header that was assigned says what the other buffers hold."""
        if not self.header.is_meta and self.header.tolist() != self._fields:
            stored = from_state_dict(dict(self.named_buffers()))
            self._adopt(stored.packed(), stored.shape, stored._dtype)
        self.__dict__["_seen_header"] = self.header

    def _adopt(self, data: Packed, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.format, self.group_size = data.format.name, data.group_size or None
        self._shape, self._dtype = tuple(shape), dtype
        self._layout = [None if x is None else (x.dtype, x.shape) for x in data[:4]]
        self._pending: dict[str, Tensor] = {}
        self._fields = [
            _version(data.format),
            data.format.code,
            data.group_size,
            int(data.zeros is not None),
        ]
        self._fields += [int(data.order is not None), check.FLOATS.index(dtype), *shape]
        sizes = len(shape), len(data.values), data.n, data.k
        self._packing = tuple(Packing._make([*self._fields[1:5], *sizes]))
        self._write_header(data.values.device)
        for name in _BUFFERS:
            self.register_buffer(name, getattr(data, name))

    def _write_header(self, device: torch.device) -> None:
        """It is a tensor, since safetensors holds nothing else."""
        self.register_buffer("header", torch.tensor(self._fields, device=device))
        self.__dict__["_seen_header"] = self.header

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Follows moves, but no cast: Module.type would convert integer buffers too."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        self._follow_header()
        super()._apply(move, recurse)
        if self.header is not self._seen_header:  # to_empty has left it unwritten
            self._write_header(self.header.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.header.is_meta:
            destination[f"{prefix}header"] = torch.tensor(self._fields, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Takes on the stored format, whatever its own was.

        A sharded file gives the keys in several calls. Those that do not fit wait for the others.
        """
        _, missing, unexpected, _ = rest
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        arrived = {name: given[name] for name in ("header", *_BUFFERS) if name in given}
        waiting = self._pending | arrived
        header = waiting.get("header", torch.tensor(self._fields, device="cpu"))
        wanted, shape, dtype = _read_header(header, prefix)
        if tuple(shape) != self._shape:
            raise ValueError(f"{prefix}header has shape {shape}; expected {list(self._shape)}")
        names = [name for name in _BUFFERS if getattr(wanted, name) is not None]
        missing += [prefix + name for name in ("header", *names) if name not in arrived]
        unexpected += [prefix + name for name in given if name not in ("header", *names)]

        if "header" in arrived:
            for name in arrived.keys() & names:
                _checked(arrived[name], name, wanted, prefix)
        parts: Any = {name: waiting.get(name, self._buffers[name]) for name in names}
        strays = "header" not in waiting and waiting.keys() - names
        if strays or not all(_fits(parts[name], getattr(wanted, name)) for name in names):
            self._pending = waiting
            return
        for name in waiting.keys() & names:
            own: Any = self._buffers[name]
            if metadata.get("assign_to_params_buffers"):
                parts[name] = _checked(waiting[name], name, wanted, prefix)
            elif _fits(own, parts[name]):
                parts[name] = own.copy_(parts[name])
            else:
                parts[name] = torch.empty_like(getattr(wanted, name), device=self.device)
                parts[name].copy_(waiting[name])
        self._adopt(wanted._replace(**parts), shape, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_state_dict, (dict(self.state_dict()),)


Weight = Tensor | QuantizedWeight


def as_arguments(weight: Any) -> tuple[tuple[Any, ...], tuple[int, ...] | None]:
    """As an op takes a weight: four tensors, of which a plain one is the first, and its Packing."""
    if isinstance(weight, QuantizedWeight):
        return weight.parts()
    return (weight, None, None, None), None


def wrap(data: Packed, shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
    weight = QuantizedWeight.__new__(QuantizedWeight)
    nn.Module.__init__(weight)
    weight._adopt(data, shape, dtype)
    return weight


def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> QuantizedWeight:
    """The weight whose keys start with `prefix`. It shares their memory."""
    wanted, shape, dtype = _read_header(state.get(f"{prefix}header"), prefix)
    names = [name for name in _BUFFERS if getattr(wanted, name) is not None]
    buffers: Any = {
        name: _checked(state.get(prefix + name), name, wanted, prefix) for name in names
    }
    return wrap(wanted._replace(**buffers), shape, dtype)


def _damaged(key: str, why: str) -> ValueError:
    return ValueError(f"{key} {why}; expected what a QuantizedWeight's state_dict holds")


def _version(kind: Format) -> int:
    return 1 if kind.name in ("int8", "int4") else 2


def _read_header(header: Tensor | None, prefix: str) -> tuple[Packed, list[int], torch.dtype]:
    """The buffers that it describes, on the meta device; the shape; and dequantize's type."""
    key = f"{prefix}header"
    if header is None or header.dtype != torch.int64 or header.dim() != 1 or len(header) == 0:
        raise _damaged(key, "is missing, or no int64 vector")
    version, *fields = header.tolist()
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(f"{key} has version {version}; this release reads 1 to {FORMAT_VERSION}")
    if len(fields) < 7 or min(fields) < 0:
        raise _damaged(key, f"is {header.tolist()}")
    code, group_size, zeros, order, dtype, *shape = fields
    kind = BY_CODE.get(code)
    if (
        kind is None
        or version != _version(kind)
        or (group_size or None) not in kind.group_sizes
        or (zeros and not kind.takes_zeros)
        or dtype >= len(check.FLOATS)
    ):
        raise _damaged(key, f"is {header.tolist()}")
    stack = math.prod(shape[:-2]), shape[-2], shape[-1]
    data = formats.allocate(stack, kind, group_size, zeros, order, torch.device("meta"))
    return data, shape, check.FLOATS[dtype]


def _fits(found: Tensor | None, wanted: Tensor) -> bool:
    return found is not None and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


def _checked(found: Tensor | None, name: str, described: Packed, prefix: str) -> Tensor:
    """A stored buffer, laid out as the kernels need it."""
    wanted = getattr(described, name)
    if found is None or not _fits(found, wanted):
        raise _damaged(prefix + name, f"is missing, or not {wanted.dtype} {list(wanted.shape)}")
    return flat(found)


# A pickled weight names this function, so it goes by its public name.
from_state_dict.__module__ = "grouped_gemm.quant"
torch.serialization.add_safe_globals([from_state_dict])


def _factors(kind: Format, values: Tensor, **named: Tensor | None) -> Tensor | None:
    """Each row's, side by side."""
    rows, columns = values.shape[:-1], []
    for name, x in named.items():
        if x is None:
            columns.append(values.new_ones((), dtype=torch.float32).expand(rows))
            continue
        if not kind.takes_factors:
            raise ValueError(f"{name} is given; expected None, since {kind.name} has none")
        check.tensor(name, x, [torch.float32])
        check.device(name, x, values.device)
        if x.dim() > len(rows) or any(
            n not in (1, m) for n, m in zip(x.shape[::-1], rows[::-1], strict=False)
        ):
            raise ValueError(
                f"{name} has shape {list(x.shape)}; expected to broadcast to {list(rows)}"
            )
        columns.append(x.detach().expand(rows))
    shape = math.prod(rows[:-1]), rows[-1], len(named)
    return torch.stack(columns, -1).view(shape) if kind.takes_factors else None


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
