"""The trainer suite: what each of a trainer's needs costs the layer, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from grouped_gemm import moe, nn, reserve_sms
from grouped_gemm.bench import layer
from grouped_gemm.bench.layer_suite import Step
from grouped_gemm.bench.suite import BASELINE, OURS, Result, Settings, Suite, verify
from grouped_gemm.bench.timing import race_graphs
from grouped_gemm.bench.workloads import Workload

RESERVED_SMS = 16
Pair = tuple[Callable[[], object], Callable[[], object]]  # ours, and the baseline


def _buffers(plain: Step, workload: Workload) -> Pair:
    leaves = plain.leaves()
    buffers = [torch.zeros_like(weight, dtype=torch.float32) for weight in leaves[2:]]

    def fused() -> None:
        y = plain.function(*plain.inputs, grad_buffers=buffers)
        torch.autograd.grad(y, leaves, plain.grad, allow_unused=True)

    def afterwards() -> None:
        for buffer, grad in zip(buffers, plain()[3:], strict=True):
            buffer.add_(grad)

    fused()
    verify(OURS, buffers, plain()[3:])
    return fused, afterwards


def _recompute(plain: Step, workload: Workload) -> Pair:
    step = Step(partial(plain.function, recompute=True), plain.inputs, plain.grad)
    verify(OURS, step(), plain())
    return step, plain


def _split(plain: Step, workload: Workload) -> Pair:
    def halves() -> list[Tensor]:
        leaves, y = plain.leaves(), plain.function(*plain.inputs)
        first = torch.autograd.grad(y, leaves[:2], plain.grad, retain_graph=True)
        return [y.detach(), *first, *torch.autograd.grad(y, leaves[2:], plain.grad)]

    verify(OURS, halves(), plain())
    return halves, plain


def _reserved(plain: Step, workload: Workload) -> Pair:
    step = reserve_sms(RESERVED_SMS)(plain.__call__)
    verify(OURS, step(), plain(), share=0)
    return step, plain


def _router(plain: Step, workload: Workload) -> Pair:
    x, _, _, up, down = plain.inputs
    sizes = workload.hidden, workload.intermediate, workload.experts, workload.top_k
    block = nn.MoE(*sizes, device=x.device, dtype=x.dtype)
    block.experts.load_state_dict({"gate_up_proj": up, "down_proj": down}, assign=True)
    leaves = [x.requires_grad_(), *block.parameters()]

    def whole() -> tuple[Tensor, ...]:
        y, aux = block(x, return_aux=True)
        results = y, aux.load_balancing_loss + aux.z_loss
        return torch.autograd.grad(results, leaves, (plain.grad, None))

    with torch.no_grad():
        given = Step(moe, [x, *block.gate(x)[:2], up, down], plain.grad)
    return whole, given


_CASES = {
    "fp32 buffers": _buffers,
    "recompute": _recompute,
    "split backward": _split,
    f"{RESERVED_SMS} SMs reserved": _reserved,
    "router": _router,
}


def _run(workload: Workload, settings: Settings) -> Iterator[Result]:
    inputs = layer.make_inputs(workload, settings)
    plain = Step(moe, inputs, settings.randn(*inputs.x.shape))
    flops = 18 * workload.rows * workload.hidden * workload.intermediate
    for case, make in _CASES.items():
        calls = dict(zip((OURS, BASELINE), make(plain, workload), strict=True))
        yield Result(
            workload.name, case, flops, race_graphs(calls, settings.method, settings.device)
        )


SUITE = Suite("trainer", "the plain layer", "TFLOP/s", len(_CASES), _run)
