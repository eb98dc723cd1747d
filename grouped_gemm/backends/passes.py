"""The steps that are no product: by the kernels in csrc/routing, or else by torch's ops."""

import torch
from torch import Tensor

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import fp8, hopper, torch_steps
from grouped_gemm.backends._kernel import Request
from grouped_gemm.runtime.checks import FP8, weight_dtype
from grouped_gemm.steps import ROWS, TOKENS, Activate, Differentiate, Scaled, Sorted, Value


def _against_kernels(request: Request) -> str | None:
    machine = request.machine
    is_amd = machine.is_gpu and not machine.is_nvidia
    if request.forced == "torch":
        return "the back end is torch"
    if is_amd and request.forced != "blaslt":
        return "they have never run on an AMD GPU, so they come only with blaslt"
    fault = machine.amd_fault() if is_amd else machine.nvidia_fault(75)
    return fault or (None if machine.has("sort") else "the build had no HIP compiler")


class Passes:
    def __init__(self, request: Request) -> None:
        self.request, self.builder, self.machine = request, request.builder, request.machine
        self.refusal = _against_kernels(request)

    def by_kernel(self, dtype: torch.dtype, activates: bool = False) -> bool:
        reason = self.refusal
        if activates and dtype.itemsize != 2:
            reason = reason or f"they activate only in 16 bits, not {dtype}"
        if dtype in FP8 and not self.machine.is_nvidia:
            reason = reason or "they take FP8 only on NVIDIA's GPUs"
        return not self.builder.refused("the step kernels", reason)

    def sort(
        self, ids: Value, weights: Value | None, experts: int, dtype: torch.dtype, check: bool
    ) -> tuple[Sorted, Value, Value | None]:
        """Gives the sizes too, and the weights by row, for data of that type."""
        builder = self.builder
        slots, rows, sizes = (builder.empty(x, torch.int32) for x in ([ROWS], ids.shape, [experts]))
        row_weights = weights and builder.empty([ROWS], weight_dtype(dtype))
        if check:
            builder.run(torch_steps.check_ids, ids, experts)
        if self.by_kernel(ids.dtype):
            builder.launch(
                "sort",
                ids=builder.contiguous(ids),
                weights=weights and builder.contiguous(weights),
                slots=slots,
                rows=rows,
                sizes=sizes,
                row_weights=row_weights,
            )
        else:
            builder.run(torch_steps.sort, ids, weights, slots, rows, sizes, row_weights)
        return Sorted(slots, rows), sizes, row_weights

    def gather(
        self,
        tokens: Value,
        rows: Value,
        weights: Value | None = None,
        owned: bool = True,
        spares_unused: bool = False,
    ) -> Value:
        """`owned` promises that each sorted row belongs to a slot."""
        out = self.builder.empty([ROWS, tokens.shape[1]], tokens.dtype)
        if not self.by_kernel(tokens.dtype):
            return self.builder.produce(out, torch_steps.gather, tokens, rows, weights, ROWS)
        if not owned:
            self.builder.run(Tensor.zero_, out)
        self._move("gather", tokens, out, rows, weights, spares_unused=spares_unused)
        return out

    def combine(
        self, ordered: Value, rows: Value, weights: Value | None = None, by_row: bool = False
    ) -> Value:
        out = self.builder.empty([TOKENS, ordered.shape[1]], ordered.dtype)
        if not self.by_kernel(ordered.dtype):
            return self.builder.produce(out, torch_steps.combine, ordered, rows, weights, by_row)
        self._move("combine", out, ordered, rows, weights, by_row=by_row)
        return out

    def dots(self, tokens: Value, ordered: Value, rows: Value) -> Value:
        out = self.builder.empty(rows.shape, weight_dtype(tokens.dtype))
        if not self.by_kernel(tokens.dtype):
            return self.builder.produce(out, torch_steps.dots, tokens, ordered, rows)
        self._move("dots", tokens, ordered, rows, out)
        return out

    def widen(self, arrived: Scaled, out: Value, used: Value | None) -> None:
        """Gives `out` the numbers that the rows stand for."""
        if self.by_kernel(out.dtype, activates=True):
            a = alignment.aligned(self.builder, arrived.rows)
            self.builder.launch("fp8.widen_rows", a=a, scales=arrived.scales, used=used, out=out)
        else:
            self.builder.produce(out, fp8.scale_rows, *arrived, out.dtype)

    def activate(self, step: Activate, pre: Value, out: Value, used: Value | None = None) -> None:
        if self.by_kernel(pre.dtype, activates=True):
            self.builder.launch(
                "activate", **arguments.of_epilogue(step._replace(pre=pre)), used=used, out=out
            )
        else:
            self.builder.produce(out, torch_steps.activate, step.activation, pre, step.row_weights)

    def differentiate(
        self, step: Differentiate, grad: Value, out: Value, used: Value | None
    ) -> None:
        """It leaves the bias's gradient to another step."""
        if self.by_kernel(grad.dtype, activates=True):
            self.builder.launch(
                "differentiate", **arguments.of_epilogue(step), grad=grad, used=used, out=out
            )
        else:
            self.builder.run(torch_steps.differentiate, grad, out, *step[:-1])

    def column_sums(self, x: Value, weights: Value | None, out: Value) -> None:
        """Of all rows."""
        builder = self.builder
        if weights or x.padding or hopper.against(self.request, x.dtype) or builder.is_empty(x):
            builder.run(torch_steps.column_sums, x, weights, out)
        else:
            hopper.column_sums(builder, x, out)

    def _move(
        self,
        name: str,
        tokens: Value,
        ordered: Value,
        rows: Value,
        weights: Value | None,
        **flags: bool,
    ) -> None:
        contiguous = self.builder.contiguous
        self.builder.launch(
            name,
            tokens=tokens if tokens.strides else contiguous(tokens),
            sorted=ordered if ordered.strides else contiguous(ordered),
            rows=contiguous(rows),
            weights=weights and contiguous(weights),
            **flags,
        )
