"""Chooses who runs a product of one group by a plain weight: a library, or our Hopper kernel."""

from grouped_gemm.backends import blaslt, dense, hopper
from grouped_gemm.plan import _rules as rules
from grouped_gemm.steps import Builder, Product, Quantized, Value


class DenseChooser:
    def __init__(self, builder: Builder, forced: str | None, usable: bool) -> None:
        """Unless it is `usable`, which it is not past the limit on rows, only torch's ops run."""
        self.builder, self.machine = builder, builder.machine
        self.forced, self.usable = forced, usable

    def multiply(self, product: Product) -> bool:
        """Returns False, with nothing done, if the epilogue must be a step of its own."""
        builder, a = self.builder, product.a
        neither = self._against_any(product)
        not_ours = neither or self._against_ours(product)
        if product.epilogue is None:
            refused = builder.refused("blaslt", not_ours or dense.vendor_refusal(product))
            (dense.by_torch if refused else dense.by_vendor)(builder, product)
            return True
        reason = (
            neither
            or (self.forced == "torch" and "the back end is torch")
            or rules.against_16_bit_kernels(self.machine, a.dtype)
            or blaslt.refusal(product, self.machine)
            or dense.vendor_refusal(product)
        )
        if not builder.refused(f"{product.step_name} in blaslt's epilogue", reason):
            dense.by_vendor(builder, product)
            return True
        reason = not_ours or hopper.refusal(product, self.machine)
        if not builder.refused(f"{product.step_name} in hopper's epilogue", reason):
            hopper.lower(builder, product)
        return not reason

    def trains_by_vendor(self, product: Product) -> bool:
        """Runs it with one of the library's epilogues for training, if one is to serve."""
        choice = f"{product.step_name} in blaslt's epilogue for training"
        if self.builder.refused(choice, self.against_vendor_training(product)):
            return False
        dense.by_vendor(self.builder, product)
        return True

    def against_vendor_training(self, product: Product) -> str | None:
        if product.sizes is not None or product.adapter or isinstance(product.b, Quantized):
            return "it takes a dense product by a plain weight"
        if self.forced not in (None, "blaslt"):
            return f"the back end is {self.forced}"
        return (
            self._against_any(product)
            or (None if self._against_ours(product) else "our kernel is faster")
            or rules.against_16_bit_kernels(self.machine, product.a.dtype)
            or (dense.training_refusal if product.epilogue else dense.vendor_refusal)(product)
            or rules.against_vendor_training(self.builder, product)
        )

    def against_hopper(self, x: Value) -> str | None:
        if self.forced not in (None, "hopper"):
            return f"the back end is {self.forced}"
        return rules.unfitness("hopper", self.machine, x.dtype)

    def _against_ours(self, product: Product) -> str | None:
        return self.against_hopper(product.a) or rules.against_small_dense(self.builder, product)

    def _against_any(self, product: Product) -> str | None:
        if any(map(self.builder.is_empty, (product.a, product.b, product.out))):
            return "there is nothing to multiply"
        return None if self.usable else "there are too many rows"
