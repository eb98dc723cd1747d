"""quack's variable-length GEMM as a contender of the GEMM suite, written against quack 0.6.5."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grouped_gemm.bench.timing import BRIEF, race

# Its own autotuner takes far longer. Each is the tile, ping-pong, and the cluster's rows.
_CONFIGS = [
    (*tile, cluster_m)
    for tile in ((128, 192, True), (192, 128, True), (128, 256, False), (256, 192, False))
    for cluster_m in (1, 2)
]


def runs_on(device: torch.device) -> bool:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and importlib.util.find_spec("quack") is not None


def tuned(a: Tensor, b: Tensor, sizes: Tensor) -> Callable[[], Tensor]:
    """The product of a gemm_suite.Case, in the fastest of a few configurations."""
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_tuned

    def product(config: Any) -> Tensor:
        starts = F.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))
        if b.dim() == 2:
            out = a.new_empty(len(sizes), a.shape[1], b.shape[1])
            gemm_tuned.fn(a.mT, b, out, cu_seqlens_k=starts, config=config)
        else:
            out = a.new_empty(len(a), b.shape[2])
            gemm_tuned.fn(a, b, out, cu_seqlens_m=starts, config=config)
        return out

    calls = {}
    try:
        for m, n, pingpong, rows in _CONFIGS:
            cluster = {"cluster_m": rows, "cluster_n": 2 // rows, "is_dynamic_persistent": False}
            config = GemmConfig(tile_m=m, tile_n=n, pingpong=pingpong, **cluster)
            calls[str(config)] = partial(product, config)
            product(config)  # compiles it
    except Exception as error:  # its checks and its compiler raise many types
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
    seconds = race(calls, BRIEF, a.device)
    return calls[min(seconds, key=seconds.__getitem__)]
