"""What a plan's products share: the passes, the sizes, gathered rows, and weights cast to FP8."""

from dataclasses import replace

import torch

from grouped_gemm import backends
from grouped_gemm.backends import Kernel, Request, fp8, rules, sizes, spans
from grouped_gemm.backends.passes import Passes
from grouped_gemm.plan._spec import Spec
from grouped_gemm.steps import (
    ROWS,
    TOKENS,
    Groups,
    Product,
    Quantized,
    Rows,
    Scaled,
    Sorted,
    Value,
    as_stack,
)


class Shared:
    def __init__(self, spec: Spec, request: Request) -> None:
        self.spec, self.request, self.builder = spec, request, request.builder
        self.passes = Passes(request)
        self.gathered: dict[Value, Value] = {}  # by the tokens
        self.uses = list(spec.schedule.weights(spec.options))
        self.precision: str | None = spec.option("precision")
        self._sizes: dict[bool, Value] = {}  # these two by whether they are on the host
        self._starts: dict[bool, Value] = {}
        self._places: Value | None = None
        self._located: Groups[Value] | None = None
        # FP8 rows, by the Value that stands for them. Only `wide` writes that.
        self.arrived: dict[Value, Scaled] = {}
        self._widened: set[Value] = set()

    def wide(self, rows: Value, groups: Groups[Value]) -> Value:
        """For a step that reads them in their own type."""
        if rows in self.arrived and rows not in self._widened:
            self._widened.add(rows)
            used = None if groups.routed else self.used(groups)  # which lists no tokens
            self.passes.widen(self.arrived[rows], rows, used)
        return rows

    def gather(self, tokens: Value, routing: Sorted | None) -> Value:
        """By a pass, which later products then share."""
        if routing is not None and tokens not in self.gathered:
            self.gathered[tokens] = self.passes.gather(tokens, routing.rows, spares_unused=True)
        return self.gathered.get(tokens, tokens)

    def with_sizes_for(self, kernel: Kernel, product: Product) -> Product:
        if product.groups.is_dense and Rows.DENSE in kernel.rows:
            return product
        reader = kernel.backend if kernel.reads_sizes_on_host else None
        groups = product.groups
        given = self.sizes(groups.sizes, reader)
        ready = Groups(given, zero_unused=groups.zero_unused, routed=groups.routed)
        if reader is not None:
            ready = replace(ready, starts=self.starts(groups, True) if groups.has_gaps else None)
        else:
            spans = self._locate(groups).spans if groups.has_gaps else None
            ready = replace(ready, spans=spans, used=self.used(groups) if product.fp8 else None)
        return product._replace(groups=ready)

    def used(self, groups: Groups[Value]) -> Value | None:
        """The rows for a pass of our kernels, if it need not take them all."""
        if groups.zero_unused or groups.sizes is None or self.passes.refusal:
            return None
        if groups.routed and rules.against_listing_routed_rows(self.builder, groups.sizes.shape[0]):
            return None
        return self._locate(groups).used

    def _locate(self, groups: Groups[Value]) -> Groups[Value]:
        """One launch checks the groups, and finds what the kernels need of them."""
        if self._located is None:
            builder, given, starts = self.builder, self.sizes(groups.sizes), groups.starts
            assert groups.sizes is not None
            if groups.has_gaps and (groups.sizes.on_host or self.spec.blocking):
                starts = self.starts(groups)  # which names a bad group
            # `used` has the number of rows before them, for which one column is too few.
            count = 2 * given.shape[0] + 1
            self._located = Groups(
                spans=builder.empty([2, count], torch.int32) if groups.has_gaps else None,
                used=None if groups.zero_unused else builder.empty([ROWS, 2], torch.int32),
            )
            builder.launch(
                "spans",
                sizes=given,
                starts=starts and builder.contiguous(starts),
                by_capacity=groups.by_capacity,
                spans=self._located.spans,
                used=self._located.used,
            )
        return self._located

    def sizes(self, given: Value | None, host_reader: str | None = None) -> Value:
        """A call has one set, which is moved and checked once."""
        on_host, device = host_reader is not None, self.builder.machine.device
        if on_host not in self._sizes:
            self._sizes[on_host] = (
                sizes.one_group(self.builder, device, on_host)
                if given is None
                else sizes.prepare(self.builder, given, device, host_reader, self.spec.blocking)
            )
        return self._sizes[on_host]

    def starts(self, groups: Groups[Value], on_host: bool = False) -> Value:
        """Likewise."""
        builder = self.builder
        if on_host not in self._starts:
            assert groups.sizes is not None
            device = torch.device("cpu") if on_host else builder.machine.device
            given = groups.sizes, groups.starts, groups.by_capacity, ROWS, device
            result = builder.empty(groups.sizes.shape, torch.int64)
            self._starts[on_host] = builder.produce(result, spans.find_starts, *given)
        return self._starts[on_host]

    def spans(self, groups: Groups[Value]) -> tuple[Value | None, Value | None]:
        """The sizes and the starts, for a mask of the used rows."""
        if not groups.has_gaps:
            return groups.sizes, None
        return self.sizes(groups.sizes), self.starts(groups)

    def places(self, groups: Groups[Value]) -> Value:
        """Each row's place once the groups are packed, as a gather and a combine take it."""
        if self._places is None:
            given = self.sizes(groups.sizes), self.starts(groups), ROWS
            result = self.builder.empty([TOKENS, 1], torch.int32)
            self._places = self.builder.produce(result, spans.packed_places, *given)
        return self._places

    def must_spare_unused(self, out: Value, groups: Groups[Value]) -> bool:
        """Nobody can tell whether a new tensor's rows were written."""
        is_callers = out.buffer < self.builder.inputs
        return is_callers and not (groups.zero_unused or groups.is_dense or groups.routed)

    def copy_rows(self, source: Value, out: Value, groups: Groups[Value], accumulate: bool) -> None:
        """To accumulate, `source` must have zeros in its unused rows."""
        if self.must_spare_unused(out, groups) and not accumulate:
            self.builder.run(spans.copy_used, out, source, *self.spans(groups))
        else:
            self.builder.copy(source, out, accumulate)

    def fp8_kernel(self, dtype: torch.dtype) -> Kernel | None:
        """If FP8 products are asked for, and any kernel can run them."""
        return backends.fp8_kernel(self.request, dtype) if self.precision else None

    def fp8_copy(self, weight: Value, dtype: torch.dtype) -> Quantized | None:
        """Of [E, N, K], by channel, if products of that type are to run in FP8."""
        kernel = self.fp8_kernel(dtype)
        if kernel is None or self.builder.is_empty(weight):
            return None
        inputs = self.spec.values()
        given = inputs[weight.buffer]
        assert given is not None
        as_given = (weight.shape[-2:], weight.strides[-2:]) == (
            given.shape[-2:],
            given.strides[-2:],
        )
        copies = inputs[len(self.spec.schedule.inputs) :]
        for use, values, scales in zip(self.uses, copies[::2], copies[1::2], strict=False):
            if values and scales and use == (weight.buffer, not as_given):
                return fp8.holding(as_stack(weight), values, scales)
        return fp8.cast_weight(self.builder, as_stack(weight), not kernel.reads_sizes_on_host)
