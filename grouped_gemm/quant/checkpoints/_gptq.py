"""GPTQ, as GPTQModel and AutoGPTQ pack it."""

from grouped_gemm.quant.checkpoints import _dynamic as dynamic
from grouped_gemm.quant.checkpoints._layer import (
    INTEGER_BITS,
    Config,
    Matrix,
    StoredLinear,
    count_groups,
    fields,
    group_size_of,
    option,
)
from grouped_gemm.runtime import checks as check


def read(layer: StoredLinear, config: Config) -> Matrix:
    config = dynamic.for_layer(layer, config)
    bits, group_size = (
        int(option(config, "bits", INTEGER_BITS, None)),
        group_size_of(config, 128),
    )
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = option(config, key, ["gptq", "gptq_v2"], "gptq")
    for unsupported in ("is_marlin_format", "rotation"):
        option(config, unsupported, [False], False)
    values = fields(layer.get("qweight", None, None).T, bits)
    needs_index = config.get("desc_act") or layer.has("g_idx")
    index = layer.get("g_idx", values.shape[1], dtypes=check.INTEGERS) if needs_index else None
    n, groups = len(values), count_groups(values.shape[1], group_size)
    zeros = layer.get("qzeros", groups, -(-n * bits // 32))
    # Some writers store the middle as it is, and name no format.
    unsaid = config.get("sym") and config.get(key) is None
    if version == "gptq" and not (unsaid and (fields(zeros, bits)[:, :n] == 2 ** (bits - 1)).all()):
        # It holds zero - 1. GPTQModel subtracts from whole words, so a zero of 0 has borrowed.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    scales = layer.get("scales", groups, n, dtypes=check.FLOATS[:3])
    zeros = fields(zeros, bits)[:, :n].T
    if config.get("sym") and (zeros != 2 ** (bits - 1)).any():
        raise layer.disagreement(f"sym, in format {version}", "qzeros are not in the middle")
    return Matrix(values, scales.T, zeros, index, f"int{bits}", group_size)
