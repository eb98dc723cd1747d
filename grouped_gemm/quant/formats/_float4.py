"""What the formats of four-bit floats (e2m1) share: a sign in bit 3, over eight magnitudes."""

import torch
from torch import Tensor

from grouped_gemm.quant.formats._format import Format

LARGEST = 6
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, LARGEST)


class Float4(Format):
    bits, fp8_room = 4, 64
    value_types = (torch.uint8,)

    def decode(self, values: Tensor) -> Tensor:
        table = [*_MAGNITUDES, *(-float(x) for x in _MAGNITUDES)]
        return torch.tensor(table, dtype=torch.float32, device=values.device)[values.int() & 15]

    def encode(self, groups: Tensor, scales: Tensor) -> Tensor:
        """The nearest. Levels lie 0.5 apart up to 2, then 1 apart up to 4, and then 2."""
        x = groups.abs().div_(torch.where(scales > 0, scales, 1))
        codes = torch.minimum(torch.minimum(2 * x, x + 2), x / 2 + 4).round_().clamp_(max=7)
        return codes.add_(groups < 0, alpha=8)

    def error(self, groups: Tensor, scales: Tensor) -> Tensor:
        divisors = torch.where(scales > 0, scales, 1)
        missed = self.decode(self.encode(groups, scales)).sub_(groups / divisors)
        return torch.linalg.vector_norm(missed, dim=-1, keepdim=True) * divisors
