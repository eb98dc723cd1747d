"""What several launchers take, as csrc/grouped_gemm/runtime/arguments.hpp reads it."""

from grouped_gemm.quant.formats import BY_CODE
from grouped_gemm.steps import Activate, Arguments, Differentiate, Product, Quantized, parts


def of_product(product: Product) -> Arguments:
    names = "a", "out", "bias", "trans_a", "accumulate"
    arguments = {name: getattr(product, name) for name in names} | {"sizes": product.groups.sizes}
    spares = not (product.groups.zero_unused or product.trans_a)
    arguments |= {"spans": product.groups.spans, "spares_unused": spares}
    arguments |= of_weight(product.b) if isinstance(product.b, Quantized) else {"b": product.b}
    if product.gather is not None:
        arguments |= {"slots": product.gather.slots, "top_k": product.gather.rows.shape[1]}
    if product.adapter is not None:
        arguments |= dict(zip(("projected", "factor"), product.adapter, strict=True))
    if product.ending is not None:
        arguments |= product.ending._asdict()
    return arguments if product.epilogue is None else arguments | of_epilogue(product.epilogue)


def of_epilogue(step: Activate | Differentiate) -> Arguments:
    arguments = step._asdict()
    return parts(arguments.pop("activation")) | arguments


def of_weight(weight: Quantized) -> Arguments:
    values, scales, zeros, _ = weight.parts
    for part in (values, scales, zeros):
        if part is not None and not (part.is_contiguous and part.starts_aligned):
            raise ValueError(
                "the QuantizedWeight has a buffer that is strided or does not start on 16 bytes; "
                "expected its own, or clones"
            )
    packing = weight.packing
    return {
        "values": values,
        "scales": scales,
        "zeros": zeros,
        "features": packing.n,
        "depth": packing.k,
        "format": BY_CODE[packing.code].name,
        "group_shift": (packing.group_size or 2**30).bit_length() - 1,
    }
