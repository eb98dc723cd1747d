"""LoRA's factors as peft keeps them: of any float type and strides, with a scale apart."""

from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.backends import rules
from grouped_gemm.backends.passes import Passes
from grouped_gemm.steps import ROWS, Builder, Layer, Value


class AsItLies(NamedTuple):
    """Stands for the factor a, where one launch is to read both for each slot."""

    a: Value
    ids: Value
    scale: float


def ready(a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As the grouped products take them."""
    return _scaled(a, scale, dtype), b.to(dtype, memory_format=torch.contiguous_format)


def with_factors(passes: Passes, layer: Layer, scales: tuple[float, ...]) -> Layer:
    """For a forward pass that keeps nothing."""
    builder, dtype = passes.builder, layer.x.dtype
    pairs = zip(("up", "down"), (layer[6:8], layer[8:10]), scales, strict=True)
    given = [(name, *pair, scale) for name, pair, scale in pairs if pair[0] is not None]
    as_they_lie = not builder.refused("adapters by slot", _refusal(passes, layer))
    for name, a, b, scale in given:
        if as_they_lie:
            a = AsItLies(a, builder.contiguous(layer.ids), scale)
        else:
            a = builder.produce(builder.empty(a.shape, dtype), _scaled, a, scale, dtype)
            b = builder.contiguous(b, dtype)
        layer = layer._replace(**{f"{name}_a": a, f"{name}_b": b})
    return layer


def by_slot(
    builder: Builder, x: Value, a: AsItLies, b: Value, rows: Value | None, has_tokens: bool
) -> Value:
    """What the adapter adds to each row of a product. Without `rows`, each slot is its own."""
    out = builder.empty((ROWS, b.shape[1]), x.dtype)
    x = x if x.strides else builder.contiguous(x)
    builder.launch("adapt", x=x, b=b, rows=rows, has_tokens=has_tokens, out=out, **a._asdict())
    return out


def _refusal(passes: Passes, layer: Layer) -> str | None:
    builder, dtype = passes.builder, layer.x.dtype
    factors = [x for x in layer[6:10] if x is not None]
    if not passes.by_kernel(dtype, activates=True) or layer.ids is None:
        return "they are step kernels of moe"
    if {x.dtype for x in factors} not in ({dtype}, {torch.float32}):
        return "they take factors that are all fp32, or all of the rows' type"
    if any(map(builder.is_empty, (layer.ids, *factors))):
        return "there is nothing to multiply"
    return rules.against_adapters_by_slot(builder)


def _scaled(a: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (a.to(dtype) * scale).contiguous()
