"""What each epilogue takes and returns. The checks, the allocation and the docs follow this."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from grouped_gemm.runtime import checks as check


class Epilogue(NamedTuple):
    result: str  # of P = alpha * a @ b + beta * c
    takes: tuple[str, ...] = ()
    returns: tuple[str, ...] = ()


_TABLE = {
    "BIAS": Epilogue("P + bias", ("bias",)),
    "RELU": Epilogue("relu(P)"),
    "RELU_BIAS": Epilogue("relu(P + bias)", ("bias",)),
    "RELU_AUX": Epilogue("relu(P)", (), ("relu_aux",)),
    "RELU_AUX_BIAS": Epilogue("relu(P + bias)", ("bias",), ("relu_aux",)),
    "GELU": Epilogue("gelu(P)"),
    "GELU_BIAS": Epilogue("gelu(P + bias)", ("bias",)),
    "GELU_AUX": Epilogue("gelu(P)", (), ("gelu_aux",)),
    "GELU_AUX_BIAS": Epilogue("gelu(P + bias)", ("bias",), ("gelu_aux",)),
    "DRELU": Epilogue("P * mask(relu_aux)", ("relu_aux",)),
    "DRELU_BGRAD": Epilogue("P * mask(relu_aux)", ("relu_aux",), ("drelu_bgrad",)),
    "DGELU": Epilogue("P * gelu'(gelu_aux)", ("gelu_aux",)),
    "DGELU_BGRAD": Epilogue("P * gelu'(gelu_aux)", ("gelu_aux",), ("dgelu_bgrad",)),
    "BGRADA": Epilogue("P", (), ("bgrada",)),
    "BGRADB": Epilogue("P", (), ("bgradb",)),
}
# For users. torch.compile in 2.6 cannot look into a proxy, so calls read the table itself.
EPILOGUES: Mapping[str, Epilogue] = MappingProxyType(_TABLE)
DEFAULT = "DEFAULT"
_MASK_UNIT = 128  # bits, to which a row of the ReLU's mask is padded


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in _TABLE:
        raise ValueError(f"epilogue is {name!r}; expected one of {', '.join(_TABLE)}")


def find(name: str) -> Epilogue:
    return Epilogue("P") if name == DEFAULT else _TABLE[name]


def is_matrix(name: str) -> bool:
    """Whether this input or output is the library's auxiliary matrix, and not its bias vector."""
    return name.endswith("_aux")


def dimensions(name: str, m: int, n: int) -> list[tuple[str, int]]:
    """Of an epilogue's input or output, for one product."""
    if name == "relu_aux":
        return [("M", m), ("mask bytes", _mask_bytes(n))]
    if name == "gelu_aux":
        return [("M", m), ("N", n)]
    return [("M", m)] if name == "bgrada" else [("N", n)]


def _mask_bytes(n: int) -> int:
    return (n + _MASK_UNIT - 1) // _MASK_UNIT * (_MASK_UNIT // 8)


def unpack_relu_mask(relu_aux: Tensor, n: int) -> Tensor:
    """Turns the bitmask of a "RELU_AUX" epilogue into booleans.

    Args:
        relu_aux: [..., M, 16 * ceil(n / 128)], uint8.
        n: the columns of that product.

    Returns:
        [..., M, n], true where the ReLU passes.

    Examples:
        >>> grouped_gemm.blaslt.unpack_relu_mask(torch.full([1, 16], 5, dtype=torch.uint8), 3)
        tensor([[ True, False,  True]])
    """
    check.tensor("relu_aux", relu_aux, (torch.uint8,))
    leading = [("rows", None)] * (relu_aux.dim() - 1)
    check.shape("relu_aux", relu_aux, [*leading, ("mask bytes", _mask_bytes(n))])
    bits = torch.arange(8, dtype=torch.uint8, device=relu_aux.device)
    return (relu_aux.unsqueeze(-1) >> bits & 1).flatten(-2)[..., :n].bool()
