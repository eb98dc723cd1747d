"""Each turns a product into simpler ones, with passes between. None knows who will run them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from grouped_gemm.backends import Kernel, Reason, quantized, rules, torch_steps
from grouped_gemm.plan._shared import Shared
from grouped_gemm.steps import (
    ROWS,
    Activate,
    Differentiate,
    Groups,
    Product,
    Quantized,
    Scaled,
    Value,
)


def adapter_apart(shared: Shared, product: Product) -> Iterator[Product]:
    assert product.adapter is not None
    if product.epilogue is not None:
        shared.builder.refused(f"{product.step_name} in an epilogue", "an adapter comes first")
        yield from epilogue_apart(shared, product)
        return
    yield product._replace(adapter=None)
    yield Product(*product.adapter, product.groups, product.out, accumulate=True)


def in_fp8(shared: Shared, product: Product) -> Product:
    """Rows that arrive in FP8 stay so for an FP8 product. For any other, a pass widens them."""
    product = _with_fp8_weight(shared, product)
    if product.fp8:
        return product._replace(arrived=shared.arrived.get(product.a))
    return product._replace(a=shared.wide(product.a, product.groups))


def _with_fp8_weight(shared: Shared, product: Product) -> Product:
    """If it is by a weight. A quantised one has scales for one direction only.

    No kernel has both four-bit weights and rows with several scales.
    """
    b, dtype = product.b, product.a.dtype
    if product.fp8 or shared.precision is None:
        return product
    place = (b.parts[0] if isinstance(b, Quantized) else b).buffer
    is_weight = any(use.place == place for use in shared.uses)
    if not is_weight or any(map(shared.builder.is_empty, (product.a, b, product.out))):
        return product
    if isinstance(b, Quantized):
        arrived = shared.arrived.get(product.a)
        has_spans = arrived is not None and arrived.scales.shape[1] > 1
        suits = b.transposed and not (has_spans and b.bits == 4)
        return product._replace(fp8=suits and shared.fp8_kernel(dtype) is not None)
    copy = shared.fp8_copy(b.mT, dtype)
    return product if copy is None else product._replace(b=copy.mT, fp8=True)


def packed(shared: Shared, product: Product) -> Iterator[Product]:
    """For a kernel that takes one group after another, and zeroes the rows after them."""
    groups, out, passes = product.groups, product.out, shared.passes
    tight = product._replace(groups=Groups(groups.sizes))
    if not groups.has_gaps and (product.trans_a or not shared.must_spare_unused(out, groups)):
        yield tight
        return
    shared.builder.refused("rows as they lie", "the kernel takes them packed")
    if product.adapter is not None:
        yield from adapter_apart(shared, product)
        return
    if product.epilogue is not None:
        yield from epilogue_apart(shared, product)
        return
    places = shared.places(groups)
    tight = tight._replace(a=_moved(shared, product, lambda x: passes.gather(x, places)))
    if product.trans_a:
        yield tight._replace(b=passes.gather(product.plain, places))
        return
    result = shared.builder.empty((ROWS, product.width), out.dtype)
    yield tight._replace(out=result, accumulate=False)
    shared.copy_rows(passes.combine(result, places), out, groups, product.accumulate)


def into_room(shared: Shared, product: Product) -> Iterator[Product]:
    """For a buffer of the caller's that a kernel would fill by a copy, unused rows and all."""
    out, groups = product.out, product.groups
    result = shared.builder.empty(out.shape, out.dtype)
    zeroing = replace(groups, zero_unused=True) if product.accumulate else groups
    yield product._replace(out=result, accumulate=False, groups=zeroing)
    shared.copy_rows(result, out, groups, product.accumulate)


def in_slices(shared: Shared, product: Product) -> Iterator[Product]:
    """A quantised weight's input gradient, over one dequantised slice of columns at a time."""
    builder, weight, out, dtype = shared.builder, product.packed, product.out, product.a.dtype
    width, order, step = product.width, weight.parts[3], rules.slice_depth(weight)
    if order is None and width <= step:
        yield product._replace(b=quantized.dequantize(builder, weight, 0, width, dtype))
        return
    if product.adapter is not None and order is not None:
        yield from adapter_apart(shared, product)
        return
    if product.epilogue is not None:
        builder.refused(f"{product.step_name} in an epilogue", "the weight comes in slices")
        yield from epilogue_apart(shared, product)
        return
    product = product._replace(a=shared.gather(product.a, product.gather), gather=None)
    sums = out if order is None else builder.empty(out.shape, out.dtype)
    whole = product.adapter
    for start in range(0, width, step):
        part = sums.narrow(1, start, step)
        plain = quantized.dequantize(builder, weight, start, part.shape[1], dtype)
        adapter = None if whole is None else (whole[0], whole[1].narrow(2, start, step))
        yield product._replace(b=plain, out=part, adapter=adapter)
    if order is not None:
        sizes = product.groups.sizes and shared.sizes(product.groups.sizes)
        builder.run(quantized.restore_order, sums, order, sizes, out)


def sums_apart(shared: Shared, product: Product) -> Iterator[Product]:
    assert product.column_sums is not None
    yield from column_sums(shared, product.a, None, Groups(), product.column_sums)
    yield product._replace(column_sums=None)


def ending_apart(shared: Shared, product: Product) -> Iterator[Product]:
    assert product.ending is not None
    (whole_bias, residual, multiplies, relu), step, out = (
        product.ending,
        product.epilogue,
        product.out,
    )
    product, builder = product._replace(ending=None), shared.builder
    if whole_bias is None:
        yield product
    else:
        pre = out if step is None else builder.empty(whole_bias.shape, out.dtype)
        yield product._replace(out=pre, epilogue=None)
        builder.copy(whole_bias, pre, accumulate=True)
        if isinstance(step, Activate):
            shared.passes.activate(step, pre, out)
    if residual is not None or relu:
        builder.run(torch_steps.end, out, residual, multiplies, relu)


def epilogue_apart(shared: Shared, product: Product) -> Iterator[Product]:
    """Runs the last of the fused steps by itself."""
    step, out, passes = product.epilogue, product.out, shared.passes
    assert step is not None
    if isinstance(step, Differentiate) and step.grad_bias is not None:
        yield product._replace(epilogue=step._replace(grad_bias=None))
        yield from column_sums(shared, out, None, product.groups, step.grad_bias)
        return
    bare = step.pre if isinstance(step, Activate) else step.scaled
    if bare is None and isinstance(step, Activate) and not step.activation.gated:
        # In place, it takes half the room in L2.
        bare = out if passes.by_kernel(out.dtype, activates=True) else None
    bare = bare or shared.builder.empty((out.shape[0], product.width), out.dtype)
    yield product._replace(out=bare, epilogue=None)
    if isinstance(step, Activate):
        passes.activate(step, bare, out, shared.used(product.groups))
    else:
        passes.differentiate(step, bare, out, shared.used(product.groups))


def gather_apart(shared: Shared, product: Product, kernel: Kernel, refusal: Reason) -> Product:
    """Unless the kernel's own load is to gather."""
    if product.a in shared.gathered and kernel.gather_in_pass is None:
        reason: Reason = "a pass has gathered those rows already"
    else:
        reason = refusal or kernel.against_gathering(shared.builder, product)
    if not shared.builder.refused(f"gather in {kernel.name}'s load", reason):
        return product
    if kernel.gather_in_pass is not None:
        return kernel.gather_in_pass(shared.builder, product)
    a = _moved(shared, product, partial(shared.gather, routing=product.gather))
    return product._replace(a=a, gather=None, arrived=shared.arrived.get(a))


def _moved(shared: Shared, product: Product, move: Callable[[Value], Value]) -> Value:
    """`a` after a pass that moves its rows. If they stay FP8, their scales go with them."""
    if product.arrived is None:
        return move(product.a)
    arrived = Scaled(*map(move, product.arrived))
    a = shared.builder.empty(arrived.rows.shape, product.a.dtype)
    shared.arrived[a] = arrived
    return a


def column_sums(
    shared: Shared, x: Value, weights: Value | None, groups: Groups[Value], out: Value
) -> Iterator[Product]:
    """Each group's sum of its weighted rows. A bias is the weight of an input that is always 1."""
    if groups.is_dense:
        shared.passes.column_sums(x, weights, out)
        return
    column = shared.builder.empty_aligned((x.shape[0], 1), x.dtype)
    if weights is None:
        shared.builder.run(Tensor.fill_, column, 1)
    else:
        shared.builder.copy(weights.unsqueeze(1), column)
    yield Product(column, x, groups, out.unsqueeze(1), trans_a=True)
