"""Gives each product to the first kernel that takes it, or else rewrites it into simpler ones."""

import os
from collections.abc import Iterable

from grouped_gemm import backends
from grouped_gemm.backends import DENSE_KERNELS, KERNELS, Kernel, Reason, Request
from grouped_gemm.plan import _rewrites as rewrites
from grouped_gemm.plan._shared import Shared
from grouped_gemm.plan._spec import Spec
from grouped_gemm.runtime import Machine
from grouped_gemm.runtime.checks import MAX_DIMENSION
from grouped_gemm.steps import Builder, Fusion, Product, Rows, Weights


class Chooser:
    def __init__(self, spec: Spec, rows: int, machine: Machine) -> None:
        self.builder = Builder(len(spec.operands), rows, spec.tf32, spec.deterministic, machine)
        given, variable = spec.option("backend"), os.fsdecode(spec.default_backend or b"")
        self.request = Request(
            self.builder,
            backends.forced_backend(given, variable),
            by_argument=given is not None,
            steady=bool(spec.option("steady")),
            within_limit=self.builder.rows_pass(lambda rows: rows <= MAX_DIMENSION),
        )
        self.shared = Shared(spec, self.request)

    def multiply(self, products: Iterable[Product]) -> None:
        """In order. A rewrite adds its passes between the products that it gives."""
        pending = [iter(products)]
        while pending:
            product = next(pending[-1], None)
            if product is None:
                pending.pop()
            else:
                pending.append(iter(self._lower_or_rewrite(product)))

    def may_run_in_place(self, product: Product) -> bool:
        own = (x for x in DENSE_KERNELS if x.is_for(product) and not x.in_place)
        return all(kernel.refusal(self.request, product) for kernel in own)

    def _lower_or_rewrite(self, product: Product) -> Iterable[Product]:
        product.check()
        shared, builder = self.shared, self.builder
        product = rewrites.in_fp8(shared, product)
        kernel = self._choose(product)
        if product.groups.layout is Rows.STARTS and not kernel.takes_starts(product):
            return rewrites.packed(shared, product)
        spares = shared.must_spare_unused(product.out, product.groups) and not product.trans_a
        if spares and not kernel.writes_only_used(product):
            return rewrites.into_room(shared, product)
        if product.weights is Weights.QUANTIZED and not (
            product.packed.transposed or kernel.sums_either_way
        ):
            return rewrites.in_slices(shared, product)
        if product.column_sums is not None and Fusion.COLUMN_SUMS not in kernel.fusions:
            return rewrites.sums_apart(shared, product)

        ready = shared.with_sizes_for(kernel, product)
        label = f"in {kernel.name}'s epilogue"
        if product.adapter is not None:
            reason = self._against(kernel, ready.bare._replace(adapter=product.adapter))
            if builder.refused(f"the adapter in {kernel.name}'s product", reason):
                return rewrites.adapter_apart(shared, product)
        if product.ending and builder.refused(f"the ending {label}", self._against(kernel, ready)):
            return rewrites.ending_apart(shared, product)
        if product.epilogue is not None:
            reason = self._against(kernel, ready._replace(gather=None))
            if builder.refused(f"{product.step_name} {label}", reason):
                return rewrites.epilogue_apart(shared, product)
        if product.gather is not None:
            ready = rewrites.gather_apart(shared, ready, kernel, self._against(kernel, ready))
        if not builder.is_empty(product.out):
            kernel.lower(builder, ready)
        return ()

    def _choose(self, product: Product) -> Kernel:
        request, builder = self.request, self.builder
        if kernel := self._first(DENSE_KERNELS, product):
            return kernel
        if not request.within_limit:
            raise ValueError(f"x has {builder.rows} rows; expected at most {MAX_DIMENSION}")
        if request.forced is not None and (kernel := self._forced(product)):
            return kernel
        if fault := request.machine.install_fault():  # which is never a slow path
            raise RuntimeError(
                f"grouped_gemm cannot use {request.machine.device}, since {fault}. "
                "backend='torch' works."
            )
        kernel = self._first(KERNELS, product)
        assert kernel is not None  # the last back end takes everything
        backends.warn_if_slow(request, product, kernel)
        return kernel

    def _first(self, kernels: Iterable[Kernel], product: Product) -> Kernel | None:
        request = self.request
        for kernel in (x for x in kernels if x.is_for(product)):
            reason = (
                kernel.unfitness(request.machine, product.a.dtype)
                or kernel.against_machine(request.machine)
                or kernel.against_product(request, product)
                or kernel.refusal(request, product if kernel.only_whole else product.bare)
            )
            if not self.builder.refused(kernel.name, reason):
                return kernel
        return None

    def _forced(self, product: Product) -> Kernel | None:
        """GROUPED_GEMM_BACKEND leaves a dense product that it cannot run to the default."""
        request, able = self.request, [kernel for kernel in KERNELS if kernel.is_for(product)]
        others = list(dict.fromkeys(kernel.backend for kernel in able))
        reason: Reason = (
            f"it takes no QuantizedWeight, as {', '.join(others[:-1])} and {others[-1]} do"
        )
        for kernel in (x for x in able if x.backend == request.forced):
            if not (reason := kernel.refusal(request, product.bare)):
                return kernel
        if request.by_argument or not product.groups.is_dense:
            raise ValueError(f"backend {request.forced!r} cannot run this: {reason}")
        return None

    def _against(self, kernel: Kernel, product: Product) -> Reason:
        """Against fusing."""
        if self.builder.is_void(product):
            return "there is nothing to multiply"
        return kernel.refusal(self.request, product)
