"""Checks and packs the values and scales that a caller gives."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from grouped_gemm.quant import formats
from grouped_gemm.quant.formats import FORMATS, Format, Levels, Packed
from grouped_gemm.runtime import checks as check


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


def pack(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: str,
    group_size: int | None = None,
    group_index: Tensor | None = None,
    global_scale: Tensor | None = None,
    global_divisor: Tensor | None = None,
) -> tuple[Packed, torch.Size, torch.dtype]:
    """QuantizedWeight's arguments. It also gives the weight's shape and type."""
    kind, group_size = check_format(format, group_size, zeros is None)
    check.tensor("values", values, kind.value_types)
    count, n, _ = shape = stack_shape("values", values)
    if group_index is not None and format == "fp8":
        raise ValueError("group_index is given; expected None, since fp8's columns lie in order")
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
    return data._replace(order=order), values.shape, dtype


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
