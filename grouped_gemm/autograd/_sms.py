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
    """Calls within it leave that many SMs free, also in their backward pass. No bit changes."""
    if type(count) is not int:
        raise TypeError(f"count is {count!r}; expected an integer")
    if not 0 <= count <= _MOST:
        raise ValueError(f"count is {count}; expected 0 to {_MOST}")
    outer, reserved.sms = reserved.sms, count
    try:
        yield
    finally:
        reserved.sms = outer
