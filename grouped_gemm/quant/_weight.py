"""QuantizedWeight: a frozen parameter that wraps packed matrices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn

from grouped_gemm.quant import _cuts, _given, _ops, _stored
from grouped_gemm.quant.formats import PARTS, Packed, Packing
from grouped_gemm.runtime import private

# The attributes that hold the parts. A tensor has a `values` of its own.
_INNER = ("packed_values", *PARTS[1:])


class Marks(NamedTuple):
    """What torch's tools make a weight remember. Its aliases and its copies inherit them."""

    room: int | None = None  # the length of the weight whose start it is: FSDP pads its shards
    origin: tuple[Packed, int] | None = None  # of rows that a slice had to copy, and where they lie
    on_offload: Callable[[], None] | None = None


class QuantizedWeight(Tensor):
    """Frozen matrices [..., N, K] that stand for `(values - zeros) * scales`, with no rounding.

    It is a parameter of that shape, which never requires grad. Moves, casts, copies, `mT` and cuts
    along the first dimension keep it packed. Any other op reads it dequantised, or raises if it
    would write to it.

    Args:
        values: integers [..., N, K]. uint8 counts from 0, and the other types are signed. For the
            four-bit floats, each one's bits as a uint8. For fp8, float8_e4m3fn.
        scales: [..., N, groups] in bf16, fp16 or fp32; without groups also [..., N]. mxfp4 takes
            uint8 exponents, and nvfp4 float8_e4m3fn.
        zeros: integers of the scales' shape, in the values' range. None stands for 0.
        format: "int8", "int4", "mxfp4", "nvfp4" or "fp8".
        group_size: along K, where the last group may be short: 32, 64 or 128 for integers, and 128
            for fp8; or None for one scale per output channel.
        group_index: [..., K], each column's group, if they are not in order (GPTQ's g_idx).
        global_scale: multiplies nvfp4's scales. It is fp32, and broadcasts to [..., N].
        global_divisor: likewise, but divides them.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape, a device or a value is wrong. The message names the argument.

    Examples:
        >>> values, scales = torch.tensor([[1, -2, 3]]), torch.tensor([0.5])
        >>> grouped_gemm.QuantizedWeight(values, scales, format="int4").dequantize()
        tensor([[ 0.5000, -1.0000,  1.5000]])
    """

    _is_param = is_packed = True
    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    packed_values: Tensor
    scale_bits: Tensor
    zeros: Tensor | None
    order: Tensor | None
    format: str
    group_size: int | None
    packing: tuple[int, ...]  # a Packing's fields
    transposed: bool  # its last two dimensions are those of the packed matrices, exchanged
    upright: "QuantizedWeight | None"  # its transpose, if it is transposed
    marks: Marks
    pending: dict[str, Tensor]  # stored tensors that have come, and do not make a weight yet
    fault: str | None  # why our ops cannot take it

    def __new__(
        cls, values: Tensor, *arguments: Any, requires_grad: bool = False, **options: Any
    ) -> "QuantizedWeight":
        if not isinstance(values, QuantizedWeight):
            return wrap(*_given.pack(values, *arguments, **options))
        # accelerate makes a parameter anew by its class, whenever it moves or offloads one.
        if values.marks.on_offload is not None:
            values.marks.on_offload()
        return values.like(values.packed())

    def __init__(
        self,
        values: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        *,
        format: str | None = None,
        group_size: int | None = None,
        group_index: Tensor | None = None,
        global_scale: Tensor | None = None,
        global_divisor: Tensor | None = None,
        **_: object,
    ) -> None:
        pass  # __new__ has made it. This shows its arguments to editors.

    def packed(self) -> Packed:
        if self.pending:
            raise ValueError(self.fault)
        return self._data()

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Gives the numbers that it stands for.

        Args:
            dtype: of the result. By default the weight's own.

        Returns:
            A plain tensor of the weight's shape.
        """
        data = self.packed()
        plain = data.dequantize(dtype or self.dtype)
        return (plain.mT if self.transposed else plain).reshape(self.shape)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(x.nbytes for x in self._data()[:4] if x is not None)

    def like(
        self, data: Packed, shape: Sequence[int] | None = None, **changes: Any
    ) -> "QuantizedWeight":
        """A weight of those parts, with all else as in this one."""
        same: Any = {"dtype": self.dtype, "transposed": self.transposed, "marks": self.marks}
        return wrap(data, self.shape if shape is None else shape, **same | changes)

    def data_ptr(self) -> int:
        """accelerate takes weights with one pointer for tied. No kernel can read from this one."""
        address = self.packed_values.data_ptr()
        return address and address | 1 << 62

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.become(value)
        elif name in (*PARTS, *_INNER):
            name = name.removeprefix("packed_")
            part: Any = _stored.checked(value, name, self._data(), "the QuantizedWeight's ")
            self.become(self.like(self._data()._replace(**{name: part})))
        elif name != "requires_grad":
            super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        part = self[index]
        if not isinstance(part, QuantizedWeight):
            raise _ops.frozen("an assignment to its elements")
        part.copy_(value)

    def become(self, other: Tensor) -> None:
        """Takes another's parts in place, so that whoever holds this weight has them."""
        if not isinstance(other, QuantizedWeight):
            raise _ops.frozen("an assignment to its data")
        other = other.like(other.packed(), marks=self.marks._replace(origin=None))
        if (other.device, other.dtype, other.shape) != (self.device, self.dtype, self.shape):
            torch.utils.swap_tensors(self, other)
        else:
            vars(self).update(vars(other))

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        fields = f"format={self.format}, group_size={self.group_size}, dtype={self.dtype}"
        return f"QuantizedWeight({list(self.shape)}, {fields}, device={self.device})"

    def _data(self) -> Packed:
        return Packing(*self.packing).holding(*(getattr(self, name) for name in _INNER))

    # What it stores.

    @property
    def header(self) -> Tensor:
        return _stored.header_of(self._data(), self._stored_shape(), self.dtype)

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.packed_values

    def state_dict(
        self, destination: dict[str, Tensor] | None = None, prefix: str = "", **_: object
    ) -> dict[str, Tensor]:
        """Plain tensors. Those of a transposed weight are its transpose's."""
        state, data = {} if destination is None else destination, self.packed()
        state[f"{prefix}header"] = self.header
        state.update({prefix + name: getattr(data, name) for name in _stored.names_of(data)})
        return state

    def load_state_dict(
        self, state: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        """As a module's."""
        (holder := nn.Module()).weight = self
        named = {f"weight.{key}": x for key, x in state.items()}
        return holder.load_state_dict(named, strict, assign)

    def receive(self, arrived: Mapping[str, Tensor], assign: bool, prefix: str = "") -> list[str]:
        """Loads stored tensors, and takes on their format. Returns the names that it has in all.

        A sharded file gives them in several calls. Those that do not fit wait for the others.
        """
        waiting, own = self.pending | dict(arrived), self._data()
        wanted, shape, _ = _stored.read_header(waiting.get("header", self.header), prefix)
        if shape != (expected := self._stored_shape()):
            raise ValueError(f"{prefix}header has shape {shape}; expected {expected}")
        names = _stored.names_of(wanted)
        for name in arrived.keys() & names if "header" in arrived else ():
            _stored.checked(arrived[name], name, wanted, prefix)
        parts: Any = {name: waiting.get(name, getattr(own, name)) for name in names}
        absent = [name for name in names if not _stored.fits(parts[name], getattr(wanted, name))]
        absent += ["header"] * bool("header" not in waiting and waiting.keys() - names)
        if assign and not absent and len({x.device for x in parts.values()}) > 1:
            absent = [name for name in names if name not in waiting]
        if absent:
            self.pending = waiting
            self.fault = (
                f"the QuantizedWeight has loaded only {', '.join(waiting)}, and {absent[0]} is "
                "missing; expected the rest of its state dict"
            )
            if self.upright is not None:
                self.upright.fault = self.fault
            return ["header", *names]
        for name in waiting.keys() & names:
            if assign:
                parts[name] = _stored.checked(waiting[name], name, wanted, prefix)
            elif _stored.fits(getattr(own, name), parts[name]):
                parts[name] = getattr(own, name).copy_(parts[name])
            else:
                parts[name] = torch.empty_like(getattr(wanted, name), device=self.device)
                parts[name].copy_(waiting[name])
        self.become(self.like(wanted._replace(**parts)))
        return ["header", *names]

    def _stored_shape(self) -> list[int]:
        packing = Packing(*self.packing)
        leading = [packing.matrices] if _cuts.is_reshaped(self) else self.shape[:-2]
        return [*leading, packing.n, packing.k]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _unpickled, (self.state_dict(), list(self.shape), self.transposed)

    def __deepcopy__(self, memo: dict[int, object]) -> "QuantizedWeight":
        return self.like(self.packed().map(Tensor.clone), marks=Marks())

    # accelerate's loader takes what comes before a key's last dot for a module.

    @property
    def _parameters(self) -> dict[str, Tensor]:
        return {}

    @property
    def _buffers(self) -> "_Receiver":
        return _Receiver(self)

    def named_modules(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a module holds a QuantizedWeight as a child, as those that 0.2 or older pickled do; "
            "expected grouped_gemm.quant.upgrade(model) after loading it"
        )

    # torch's protocols.

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: private.Overload, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        return _ops.dispatch(op, arguments, options or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in _INNER if getattr(self, name) is not None]
        return names, (self.packing, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: Any, fixed: Any, shape: Sequence[int], strides: object
    ) -> "QuantizedWeight":
        packing, dtype, transposed = fixed
        return _make(list(map(inner.get, _INNER)), Packing(*packing), shape, dtype, transposed)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], Any]:
        """FSDP's longer signature would refuse uneven shards, whose inputs lack the outer shape."""
        shard = _cuts.padded(self, self.marks.room or len(self))
        return [x for x in shard.packed()[:4] if x is not None], (len(shard), mesh.size())

    def fsdp_post_all_gather(
        self,
        parts: Sequence[Tensor],
        sizes: tuple[int, int],
        dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> Any:
        whole = cast(QuantizedWeight, _cuts.gathered(self, parts, *sizes).to(dtype))
        if out is None:
            return whole, [x for x in whole.packed()[:4] if x is not None]
        own = getattr(out, "_local_tensor", out)
        if own.packed_values.data_ptr() != whole.packed_values.data_ptr():
            _cuts.refill(own.packed(), whole.packed())
        return None


class _Receiver:
    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight = weight

    def __contains__(self, name: str) -> bool:
        return name in ("header", *PARTS)

    def __setitem__(self, name: str, value: Tensor) -> None:
        if not value.is_meta:
            self.weight.receive({name: value}, assign=True)
        elif self.weight.marks.on_offload is not None:
            self.weight.marks.on_offload()


def as_arguments(weight: Any) -> tuple[tuple[Any, ...], tuple[int, ...] | None]:
    """As an op takes a weight: four tensors, of which a plain one is the first, and its Packing."""
    if type(weight) is not QuantizedWeight:
        return (weight, None, None, None), None
    if weight.fault is not None:
        raise ValueError(weight.fault)
    return (weight.packed_values, weight.scale_bits, weight.zeros, weight.order), weight.packing


def transpose(weight: Tensor) -> Tensor:
    """`weight.mT`. For a transposed QuantizedWeight it costs the host nothing."""
    if type(weight) is QuantizedWeight and weight.upright is not None:
        return weight.upright
    return weight.mT


def wrap(
    data: Packed,
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
    marks: Marks = Marks(),  # noqa: B008
) -> QuantizedWeight:
    flags = int(data.zeros is not None), int(data.order is not None)
    sizes = len(shape), data.values.shape[0], data.n, data.k
    packing = Packing(data.format.code, data.group_size, *flags, *sizes)
    return _make(data[:4], packing, shape, dtype, transposed, marks)


def _make(
    parts: Sequence[Any],
    packing: Packing,
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool,
    marks: Marks = Marks(),  # noqa: B008
) -> QuantizedWeight:
    # A view must be an inference tensor only if its base is.
    with torch.inference_mode(parts[0].is_inference()):
        weight = cast(
            QuantizedWeight,
            private.make_wrapper(
                QuantizedWeight, tuple(shape), dtype=dtype, device=parts[0].device
            ),
        )
    data, fields = packing.holding(*parts), vars(weight)
    fields.update(zip(_INNER, parts, strict=True), packing=tuple(packing), marks=marks)
    fields.update(format=data.format.name, group_size=data.group_size or None)
    fields.update(transposed=transposed, upright=None, pending={}, fault=None)
    if _cuts.is_reshaped(weight):
        weight.fault = f"the QuantizedWeight is reshaped; expected [..., {data.n}, {data.k}]"
    elif transposed:
        weight.fault = "the QuantizedWeight is transposed; expected its `mT`, which is [..., N, K]"
        weight.upright = _make(parts, packing, (*shape[:-2], data.n, data.k), dtype, False)
    return weight


def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> QuantizedWeight:
    """Reads one quantised weight from a state dict, and shares its memory.

    Args:
        state: a module's state dict, or the weight's own.
        prefix: of the weight's keys, such as "experts.down_proj.".

    Returns:
        The weight.

    Raises:
        ValueError: if a part is missing or damaged, or is of a newer version.

    Examples:
        >>> state = grouped_gemm.quantize(torch.randn(32, 64), "int8").state_dict()
        >>> grouped_gemm.quant.from_state_dict(state).shape
        torch.Size([32, 64])
    """
    return wrap(*_stored.read(state, prefix))


def _unpickled(state: Mapping[str, Tensor], shape: list[int], transposed: bool) -> QuantizedWeight:
    data, _, dtype = _stored.read(state, "")
    return wrap(data, shape, dtype, transposed)


# Pickles name these functions: the first up to 0.2, by its public name.
from_state_dict.__module__ = "grouped_gemm.quant"
torch.serialization.add_safe_globals([from_state_dict, _unpickled])
