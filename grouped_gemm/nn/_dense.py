"""Dense layers, with the arguments and the parameter names of apex's; and its functions."""

import torch
from torch import Tensor
from torch.types import Device

from grouped_gemm.functional import linear, mlp
from grouped_gemm.nn._parameters import Quantizable, check_counts, describe, parameter, reset_linear


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    return linear(input, weight)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> Tensor:
    return mlp(input, weight1, weight2, up_bias=bias1, down_bias=bias2, activation="gelu_tanh")


class FusedDense(Quantizable):
    """A linear layer: `weight` [out, in] and `bias` [out]."""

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
    """Two linear layers around a tanh GELU: `weight1`, `bias1`, `weight2`, `bias2`."""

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
