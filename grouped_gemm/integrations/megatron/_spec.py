"""Puts our experts into a model's spec."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from megatron.core.transformer.moe.moe_layer import MoESubmodules

from grouped_gemm.integrations.megatron._experts import Experts
from grouped_gemm.runtime import checks as check

Spec = TypeVar("Spec")


def use_grouped_gemm(
    spec: Spec, *, precision: str | None = None, portable: bool = True, fsdp: bool | None = None
) -> Spec:
    """Puts the routed experts of each MoE layer in a Megatron-Core spec on `mlp`, in place.

    Args:
        spec: a layer's or a block's.
        precision: "fp8" multiplies in FP8, by our recipe.
        portable: refuses the optimiser's checkpoint formats that are right only if the run has had
            these experts all along, and keeps them. Megatron's default is one.
        fsdp: names the weights as Megatron's FSDP needs. By default, if its scripts were given
            `--use-megatron-fsdp`.

    Returns:
        The spec.
    """
    check.precision(precision, {})
    found = list(_moe_submodules(spec))
    if not found:
        raise ValueError("spec has no MoE layer; expected one that was made with num_experts")
    for submodules in found:
        submodules.experts = partial(Experts, precision=precision, portable=portable, fsdp=fsdp)
    return spec


def _moe_submodules(spec: Any) -> Iterator[Any]:
    parts: Any = ()
    if isinstance(spec, MoESubmodules):
        yield spec
    elif isinstance(spec, partial):
        parts = *spec.args, *spec.keywords.values()
    elif isinstance(spec, list | tuple):
        parts = spec
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        parts = [getattr(spec, field.name) for field in dataclasses.fields(spec)]
    for part in parts:
        yield from _moe_submodules(part)
