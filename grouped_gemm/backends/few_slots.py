"""The whole of moe's forward pass in two launches, for a few slots and no gradient."""

from grouped_gemm.backends import _alignment as alignment
from grouped_gemm.backends import _arguments as arguments
from grouped_gemm.backends import adapters, rules
from grouped_gemm.backends._kernel import Request
from grouped_gemm.runtime.constants import FEW_SLOTS_TOP_K, STRIP
from grouped_gemm.steps import (
    ROWS,
    TOKENS,
    Activation,
    Arguments,
    Builder,
    Layer,
    Quantized,
    Value,
    parts,
)


def refusal(request: Request, layer: Layer, activation: Activation, fp8: bool) -> str | None:
    (x, up, down), builder = layer[:3], request.builder
    if request.forced:
        return f"the back end is {request.forced}"
    if reason := rules.against_16_bit_kernels(request.machine, x.dtype):
        return reason
    if isinstance(layer.up_a, Value) or isinstance(layer.down_a, Value):
        return "they take an adapter only slot by slot"
    if fp8 and not (isinstance(up, Quantized) and isinstance(down, Quantized)):
        return "they cast no weights to FP8"
    if any(map(builder.is_empty, (layer.ids, up, down))):
        return "there is nothing to multiply"
    if layer.ids.shape[1] > FEW_SLOTS_TOP_K:
        return f"they take at most {FEW_SLOTS_TOP_K} slots of a token"
    paired = activation.gated and activation.order != "interleaved"
    if x.padding or down.shape[2] % (STRIP if paired else 8):
        return f"they need H and I in multiples of 8, and a gate's halves in multiples of {STRIP}"
    for weight in (up, down):
        if weight.packing.has_order if isinstance(weight, Quantized) else not weight.is_aligned():
            return "a weight's columns do not lie in order, on 16 bytes"
    return rules.against_few_slots(builder, up, layer.ids.shape[1])


def lower(builder: Builder, layer: Layer, activation: Activation, fp8: bool) -> Value:
    x = alignment.aligned(builder, layer.x)
    ids, weights = map(builder.contiguous, (layer.ids, layer.weights))
    common: Arguments = {"ids": ids, "weights": weights, "casts": fp8}
    hidden = builder.empty((ROWS, layer.down.shape[2]), x.dtype)
    out = builder.empty((TOKENS, x.shape[1]), x.dtype)
    up, down = (
        common | (arguments.of_weight(w) if isinstance(w, Quantized) else {"b": w})
        for w in (layer.up, layer.down)
    )
    up["addend"] = layer.up_a and adapters.by_slot(builder, x, layer.up_a, layer.up_b, None, True)
    builder.launch("few_slots.up", **up, **parts(activation), a=x, bias=layer.up_bias, out=hidden)
    down["addend"] = layer.down_a and adapters.by_slot(
        builder, hidden, layer.down_a, layer.down_b, None, False
    )
    builder.launch("few_slots.down", **down, a=hidden, bias=layer.down_bias, out=out)
    return out
