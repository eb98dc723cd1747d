"""gpt-oss's MXFP4, which holds a layer's experts in one stack."""

import torch

from grouped_gemm.quant.checkpoints._layer import Config, Matrix, StoredLinear, fields


def read(layer: StoredLinear, config: Config) -> Matrix:
    blocks = layer.get("_blocks", None, None, 16, dtypes=[torch.uint8])
    scales = layer.get("_scales", *blocks.shape[:2], dtypes=[torch.uint8])
    return Matrix(fields(blocks.flatten(1), 4), scales, None, None, "mxfp4", 32)
