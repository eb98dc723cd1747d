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
    """Changes each MoE layer of a layer's or a block's spec, in place.

    Args:
        portable: refuses the optimiser's checkpoint formats that are right only if the run has had
            these experts all along, and keeps them. Megatron's default is one.
        fsdp: names the weights as Megatron's FSDP needs. By default, if its scripts were given
            --use-megatron-fsdp.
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
