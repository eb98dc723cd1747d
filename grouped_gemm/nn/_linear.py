import torch
from torch import Tensor
from torch.types import Device

from grouped_gemm.functional import gmm
from grouped_gemm.nn._parameters import (
    Quantizable,
    check_counts,
    checked_precision,
    describe,
    parameter,
    reset_linear,
)


class GroupedLinear(Quantizable):
    """One `nn.Linear` for each expert, on sorted rows: `weight` [E, N, K] and `bias` [E, N].

    Args:
        in_features: K.
        out_features: N.
        num_experts: E.
        bias: whether there is one.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.
        device: of the parameters.
        dtype: of the parameters.

    Examples:
        >>> layer = grouped_gemm.nn.GroupedLinear(16, 32, num_experts=3)
        >>> layer(torch.randn(10, 16), torch.tensor([7, 0, 3])).shape
        torch.Size([10, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_experts: int,
        bias: bool = True,
        *,
        precision: str | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_features=in_features, out_features=out_features, num_experts=num_experts)
        self.in_features = in_features
        self.out_features = out_features
        self.num_experts = num_experts
        self.precision = checked_precision(precision)
        self.backend = backend
        self.weight = parameter(num_experts, out_features, in_features, device=device, dtype=dtype)
        self.bias = (
            parameter(num_experts, out_features, device=device, dtype=dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight, self.bias)

    def forward(
        self,
        x: Tensor,
        batch_sizes: Tensor,
        *,
        starts: Tensor | None = None,
        zero_unused: bool = True,
    ) -> Tensor:
        """Calls `gmm` with this weight.

        Args:
            x: [M, K] sorted by expert, or [E, capacity, K].
            batch_sizes: [E] rows for each expert.
            starts: [E] integers on the device of `batch_sizes`: each group's first row. Rows in the
                gaps are unused, and may hold anything.
            zero_unused: False leaves the unused rows of the result and of gradients unwritten.

        Returns:
            A row of N for each of `x`'s.
        """
        return gmm(
            x,
            self.weight,
            batch_sizes,
            trans_b=True,
            starts=starts,
            zero_unused=zero_unused,
            bias=self.bias,
            precision=self.precision,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return describe(self, "in_features", "out_features", "num_experts", bias=self.bias)
