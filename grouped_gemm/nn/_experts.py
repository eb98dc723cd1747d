import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.functional import Activation, ActivationLike, moe, resolve
from grouped_gemm.nn._parameters import (
    Layer,
    check_counts,
    checked_precision,
    describe,
    parameter,
    reset_linear,
)


class Experts(Layer):
    """The experts' MLPs, with transformers' parameter names and shapes.

    `gate_up_proj` is [E, 2I, H] (`up_proj` [E, I, H] if there is no gate) and `down_proj` is
    [E, H, I]. With `bias`, each has a twin whose name ends in `_bias`.

    Args:
        gated: whether a callable activation halves the width. A named one says so itself.
    """

    down_proj_bias: nn.Parameter | None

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
        super().__init__()
        check_counts(hidden=hidden, intermediate=intermediate, num_experts=num_experts)
        self.hidden = hidden
        self.intermediate = intermediate
        self.num_experts = num_experts
        self.precision = checked_precision(precision)
        self.backend = backend
        self.activation = resolve(activation)
        if isinstance(self.activation, Activation):
            if gated not in (None, self.activation.gated):
                raise ValueError(f"gated is {gated}; expected {not gated} for {activation}")
            gated = self.activation.gated

        def add(name: str, outputs: int, inputs: int) -> None:
            weight = parameter(num_experts, outputs, inputs, device=device, dtype=dtype)
            offset = parameter(num_experts, outputs, device=device, dtype=dtype) if bias else None
            self.register_parameter(name, weight)
            self.register_parameter(f"{name}_bias", offset)

        self._up_name = "gate_up_proj" if gated else "up_proj"
        add(self._up_name, 2 * intermediate if gated else intermediate, hidden)
        add("down_proj", hidden, intermediate)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(*self._projection(self._up_name))
        reset_linear(*self._projection("down_proj"))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        up, up_bias = self._projection(self._up_name)
        down, down_bias = self._projection("down_proj")
        return moe(
            x,
            expert_ids,
            expert_weights,
            up,
            down,
            up_bias=up_bias,
            down_bias=down_bias,
            activation=self.activation,
            precision=self.precision,
            backend=self.backend,
        )

    def _projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._fetch(name), getattr(self, f"{name}_bias")

    def _weight_names(self) -> tuple[str, ...]:
        return self._up_name, "down_proj"

    def extra_repr(self) -> str:
        names = "hidden", "intermediate", "num_experts", "activation"
        return describe(self, *names, bias=self.down_proj_bias)
