"""NVIDIA ModelOpt's NVFP4."""

from grouped_gemm.quant.checkpoints._layer import Config, Layer, Matrix, float4, option, section


def read(layer: Layer, config: Config) -> Matrix:
    config = {**config, **section(config, "quantization")}  # as hf_quant_config.json has it
    config |= section(section(config, "quantized_layers"), layer.name)
    option(config, "quant_algo", ["nvfp4", "w4a16_nvfp4"], None)
    option(config, "group_size", [16], 16)
    if layer.has("pre_quant_scale"):
        raise layer.disagreement("plain NVFP4", "pre_quant_scale is for AWQ")
    matrix = float4(layer, "nvfp4", "weight", "weight_scale")
    return matrix._replace(global_scale=layer.global_scale("weight_scale_2", len(matrix.values)))
