"""AWQ's GEMM packing."""

from torch import Tensor

from grouped_gemm.quant.checkpoints import _dynamic as dynamic
from grouped_gemm.quant.checkpoints._layer import (
    Config,
    Matrix,
    StoredLinear,
    count_groups,
    fields,
    group_size_of,
    option,
)
from grouped_gemm.runtime import checks as check

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's columns 0 to 7


def read(layer: StoredLinear, config: Config) -> Matrix:
    config = dynamic.for_layer(layer, config)
    option(config, "bits", [4], 4)
    option(config, "version" if config.get("version") else "format", ["gemm"], "gemm")
    if config.get("backend") == "llm-awq":  # which packs in its own way
        option(config, "backend", ["autoawq"], None)
    group_size = group_size_of(config, 128)

    def columns(words: Tensor) -> Tensor:
        return fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

    values = columns(layer.get("qweight", None, None))
    n, groups = len(values), count_groups(values.shape[1], group_size)
    scales = layer.get("scales", groups, n, dtypes=check.FLOATS[:3])
    zeros = columns(layer.get("qzeros", groups, n // 8))
    if config.get("zero_point") is False and (zeros != 8).any():
        raise layer.disagreement("no zero_point", "qzeros are not in the middle")
    return Matrix(values, scales.T, zeros, None, "int4", group_size)
