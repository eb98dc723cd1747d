"""reserve_sms: a scope in which our products leave some SMs to other kernels."""

import contextlib
import threading
from collections.abc import Iterator

_MOST = 2**16


class _Reserved(threading.local):
    """Unlike torch's own thread-local state, torch.compile can read this."""

    def __init__(self) -> None:
        self.sms = 0


reserved = _Reserved()


@contextlib.contextmanager
def reserve_sms(count: int) -> Iterator[None]:
    """Calls within it leave some of the GPU's processors free, also in their backward pass.

    Other kernels, such as NCCL's, can then run beside the products. No bit of a result changes.

    Args:
        count: how many SMs to leave. An H100 has 132.

    Raises:
        TypeError: if `count` is no integer.
        ValueError: if it is out of range.

    Examples:
        >>> layer = grouped_gemm.nn.MoE(16, 32, num_experts=4, top_k=2)
        >>> with grouped_gemm.reserve_sms(16):
        ...     y = layer(torch.randn(10, 16))
    """
    if type(count) is not int:
        raise TypeError(f"count is {count!r}; expected an integer")
    if not 0 <= count <= _MOST:
        raise ValueError(f"count is {count}; expected 0 to {_MOST}")
    outer, reserved.sms = reserved.sms, count
    try:
        yield
    finally:
        reserved.sms = outer
