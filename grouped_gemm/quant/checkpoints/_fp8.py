"""FP8 as DeepSeek, Qwen and vLLM store it, and the reading that all FP8 schemes share."""

import torch

from grouped_gemm.quant.checkpoints._layer import (
    EXPONENTS,
    Config,
    Matrix,
    StoredLinear,
    float4,
    option,
)
from grouped_gemm.quant.formats import FORMATS
from grouped_gemm.runtime import checks as check

# A scale's rows and columns. None stands for all of them.
Block = tuple[int | None, int | None]
TENSOR, CHANNEL = (None, None), (1, None)
_GROUP = 128
# Each of these multiplies, whatever its name says.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "_scale_inv", "_scale")


def read(layer: StoredLinear, config: Config) -> Matrix:
    option(config, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    if getattr(layer.tensors.get(layer.key("weight")), "dtype", None) == torch.int8:
        # DeepSeek-V4's experts, with expert_dtype "fp4".
        return float4(layer, "mxfp4", "weight", next(filter(layer.has, _SCALES), "scale"))
    given = config.get("weight_block_size")
    return float8(layer, TENSOR if given is None else block_of("weight_block_size", given))


def block_of(key: str, given: object) -> Block:
    match given:
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % _GROUP == 0:
            return rows, columns
    raise ValueError(
        f"the checkpoint's {key} is {given!r}; expected [rows, columns], with columns a multiple "
        f"of {_GROUP}"
    )


def float8(layer: StoredLinear, block: Block) -> Matrix:
    """Blocks at the edges are short. Two scales for a tensor are a joined gate's and up's."""
    values = layer.get(
        "" if layer.has("") else "weight", None, None, dtypes=FORMATS["fp8"].value_types
    )
    key = next(filter(layer.has, _SCALES), _SCALES[0] if block[1] else _SCALES[1])
    found = layer.of_any_shape(key, [*check.FLOATS[:3], *EXPONENTS])
    if found.element_size() == 1:
        found = torch.exp2(found.view(torch.uint8) - 127.0)
    (n, k), (rows, columns) = values.shape, block
    if block == TENSOR and found.shape in ((2,), (2, 1)) and n % 2 == 0:
        rows = n // 2
    grid = [-(-n // rows) if rows else 1, -(-k // columns) if columns else 1]
    if [size for size in found.shape if size != 1] != [size for size in grid if size != 1]:
        raise ValueError(
            f"{layer.key(key)} has shape {list(found.shape)}; expected {grid}, by the "
            f"checkpoint's config, for a weight of {[n, k]}"
        )
    scales = found.float().reshape(grid).repeat_interleave(rows or n, 0)[:n]
    if columns:
        scales = scales.repeat_interleave(columns // _GROUP, 1)[:, : -(-k // _GROUP)]
    return Matrix(values, scales, None, None, "fp8", columns and _GROUP)
