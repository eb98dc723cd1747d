"""Chooses who runs each of a schedule's steps, and which are fused. It touches no device."""

import os
from typing import Any

import torch
from torch import Tensor

from grouped_gemm.backends import (
    BACKENDS,
    few_slots,
    fp8,
    hopper,
    passes,
    quantized,
    torch_steps,
)
from grouped_gemm.backends import sizes as group_sizes
from grouped_gemm.plan import _rules as rules
from grouped_gemm.plan._dense import DenseChooser
from grouped_gemm.plan._plan import Plan
from grouped_gemm.plan._spec import Spec
from grouped_gemm.runtime import Machine, layout
from grouped_gemm.runtime.checks import MAX_DIMENSION
from grouped_gemm.steps import (
    ROWS,
    Activate,
    Activation,
    Builder,
    Differentiate,
    Ending,
    Product,
    Quantized,
    Routing,
    Value,
)


def choose(spec: Spec, rows: int, machine: Machine) -> Plan:
    """The plan for that many rows. It says for which other counts it is the same."""
    chooser = Chooser(spec, rows, machine)
    outputs = spec.schedule.write(chooser, spec.values(), spec.options)
    return Plan.of(spec, chooser.builder, outputs, chooser.warnings)


class Chooser:
    """A schedule calls one of its public methods for each step."""

    weighs_early = True  # which costs the activation's step nothing

    def __init__(self, spec: Spec, rows: int, machine: Machine) -> None:
        self.spec, self.machine = spec, machine
        self.builder = Builder(len(spec.operands), rows, spec.tf32, spec.deterministic, machine)
        self.within_limit = self.builder.rows_pass(lambda rows: rows <= MAX_DIMENSION)
        self.forced = rules.forced_backend(
            spec.options.backend, os.fsdecode(spec.default_backend or b"")
        )
        refusal = rules.against_step_kernels(machine, self.forced) or passes.unavailability(machine)
        self.passes = passes.Passes(self.builder, machine, refusal)
        self.dense = DenseChooser(self.builder, self.forced, self.within_limit)
        self.warnings: list[str] = []
        uses = spec.schedule.weights(spec.options)
        self._weights = {use.place for use in uses}
        self._copies = {(use.place, use.transposed): use.copy for use in uses}
        self._gathered: dict[Value, Value] = {}
        self._sizes: dict[bool, Value] = {}  # by whether they are on the host

    def whole_layer(self, layer: Any, activation: Activation) -> Value | None:
        """The result, if the kernels for few slots are to run all of the forward pass."""
        if layer.ids is None or self.spec.keep:
            return None
        casts = self._fp8_backend(layer.x.dtype) is not None
        reason = (
            (self.forced and f"the back end is {self.forced}")
            or rules.against_16_bit_kernels(self.machine, layer.x.dtype)
            or ((layer.up_a or layer.down_a) and "they take no adapter")
            or few_slots.refusal(self.builder, layer, activation, casts)
            or rules.against_few_slots(self.builder, layer.up, layer.ids.shape[1])
        )
        if self.builder.refused("the kernels for few slots", reason):
            return None
        if self.spec.blocking:
            self.builder.run(torch_steps.check_ids, layer.ids, layer.up.shape[0])
        return few_slots.lower(self.builder, layer, activation, casts)

    def sort(
        self, ids: Value, weights: Value | None, experts: int, dtype: torch.dtype
    ) -> tuple[Routing, Value, Value | None]:
        check = self.spec.blocking or not self.machine.is_gpu
        return self.passes.sort(ids, weights, experts, dtype, check)

    def gathered(self, tokens: Value, routing: Routing | None) -> Value:
        """By a pass, which later products then share."""
        if routing is not None and tokens not in self._gathered:
            self._gathered[tokens] = self.passes.gather(tokens, routing.rows)
        return self._gathered.get(tokens, tokens)

    def gathered_already(self, tokens: Value) -> Value | None:
        return self._gathered.get(tokens)

    def combine(self, ordered: Value, routing: Routing, row_weights: Value | None) -> Value:
        return self.passes.combine(ordered, routing.rows, row_weights, by_row=True)

    def convert(self, x: Value, dtype: torch.dtype) -> Value:
        return self.builder.contiguous(x, dtype)

    def weigh(self, x: Value, weights: Value, sizes: Value | None, dtype: torch.dtype) -> Value:
        out = x if x.dtype == dtype else self.builder.empty(x.shape, dtype)
        self.builder.run(torch_steps.weigh, x, weights, sizes, out)
        return out

    def gradient_of(self, x: Value, dtype: torch.dtype) -> Value:
        """Room for it, with the dimensions in the same order in memory."""
        return self.builder.empty(x.shape, dtype, layout.memory_order(x.strides))

    def product(
        self,
        a: Value,
        b: Any,
        sizes: Value | None,
        bias: Value | None = None,
        dtype: torch.dtype | None = None,
        routing: Routing | None = None,
        adapter: Any = None,
        out: Value | None = None,
    ) -> Value:
        shape = ROWS if routing else a.shape[0], b.shape[-1]
        out = out or self.builder.empty(shape, dtype or a.dtype)
        bias = bias and _stack(bias, 2)
        self.multiply(Product(a, _stack(b), sizes, out, bias, gather=routing, adapter=adapter))
        return out

    def ended(
        self, a: Value, b: Any, bias: Value | None, activation: Activation | None, ending: Ending
    ) -> Value:
        """A dense product, of which nothing is kept."""
        builder, gated = self.builder, activation is not None and activation.gated
        out = builder.empty((a.shape[0], b.shape[-1] // (1 + gated)), a.dtype)
        whole_bias, residual = (x and builder.flat(x) for x in ending[:2])
        ending = ending._replace(whole_bias=whole_bias, residual=residual)
        step, bias = Activate(activation) if activation else None, bias and _stack(bias, 2)
        self.multiply(Product(a, _stack(b), None, out, bias, epilogue=step, ending=ending))
        return out

    def low_rank(
        self, a: Value, b: Value, sizes: Value | None, routing: Routing | None = None
    ) -> Value:
        """The product by one of an adapter's factors, which is never in FP8."""
        return self.product(a, b, sizes, routing=routing)

    def outer(
        self,
        a: Value,
        b: Value,
        sizes: Value | None,
        out: Value,
        routing: Routing | None,
        accumulate: bool = False,
        column_sums: Value | None = None,
    ) -> Value:
        """`column_sums` receives a's, if the product is dense."""
        product = Product(a, b, sizes, _stack(out), None, True, accumulate, routing)
        if column_sums is not None:
            if self.dense.trains_by_vendor(product._replace(column_sums=column_sums)):
                return out
            self.column_sums(a, None, None, column_sums)
        self.multiply(product)
        return out

    def activated(
        self,
        a: Value,
        b: Any,
        sizes: Value | None,
        bias: Value | None,
        activation: Activation,
        row_weights: Value | None = None,
        routing: Routing | None = None,
        adapter: Any = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Value, Value | None]:
        """Gives the pre-activation too, if it is to be kept."""
        rows, width, dtype = ROWS if routing else a.shape[0], b.shape[-1], dtype or a.dtype
        out = self.builder.empty((rows, width // (1 + activation.gated)), dtype)
        keeps = self.spec.keep and not self.spec.options.recompute
        pre = self.builder.empty((rows, width), dtype) if keeps else None
        step, bias = Activate(activation, row_weights, pre), bias and _stack(bias, 2)
        self.multiply(
            Product(a, _stack(b), sizes, out, bias, gather=routing, epilogue=step, adapter=adapter)
        )
        return out, pre

    def activate(self, pre: Value, activation: Activation, row_weights: Value | None) -> Value:
        out = self.builder.empty((pre.shape[0], pre.shape[1] // (1 + activation.gated)), pre.dtype)
        self.passes.activate(Activate(activation, row_weights), pre, out)
        return out

    def differentiated(
        self,
        a: Value,
        b: Any,
        sizes: Value | None,
        step: Differentiate,
        routing: Routing | None,
        adapter: Any,
    ) -> Value:
        """The pre-activation's gradient, which takes its place if that is spare."""
        spare = self.spec.spare or self.spec.options.recompute
        apart = self.builder.empty(step.pre.shape, a.dtype)
        product = Product(
            a, _stack(b), sizes, apart, gather=routing, epilogue=step, adapter=adapter
        )
        if spare and self.dense.against_vendor_training(product):
            product = product._replace(out=step.pre)
        self.multiply(product)
        return product.out

    def column_sums(self, x: Value, weights: Value | None, sizes: Value | None, out: Value) -> None:
        """Each group's sum of its weighted rows."""
        if sizes is not None:  # a bias is the weight of an input that is always 1
            column = self.builder.empty_aligned((x.shape[0], 1), x.dtype)
            if weights is None:
                self.builder.run(Tensor.fill_, column, 1)
            else:
                self.builder.copy(weights.unsqueeze(1), column)
            self.outer(column, x, sizes, out.unsqueeze(1), None)
        elif weights or x.padding or self.dense.against_hopper(x) or self.builder.is_empty(x):
            self.builder.run(torch_steps.column_sums, x, weights, out)
        else:
            hopper.column_sums(self.builder, x, out)

    def fp8_copy(self, weight: Value, dtype: torch.dtype) -> Quantized | None:
        """Of [E, N, K], by channel, if products of that type are to run in FP8."""
        name = self._fp8_backend(dtype)
        if name is None or self.builder.is_empty(weight):
            return None
        inputs = self.spec.values()
        given: Any = inputs[weight.buffer]
        transposed = (weight.shape[-2:], weight.strides[-2:]) != (
            given.shape[-2:],
            given.strides[-2:],
        )
        place = self._copies.get((weight.buffer, transposed))
        if place is not None and inputs[place] is not None:
            return fp8.holding(_stack(weight), *inputs[place : place + 2])
        return fp8.cast_weight(self.builder, _stack(weight), by_kernel=name == "hopper")

    def multiply(self, product: Product) -> None:
        product.check()
        if product.adapter is not None:
            return self._multiply_with_adapter(product)
        if self.spec.options.precision and not product.fp8:
            product = self._in_fp8(product)
        builder, is_quantized = self.builder, isinstance(product.b, Quantized)
        trains = product.sizes is None and product.epilogue and product.epilogue.pre
        if trains and self.dense.trains_by_vendor(product):
            return None
        named = self.spec.options.backend not in (None, "torch")
        plain = not (is_quantized or product.accumulate or self._is_steady(product))
        if product.trans_a and product.out.dtype != product.a.dtype:
            plain = False
        if product.sizes is None and plain and not named:
            return None if self.dense.multiply(product) else self._split(product)
        name = self._backend(product)
        if is_quantized and not product.b.transposed and name != "torch":
            return self._multiply_in_slices(product)
        backend = BACKENDS[name]

        void = builder.is_empty(product.out) or product.depth == 0 or builder.is_empty(product.b)
        nothing = "there is nothing to multiply" if void else None
        splits = 1 if void else self._depth_splits(product)
        nothing = nothing or ("the depth is split" if splits > 1 else None)
        sizes = product.sizes
        if sizes is not None or not is_quantized:  # a back end must be asked about what it will get
            sizes = self._sizes_for(name, sizes)
        if product.ending is not None:
            reason = "it fuses none" if name == "torch" else backend.refusal(product, self.machine)
            reason = nothing or reason
            if builder.refused(f"the ending in {name}'s epilogue", reason):
                return self._end_apart(product)
        if product.epilogue is not None:
            reason = nothing or backend.refusal(
                product._replace(gather=None, sizes=sizes), self.machine
            )
            if builder.refused(f"{product.step_name} in {name}'s epilogue", reason):
                return self._split(product)
        if splits > 1:
            return hopper.lower_in_splits(builder, product, splits)
        if product.gather is not None:
            reason = nothing or backend.refusal(product, self.machine)
            is_cast = product.fp8 and name == "hopper"
            if product.a in self._gathered and not is_cast:
                reason = "a pass has gathered those rows already"
            elif not reason:
                reason = rules.against_gathering(builder, product, name)
            if builder.refused(f"gather in {name}'s load", reason) and is_cast:
                product = fp8.cast_rows(builder, product, gathers=True)
            elif reason:
                product = product._replace(a=self.gathered(product.a, product.gather), gather=None)
        if not builder.is_empty(product.out):
            backend.lower(builder, product._replace(sizes=sizes))

    def _backend(self, product: Product) -> str:
        machine, dtype, is_dense = self.machine, product.a.dtype, product.sizes is None
        bare = product._replace(gather=None, epilogue=None, ending=None)
        if not self.within_limit:
            raise ValueError(f"x has {self.builder.rows} rows; expected at most {MAX_DIMENSION}")
        if product.fp8 and (own := self._fp8_backend(dtype)):
            return own
        if self.forced is not None:
            name = self.forced
            reason = BACKENDS[name].refusal(bare, machine)
            if reason != quantized.UNSUPPORTED:
                reason = rules.unfitness(name, machine, dtype) or reason
            if not reason:
                return name
            if self.spec.options.backend is not None or not is_dense:
                raise ValueError(f"backend {name!r} cannot run this: {reason}")

        for name, reason in rules.default_backends(machine, dtype).items():
            if name == "hopper" and not reason and isinstance(product.b, Quantized):
                reason = rules.against_quantized_hopper(self.builder, product)
            if name == "cutlass" and not reason and not self.spec.options.steady:
                reason = rules.against_fp32_cutlass(product)
            if not self.builder.refused(name, reason or BACKENDS[name].refusal(bare, machine)):
                break
        if machine.is_nvidia and machine.sm == 90 and (fault := hopper.unavailability(machine)):
            self.warnings.append(f"grouped_gemm is not using its fastest kernel, since {fault}.")
        on_gpu = machine.is_gpu and product.sizes is not None and not product.sizes.on_host
        if BACKENDS[name].READS_SIZES_ON_HOST and on_gpu:
            self.warnings.append(
                f"grouped_gemm is using the per-expert loop {name!r}, which waits for the GPU on "
                "each call to read batch_sizes. 'cutlass' would read them there, but "
                f"{self._against_cutlass(bare)}."
            )
        return name

    def _against_cutlass(self, product: Product) -> str | None:
        unfit = rules.unfitness("cutlass", self.machine, product.a.dtype)
        return unfit or BACKENDS["cutlass"].refusal(product, self.machine)

    def _is_steady(self, product: Product) -> bool:
        """Whether a dense product runs on our kernels, where no row's bits depend on others."""
        wanted = self.spec.options.steady and self.forced != "torch"
        return wanted and not self._against_cutlass(product)

    def _depth_splits(self, product: Product) -> int:
        if not hopper.can_split(product) or self.dense.against_hopper(product.a):
            return 1
        return rules.depth_splits(self.builder, product)

    def _fp8_backend(self, dtype: torch.dtype) -> str | None:
        """Who runs the FP8 products, if they are asked for and anyone can."""
        if self.spec.options.precision is None:
            return None
        if self.forced == "torch" or (self.forced is None and not self.machine.is_gpu):
            return "torch"
        reason = None if self.forced in (None, "hopper") else f"the back end is {self.forced}"
        if reason := reason or rules.unfitness("hopper", self.machine, dtype):
            self.warnings.append(
                f"grouped_gemm runs these products in {dtype}, although precision is 'fp8'. Only "
                f"'hopper' has an FP8 kernel, and {reason}."
            )
        return None if reason else "hopper"

    def _in_fp8(self, product: Product) -> Product:
        """If it is by a weight. A weight that is FP8 already has scales for one direction only."""
        b, dtype = product.b, product.a.dtype
        is_quantized = isinstance(b, Quantized)
        is_weight = (b.parts[0] if is_quantized else b).buffer in self._weights
        if not is_weight or any(map(self.builder.is_empty, (product.a, b, product.out))):
            return product
        if is_quantized:
            return product._replace(fp8=b.transposed and self._fp8_backend(dtype) is not None)
        copy = self.fp8_copy(b.mT, dtype)
        return product if copy is None else product._replace(b=copy.mT, fp8=True)

    def _sizes_for(self, name: str, sizes: Value | None) -> Value:
        """A call has one set of sizes, which is moved and checked once."""
        on_host, device = BACKENDS[name].READS_SIZES_ON_HOST, self.machine.device
        if on_host not in self._sizes and sizes is None:
            self._sizes[on_host] = group_sizes.one_group(self.builder, device, on_host)
        elif on_host not in self._sizes and sizes is not None:
            options = device, name if on_host else None, self.spec.blocking
            self._sizes[on_host] = group_sizes.prepare(self.builder, sizes, *options)
        return self._sizes[on_host]

    def _split(self, product: Product) -> None:
        """Runs the last of the fused steps by itself."""
        step, out = product.epilogue, product.out
        assert step is not None
        if isinstance(step, Differentiate) and step.grad_bias is not None:
            self.multiply(product._replace(epilogue=step._replace(grad_bias=None)))
            return self.column_sums(out, None, product.sizes, step.grad_bias)
        bare = step.pre if isinstance(step, Activate) else step.scaled
        if bare is None and isinstance(step, Activate) and not step.activation.gated:
            # In place, it takes half the room in L2.
            bare = out if self.passes.by_kernel(out.dtype, activates=True) else None
        bare = bare or self.builder.empty((out.shape[0], product.width), out.dtype)
        self.multiply(product._replace(out=bare, epilogue=None))
        if isinstance(step, Activate):
            self.passes.activate(step, bare, out)
        else:
            self.passes.differentiate(step, bare, out)

    def _end_apart(self, product: Product) -> None:
        assert product.ending is not None
        (whole_bias, *rest), step, out = product.ending, product.epilogue, product.out
        product = product._replace(ending=None)
        if whole_bias is None:
            self.multiply(product)
        else:
            pre = out if step is None else self.builder.empty(whole_bias.shape, out.dtype)
            self.multiply(product._replace(out=pre, epilogue=None))
            self.builder.copy(whole_bias, pre, accumulate=True)
            if isinstance(step, Activate):
                self.passes.activate(step, pre, out)
        self.builder.run(torch_steps.end, out, *rest)

    def _multiply_with_adapter(self, product: Product) -> None:
        assert product.adapter is not None
        if product.epilogue is not None:
            self.builder.refused(f"{product.step_name} in an epilogue", "an adapter comes first")
            return self._split(product)
        self.multiply(product._replace(adapter=None))
        self.multiply(Product(*product.adapter, product.sizes, product.out, accumulate=True))

    def _multiply_in_slices(self, product: Product) -> None:
        """A quantised weight's input gradient, over one dequantised slice of columns at a time."""
        builder, weight, out = self.builder, product.b, product.out
        width, order, step = product.width, weight.parts[3], rules.slice_depth(weight)
        if order is None and width <= step:
            plain = quantized.dequantize(builder, weight, 0, width, product.a.dtype)
            return self.multiply(product._replace(b=plain))
        if product.epilogue is not None:
            builder.refused(f"{product.step_name} in an epilogue", "the weight comes in slices")
            return self._split(product)
        product = product._replace(a=self.gathered(product.a, product.gather), gather=None)
        sums = out if order is None else builder.empty(out.shape, out.dtype)
        for start in range(0, width, step):
            part = sums.narrow(1, start, step)
            plain = quantized.dequantize(builder, weight, start, part.shape[1], product.a.dtype)
            self.multiply(product._replace(b=plain, out=part))
        if order is not None:
            sizes = product.sizes and self._sizes_for("cutlass", product.sizes)
            builder.run(quantized.restore_order, sums, order, sizes, out)


def _stack(x: Any, dims: int = 3) -> Any:
    """A dense weight or bias as a stack of one."""
    return x if len(x.shape) == dims else x.unsqueeze(0)
