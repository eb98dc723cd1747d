"""NVIDIA ModelOpt's NVFP4 and FP8."""

from grouped_gemm.quant.checkpoints._fp8 import CHANNEL, TENSOR, Block, float8
from grouped_gemm.quant.checkpoints._layer import (
    Config,
    Matrix,
    StoredLinear,
    float4,
    option,
    section,
)

_FP8: dict[str, Block] = {
    "fp8": TENSOR,
    "fp8_per_channel_per_token": CHANNEL,
    "fp8_pb_wo": (128, 128),
}


def read(layer: StoredLinear, config: Config) -> Matrix:
    config = {**config, **section(config, "quantization")}  # as hf_quant_config.json has it
    config |= _own_entry(layer, config)
    algorithm = option(config, "quant_algo", ["nvfp4", "w4a16_nvfp4", *_FP8], None)
    if layer.has("pre_quant_scale"):
        raise layer.disagreement(f"plain {algorithm.upper()}", "pre_quant_scale is for AWQ")
    if algorithm in _FP8:
        return float8(layer, _FP8[algorithm])
    option(config, "group_size", [16], 16)
    matrix = float4(layer, "nvfp4", "weight", "weight_scale")
    return matrix._replace(global_scale=layer.global_scale("weight_scale_2", len(matrix.values)))


def _own_entry(layer: StoredLinear, config: Config) -> Config:
    """Under MIXED_PRECISION. It may be that of a parent, such as all of a layer's experts."""
    entries = section(config, "quantized_layers")
    for name in layer.names:
        while name and name not in entries:
            name = name.rpartition(".")[0]
        if name:
            return section(entries, name)
    if str(config.get("quant_algo")).lower() == "mixed_precision":
        raise layer.excluded("quantized_layers")
    return {}
