"""Machines that are not here, and the plans that calls would get on them."""

from unittest import mock

import torch

from grouped_gemm import plan
from grouped_gemm.autograd._op import Op
from grouped_gemm.plan import _cache
from grouped_gemm.runtime import Build, Machine

GPU = torch.device("cuda", 0)


def gpu(sm, built="7.5 8.0+PTX 9.0", driver=13, toolkit=(13, 0), platform="cuda", **changes):
    launchers = frozenset(["sort", *["hopper.product"] * ("9.0" in built)])
    build = Build(platform, toolkit, (driver, 0), tuple(built.split()), launchers)
    return Machine(GPU, "cuda", build, sm, "", (2, 11), (13, 0), 132)._replace(**changes)


def amd(built="gfx942", platform="rocm"):
    return gpu(94, built, 0, (6, 0), platform)._replace(platform="rocm", amd_name="gfx942")


def plans(machine, call):
    """Of each op that `call` makes on meta tensors, and of each in its result's backward pass."""
    found = []

    def planning(key, rows):
        spec = plan.Spec(*key)._replace(overlapping=False)  # all meta tensors lie at address 0
        moved = [x and (x[0], x[1] if x[1].type == "cpu" else GPU, *x[2:]) for x in spec.operands]
        found.append(plan.choose(spec._replace(operands=tuple(moved)), rows, machine))

    def spying(op, tensors, options, check=None, rows=None, spare=False):
        keep = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        plan.find(op.schedule, tensors, options, keep, spare, rows)
        return run(op, tensors, options, check, rows, spare)

    run = Op.__call__
    with mock.patch.object(Op, "__call__", spying), mock.patch.object(_cache, "_plan", planning):
        result = call()
        if result.requires_grad:
            result.backward(torch.empty_like(result))
    return found


def names(each):
    return [step.name + "+gather" * ("top_k" in step.arguments) for step in each.instructions()]
