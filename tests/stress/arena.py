"""Memory in which every tensor lies between guard bands, the package's own temporaries too."""

import contextlib
import math
from unittest import mock

import torch

from grouped_gemm.runtime import private

FILL = 0xFF  # NaN in every float type, and -1 in the integers
_GUARD = 512


class Arena:
    def __init__(self, device, size=None):
        size = size or (2**32 if device == "cuda" else 2**30)  # only there are experts sharded
        self.memory = torch.full((size,), FILL, dtype=torch.uint8, device=device)
        self.used, self.guards = 0, []

    def reset(self):
        self.memory[: self.used + _GUARD].fill_(FILL)
        self.used, self.guards = 0, []

    def take(self, shape, strides, dtype, offset=0):
        """The gaps between its elements hold NaN too."""
        length = (
            offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        )
        start = -(-self.used // _GUARD) * _GUARD + _GUARD
        self.used = start + (length if math.prod(shape) else 0) * dtype.itemsize
        assert self.used + _GUARD <= len(self.memory), "the arena is full"
        self.guards += [start - _GUARD, self.used]
        # Not a view, which would share its version counter with every other tensor here.
        return (
            self.memory[:0]
            .view(dtype)
            .data.set_(
                self.memory.untyped_storage(), start // dtype.itemsize + offset, shape, strides
            )
        )

    def guards_hold(self):
        """A boolean on the device."""
        starts = torch.tensor(self.guards).to(self.memory.device, non_blocking=True)
        return (self.memory.unfold(0, _GUARD, 1)[starts] == FILL).all()

    @contextlib.contextmanager
    def serving_allocations(self):
        def inside(allocate):
            def replacement(*arguments, **options):
                x = allocate(*arguments, **options)
                return (
                    self.take(x.shape, x.stride(), x.dtype) if x.device == self.memory.device else x
                )

            return replacement

        places = [(torch.Tensor, "new_empty"), (torch, "empty_like"), (torch, "empty_strided")]
        places += [(private, "empty_on_gpu")]
        with contextlib.ExitStack() as stack:
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, inside(getattr(owner, name))))
            yield
