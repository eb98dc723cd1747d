"""Dense layers, with the arguments and the parameter names of apex's; and its functions."""

import torch
from torch import Tensor
from torch.types import Device

from grouped_gemm.functional import linear, mlp
from grouped_gemm.nn._parameters import Quantizable, check_counts, describe, parameter, reset_linear


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """apex's name for `linear` with a bias.

    Args:
        input: [..., K].
        weight: [N, K].
        bias: [N].

    Returns:
        [..., N].

    Examples:
        >>> x, weight = torch.randn(5, 16), torch.randn(32, 16)
        >>> y = grouped_gemm.nn.fused_dense_function(x, weight, torch.zeros(32))
    """
    return linear(input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """apex's name for `linear` without a bias.

    Args:
        input: [..., K].
        weight: [N, K].

    Returns:
        [..., N].

    Examples:
        >>> y = grouped_gemm.nn.dense_no_bias_function(torch.randn(5, 16), torch.randn(32, 16))
    """
    return linear(input, weight)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> Tensor:
    """apex's name for a dense `mlp` with the tanh GELU.

    Args:
        input: [..., K].
        weight1: [I, K].
        bias1: [I].
        weight2: [N, I].
        bias2: [N].

    Returns:
        [..., N].

    Examples:
        >>> x, weight, bias = torch.randn(5, 16), torch.randn(16, 16), torch.zeros(16)
        >>> y = grouped_gemm.nn.fused_dense_gelu_dense_function(x, weight, bias, weight, bias)
    """
    return mlp(input, weight1, weight2, up_bias=bias1, down_bias=bias2, activation="gelu_tanh")


class FusedDense(Quantizable):
    """apex's linear layer, from [..., K] to [..., N]: `weight` [N, K] and `bias` [N].

    Args:
        in_features: K.
        out_features: N.
        bias: whether there is one.
        backend: forces a back end, as for `linear`.
        device: of the parameters.
        dtype: of the parameters.

    Examples:
        >>> grouped_gemm.nn.FusedDense(16, 32)(torch.randn(10, 16)).shape
        torch.Size([10, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_features=in_features, out_features=out_features)
        self.in_features = in_features
        self.out_features = out_features
        self.backend = backend
        self.weight = parameter(out_features, in_features, device=device, dtype=dtype)
        self.bias = parameter(out_features, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        return describe(self, "in_features", "out_features", bias=self.bias)


class FusedDenseGeluDense(Quantizable):
    """apex's two linear layers around a tanh GELU: `weight1`, `bias1`, `weight2` and `bias2`.

    Args:
        in_features: the input's width.
        intermediate_features: the GELU's width.
        out_features: the result's width.
        bias: whether both layers have one.
        backend: forces a back end, as for `linear`.
        device: of the parameters.
        dtype: of the parameters.

    Examples:
        >>> grouped_gemm.nn.FusedDenseGeluDense(16, 64, 16)(torch.randn(10, 16)).shape
        torch.Size([10, 16])
    """

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(
            in_features=in_features,
            intermediate_features=intermediate_features,
            out_features=out_features,
        )
        self.in_features = in_features
        self.intermediate_features = intermediate_features
        self.out_features = out_features
        self.backend = backend
        self.weight1 = parameter(intermediate_features, in_features, device=device, dtype=dtype)
        self.bias1 = parameter(intermediate_features, device=device, dtype=dtype) if bias else None
        self.weight2 = parameter(out_features, intermediate_features, device=device, dtype=dtype)
        self.bias2 = parameter(out_features, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight1, self.bias1)
        reset_linear(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return mlp(
            input,
            self.weight1,
            self.weight2,
            up_bias=self.bias1,
            down_bias=self.bias2,
            activation="gelu_tanh",
            backend=self.backend,
        )

    def _weight_names(self) -> tuple[str, ...]:
        return "weight1", "weight2"

    def extra_repr(self) -> str:
        return describe(
            self, "in_features", "intermediate_features", "out_features", bias=self.bias1
        )
