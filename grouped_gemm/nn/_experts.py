from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.functional import (
    Activation,
    ActivationLike,
    Adapters,
    adapted_moe,
    factors_of,
    mlp,
    moe,
    resolve,
)
from grouped_gemm.nn._parameters import (
    Quantizable,
    check_counts,
    checked_precision,
    describe,
    parameter,
    reset_linear,
)
from grouped_gemm.steps import Layer


class _Mlps(Quantizable):
    """The parameters of one MLP, or of a stack of them."""

    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        stack: tuple[int, ...],
        hidden: int,
        intermediate: int,
        *,
        activation: ActivationLike,
        gated: bool | None,
        bias: bool,
        precision: str | None,
        backend: str | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.hidden = hidden
        self.intermediate = intermediate
        self.precision = checked_precision(precision)
        self.backend = backend
        self.activation = resolve(activation)
        if gated is None and isinstance(self.activation, Activation):
            gated = self.activation.gated
        if type(self.activation) is Activation and gated != self.activation.gated:
            raise ValueError(f"gated is {gated}; expected {not gated} for {activation}")

        def add(name: str, outputs: int, inputs: int) -> None:
            weight = parameter(*stack, outputs, inputs, device=device, dtype=dtype)
            offset = parameter(*stack, outputs, device=device, dtype=dtype) if bias else None
            self.register_parameter(name, weight)
            self.register_parameter(f"{name}_bias", offset)

        self._up_name = "gate_up_proj" if gated else "up_proj"
        add(self._up_name, 2 * intermediate if gated else intermediate, hidden)
        add("down_proj", hidden, intermediate)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(*self._projection(self._up_name))
        reset_linear(*self._projection("down_proj"))

    def _arguments(self) -> dict[str, Any]:
        """Those that mlp and moe share."""
        up, up_bias = self._projection(self._up_name)
        down, down_bias = self._projection("down_proj")
        return {
            "up": up,
            "down": down,
            "up_bias": up_bias,
            "down_bias": down_bias,
            "activation": self.activation,
            "precision": self.precision,
            "backend": self.backend,
        }

    def _projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, name), getattr(self, f"{name}_bias")

    def _weight_names(self) -> tuple[str, ...]:
        return self._up_name, "down_proj"


class Experts(_Mlps):
    """The experts' MLPs, with transformers' parameter names and shapes.

    `gate_up_proj` is [E, 2I, H] (`up_proj` [E, I, H] if there is no gate) and `down_proj` is [E, H,
    I]. With `bias`, each has a twin whose name ends in `_bias`.

    Args:
        hidden: H, the width of a token.
        intermediate: I, the width of an expert.
        num_experts: E.
        activation: a name such as "swiglu" or "gelu", an `Activation`, or a callable.
        gated: whether a callable activation halves the width. A named one says so itself.
        bias: gives both of each expert's products a bias.
        precision: "fp8" multiplies in FP8, on a GPU that can.
        backend: "hopper", "grouped_mm", "cutlass", "blaslt" or "torch" forces that back end, for
            the backward pass too. By default the fastest one runs.
        device: of the parameters.
        dtype: of the parameters.

    Raises:
        ValueError: if a size or an option is out of range.

    Examples:
        >>> experts = grouped_gemm.nn.Experts(16, 32, num_experts=4)
        >>> weights, ids = torch.randn(10, 4).softmax(-1).topk(2)
        >>> experts(torch.randn(10, 16), ids, weights).shape
        torch.Size([10, 16])
    """

    sharding: Any = None  # which shard_experts sets

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        activation: ActivationLike = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        precision: str | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_counts(hidden=hidden, intermediate=intermediate, num_experts=num_experts)
        options: Any = {"activation": activation, "gated": gated, "bias": bias}
        options |= {"precision": precision, "backend": backend, "device": device, "dtype": dtype}
        super().__init__((num_experts,), hidden, intermediate, **options)
        self.num_experts = num_experts

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """Calls `moe` with these weights.

        Args:
            x: the tokens, [..., H].
            expert_ids: [..., top_k], int32 or int64. An id of -1 or E drops that choice, which then
                adds nothing and gets no gradient. A token may name one expert twice.
            expert_weights: [..., top_k], in fp32, fp64 or `x`'s type.
            adapters: LoRA's factors, which our peft integration passes. Leave it out.

        Returns:
            [..., H].
        """
        if adapters is None and self.sharding is None:
            return moe(x, expert_ids, expert_weights, **self._arguments())
        names, adapters = self._weight_names(), adapters or {}
        (up, up_bias), (down, down_bias) = map(self._projection, names)
        stacks, run = [up, down, up_bias, down_bias], adapted_moe
        if self.sharding is not None:
            stacks, run = [self.sharding.local(each) for each in stacks], self.sharding.moe
        factors, scales = factors_of(adapters, names)
        layer = Layer(*(x, *stacks, expert_weights, *factors, expert_ids))
        return run(layer, self.activation, self.precision, self.backend, adapter_scales=scales)

    def extra_repr(self) -> str:
        names = "hidden", "intermediate", "num_experts", "activation"
        return describe(self, *names, bias=self.down_proj_bias)


class SharedExperts(_Mlps):
    """One MLP that every token passes through. Its parameters are as those of Experts, less E."""

    def __init__(self, hidden: int, intermediate: int, **options: Any) -> None:
        check_counts(shared_intermediate=intermediate)
        super().__init__((), hidden, intermediate, **options)

    def forward(self, x: Tensor, row_weights: Tensor | None = None) -> Tensor:
        return mlp(x, row_weights=row_weights, **self._arguments())

    def extra_repr(self) -> str:
        return describe(self, "hidden", "intermediate", "activation", bias=self.down_proj_bias)
