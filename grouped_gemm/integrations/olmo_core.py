"""OLMo-core's dropless experts on ours."""

from typing import Any, TypeVar

import torch
from olmo_core.distributed.utils import get_local_tensor
from olmo_core.nn.moe.mlp import DroplessMoEMLP
from olmo_core.nn.moe.v2.ep_config import ExpertParallelPath
from olmo_core.nn.moe.v2.routed_experts import ExpertActivation, RoutedExperts
from torch import Tensor, nn

from grouped_gemm.functional import Activation, mlp
from grouped_gemm.runtime import checks as check

__all__ = ["use_grouped_gemm"]
M = TypeVar("M", bound=nn.Module)


def use_grouped_gemm(model: M, *, precision: str | None = None) -> M:
    """Puts an OLMo-core model's routed experts on `mlp`, in place.

    Args:
        model: before it is parallelised. Its parameters stay as they are.
        precision: "fp8" multiplies in FP8, by our recipe.

    Returns:
        The model.
    """
    check.precision(precision, {})
    found: dict[str, Any] = {
        name: x for name, x in model.named_modules() if isinstance(x, tuple(_OURS))
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no dropless experts; expected a RoutedExperts or a "
            "DroplessMoEMLP in it"
        )
    for name, module in found.items():  # all are checked before any is changed
        _check(name or "model", module)
    for name, block in model.named_modules():
        if getattr(getattr(block, "ep", None), "path", None) == ExpertParallelPath.rowwise_wave:
            raise ValueError(
                f"{name or 'model'} has the expert-parallel path rowwise_wave, which multiplies by "
                "the experts' weights itself; expected another, such as rowwise_nvshmem"
            )
    for module in found.values():
        module.__class__ = _OURS.get(type(module), type(module))
        module.precision = precision
    return model


def _check(name: str, module: Any) -> None:
    if type(module) not in (*_OURS, *_OURS.values()):
        raise ValueError(
            f"{name} is a {type(module).__name__}; expected OLMo-core's own class, not yet wrapped"
        )
    _check_options(name, module)


def _check_options(name: str, module: Any) -> None:
    if getattr(getattr(module, "rowwise_fp8", None), "enabled", False):
        raise ValueError(f"{name} has rowwise_fp8; expected none, or precision='fp8' in its place")
    if getattr(module, "_profile_rounded_wgrad", False):
        raise ValueError(
            "OLMO_PROFILE_ROUNDED_WGRAD is set; expected it off, since ours is not rounded so"
        )


class GroupedGemmRoutedExperts(RoutedExperts):
    precision: str | None

    def forward(
        self,
        x: Tensor,
        batch_size_per_expert: Tensor,
        *,
        down_proj_out: Tensor | None = None,
        up_proj_input_grad_out: Tensor | None = None,
        row_weights: Tensor | None = None,
        use_rowwise_fp8: bool = False,  # these three do nothing without a rowwise_fp8
        rowwise_fp8_input_q: Tensor | None = None,
        rowwise_fp8_input_scales: Tensor | None = None,
    ) -> Tensor:
        _check_options("RoutedExperts", self)  # its block may have set them since
        if row_weights is not None and self.b_down is not None:
            raise ValueError("row_weights is given with biases; expected what OLMo-core allows")
        return mlp(
            x,
            self.w_up_gate,
            self.w_down.mT,
            batch_size_per_expert,
            up_bias=self.b_up_gate,
            down_bias=self.b_down,
            activation=self._activation(),
            row_weights=None if row_weights is None else row_weights.reshape(-1).float(),
            out=down_proj_out,
            input_grad_out=up_proj_input_grad_out,
            precision=self.precision,
        )

    def _activation(self) -> Activation:
        if self.activation == ExpertActivation.swiglu:
            return Activation("swiglu", order="up_first")
        if self.activation == ExpertActivation.gpt_oss_swiglu:
            alpha, limit = self.activation_alpha, self.activation_limit
            return Activation("swiglu", order="interleaved", alpha=alpha, limit=limit, up_offset=1)
        return Activation(self.activation.value)


class GroupedGemmDroplessMoEMLP(DroplessMoEMLP):
    precision: str | None

    def forward(self, x: Tensor, batch_size_per_expert: Tensor) -> Tensor:
        """In bf16, as OLMo-core's own is."""
        shape = self.num_experts, self.hidden_size, self.d_model
        gate, up, down = (
            get_local_tensor(weight.view(shape)).bfloat16()
            for weight in (self.w1, self.w3, self.w2)
        )
        both = torch.cat([gate, up], 1)
        return mlp(x.bfloat16(), both, down.mT, batch_size_per_expert, precision=self.precision)


_OURS: dict[type, type] = {
    RoutedExperts: GroupedGemmRoutedExperts,
    DroplessMoEMLP: GroupedGemmDroplessMoEMLP,
}
