"""The steps that schedules are written in. Planning touches no device."""

import torch

from grouped_gemm.backends import adapters, few_slots, torch_steps
from grouped_gemm.plan import _rewrites as rewrites
from grouped_gemm.plan._chooser import Chooser
from grouped_gemm.plan._plan import Plan
from grouped_gemm.plan._spec import Spec
from grouped_gemm.runtime import Machine, layout
from grouped_gemm.runtime.checks import weight_dtype
from grouped_gemm.steps import (
    ROWS,
    Activate,
    Activation,
    Adapter,
    Differentiate,
    Ending,
    Groups,
    Layer,
    Product,
    Scaled,
    Sorted,
    Value,
    Weight,
    as_stack,
)


def choose(spec: Spec, rows: int, machine: Machine) -> Plan:
    """The plan for that many rows. It says for which other counts it is the same."""
    steps = Steps(spec, rows, machine)
    inputs = spec.values()[: len(spec.schedule.inputs)]
    return Plan.of(spec, steps.builder, spec.schedule.write(steps, inputs, spec.options))


def _adapted(product: Product, adapter: Adapter | Ending | None) -> Product:
    if isinstance(adapter, Ending):
        return product._replace(ending=adapter)
    return product._replace(adapter=adapter)


class Steps:
    weighs_early = True  # which costs the activation's step nothing

    def __init__(self, spec: Spec, rows: int, machine: Machine) -> None:
        self.spec, self.machine, self.chooser = spec, machine, Chooser(spec, rows, machine)
        self.builder, self.shared = self.chooser.builder, self.chooser.shared
        self.passes = self.shared.passes

    def whole_layer(self, layer: Layer, activation: Activation) -> Value | None:
        """The result, if the kernels for few slots are to run all of the forward pass."""
        if layer.ids is None or self.spec.keep:
            return None
        casts = self.shared.fp8_kernel(layer.x.dtype) is not None
        reason = few_slots.refusal(self.chooser.request, layer, activation, casts)
        if casts and layer.x_scales is not None:
            reason = reason or "they would round the rows to FP8 again"
        if self.builder.refused("the kernels for few slots", reason):
            return None
        if self.spec.blocking:
            self.builder.run(torch_steps.check_ids, layer.ids, layer.up.shape[0])
        self.shared.wide(layer.x, Groups())
        return few_slots.lower(self.builder, layer, activation, casts)

    def groups(self, sizes: Value | None, starts: Value | None) -> Groups[Value]:
        """Of rows that come sorted. A sum into `out` leaves unused rows alone in any case."""
        spec = self.spec
        zeroes = spec.option("zero_unused") is not False or bool(spec.option("accumulate"))
        return Groups(sizes, starts, sizes is not None and spec.dims == 2, zeroes)

    def routed(self, sizes: Value) -> Groups[Value]:
        """Nothing reads the rows of dropped slots. They are zeroed only if they are kept."""
        zeroes = self.spec.keep and not self.spec.option("recompute")
        return Groups(sizes, zero_unused=zeroes, routed=True)

    def scaled(self, rows: Value, scales: Value | None) -> Value:
        """What rows stand for, if they arrive in FP8, in the type of the products."""
        if scales is None:
            return rows
        if self.spec.keep:
            raise ValueError("an input requires grad, but FP8 rows have none; expected no_grad()")
        out = self.builder.empty(rows.shape, self.spec.option("rows_dtype"))
        scales = self.builder.contiguous(scales, torch.promote_types(out.dtype, torch.float32))
        self.shared.arrived[out] = Scaled(rows, scales if scales.shape[1:] else scales.unsqueeze(1))
        return out

    def sort(
        self, ids: Value, weights: Value | None, experts: int, dtype: torch.dtype
    ) -> tuple[Sorted, Value, Value | None]:
        check = self.spec.blocking or not self.machine.is_gpu
        return self.passes.sort(ids, weights, experts, dtype, check)

    def combine(self, ordered: Value, routing: Sorted, row_weights: Value | None) -> Value:
        return self.passes.combine(ordered, routing.rows, row_weights, by_row=True)

    def convert(self, x: Value, dtype: torch.dtype) -> Value:
        return self.builder.contiguous(x, dtype)

    def weigh(self, x: Value, weights: Value, groups: Groups[Value], dtype: torch.dtype) -> Value:
        out = x if x.dtype == dtype else self.builder.empty(x.shape, dtype)
        self.builder.run(torch_steps.weigh, x, weights, *self.shared.spans(groups), out)
        return out

    def gradient_of(self, x: Value, dtype: torch.dtype) -> Value:
        """Room for it, with the dimensions in the same order in memory."""
        return self.builder.empty(x.shape, dtype, layout.memory_order(x.strides))

    def product(
        self,
        a: Value,
        b: Weight,
        groups: Groups[Value],
        bias: Value | None = None,
        dtype: torch.dtype | None = None,
        routing: Sorted | None = None,
        adapter: Adapter | Ending | None = None,
        out: Value | None = None,
    ) -> Value:
        shape = ROWS if routing else a.shape[0], b.shape[-1]
        out = out or self.builder.empty(shape, dtype or a.dtype)
        bias = bias and as_stack(bias, 2)
        self.multiply(_adapted(Product(a, as_stack(b), groups, out, bias, gather=routing), adapter))
        return out

    def dots(self, a: Value, bias: Value, groups: Groups[Value], routing: Sorted | None) -> Value:
        """[M, 1]: each row's with its group's bias, in the type of the routing weights."""
        out = self.builder.empty((ROWS if routing else a.shape[0], 1), weight_dtype(a.dtype))
        column = as_stack(bias.unsqueeze(len(bias.shape)))
        self.multiply(Product(a, column, groups, out, gather=routing, may_round=True))
        return out

    def ended(
        self, a: Value, b: Weight, bias: Value | None, activation: Activation | None, ending: Ending
    ) -> Value:
        """A dense product, of which nothing is kept."""
        builder, gated = self.builder, activation is not None and activation.gated
        out = builder.empty((a.shape[0], b.shape[-1] // (1 + gated)), a.dtype)
        whole_bias, residual = (x and builder.flat(x) for x in ending[:2])
        ending = ending._replace(whole_bias=whole_bias, residual=residual)
        step, bias = Activate(activation) if activation else None, bias and as_stack(bias, 2)
        self.multiply(Product(a, as_stack(b), Groups(), out, bias, epilogue=step, ending=ending))
        return out

    def low_rank(
        self, a: Value, b: Value, groups: Groups[Value], routing: Sorted | None = None
    ) -> Value:
        """The product by one of an adapter's factors, which is never in FP8."""
        return self.product(a, b, groups, routing=routing)

    def adapter(
        self,
        x: Value,
        a: Value | adapters.AsItLies,
        b: Value,
        groups: Groups[Value],
        routing: Sorted | None,
        gathers: bool,
    ) -> Adapter | Ending:
        """For the product of `x`, which holds the tokens if that product gathers.

        One that is multiplied slot by slot is left only to be added.
        """
        if not isinstance(a, adapters.AsItLies):
            return self.low_rank(x, a.mT, groups, routing if gathers else None), b.mT
        assert routing is not None
        x = self.shared.wide(x, groups)
        part = adapters.by_slot(self.builder, x, a, b, routing.rows, gathers)
        return Ending(part, None, False, False)

    def outer(
        self,
        a: Value,
        b: Value,
        groups: Groups[Value],
        out: Value,
        routing: Sorted | None,
        accumulate: bool = False,
        column_sums: Value | None = None,
    ) -> Value:
        """`column_sums` receives a's, if the product is dense."""
        product = Product(a, b, groups, as_stack(out), None, True, accumulate, routing)
        self.multiply(product._replace(column_sums=column_sums))
        return out

    def activated(
        self,
        a: Value,
        b: Weight,
        groups: Groups[Value],
        bias: Value | None,
        activation: Activation,
        row_weights: Value | None = None,
        routing: Sorted | None = None,
        adapter: Adapter | Ending | None = None,
        dtype: torch.dtype | None = None,
        recompute: bool = False,
    ) -> tuple[Value, Value | None]:
        """Gives the pre-activation too, if it is to be kept."""
        rows, width, dtype = ROWS if routing else a.shape[0], b.shape[-1], dtype or a.dtype
        out = self.builder.empty((rows, width // (1 + activation.gated)), dtype)
        keeps = self.spec.keep and not recompute
        pre = self.builder.empty((rows, width), dtype) if keeps else None
        step, bias = Activate(activation, row_weights, pre), bias and as_stack(bias, 2)
        product = Product(a, as_stack(b), groups, out, bias, gather=routing, epilogue=step)
        self.multiply(_adapted(product, adapter))
        return out, pre

    def activate(self, pre: Value, activation: Activation, row_weights: Value | None) -> Value:
        out = self.builder.empty((pre.shape[0], pre.shape[1] // (1 + activation.gated)), pre.dtype)
        self.passes.activate(Activate(activation, row_weights), pre, out)
        return out

    def differentiated(
        self,
        a: Value,
        b: Weight,
        groups: Groups[Value],
        step: Differentiate,
        routing: Sorted | None,
        adapter: Adapter | None,
        spare: bool,
    ) -> Value:
        """The pre-activation's gradient, which takes its place if that is spare."""
        apart = self.builder.empty(step.pre.shape, a.dtype)
        product = Product(
            a, as_stack(b), groups, apart, gather=routing, epilogue=step, adapter=adapter
        )
        if spare and self.chooser.may_run_in_place(product):
            product = product._replace(out=step.pre)
        self.multiply(product)
        return product.out

    def column_sums(
        self, x: Value, weights: Value | None, groups: Groups[Value], out: Value
    ) -> None:
        """Each group's sum of its weighted rows."""
        self.chooser.multiply(rewrites.column_sums(self.shared, x, weights, groups, out))

    def multiply(self, product: Product) -> None:
        self.chooser.multiply([product])
