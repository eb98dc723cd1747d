"""torchtitan's routed experts on ours: --override grouped_gemm.integrations.torchtitan.experts."""

from dataclasses import dataclass
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.moe.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)

from grouped_gemm.functional import Activation, ActivationLike, mlp, moe
from grouped_gemm.runtime import checks as check

__all__ = ["Experts", "experts"]
# Any other, such as LoRA's or MXFP8's, computes more than its weight and bias say.
_LINEARS = (
    "torchtitan.models.common.linear.linear.GroupedLinear",
    "torchtitan.models.gpt_oss.moe.GptOssGroupedLinear",
)
_REGION = "grouped_mm"


class Experts(RoutedExperts):
    """With the same parameters, and so the same checkpoints."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        precision: str | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        check.precision(config.precision, {})
        self.precision = config.precision
        self._check_linears()

    def _check_linears(self) -> None:
        for name, kind in (("w13", type(self.w13)), ("w2", type(self.w2))):
            if f"{kind.__module__}.{kind.__qualname__}" not in _LINEARS:
                raise ValueError(
                    f"{name} is a {kind.__name__}, which grouped_gemm would bypass; expected a "
                    "plain GroupedLinear, without LoRA or a quantisation of torchtitan's"
                )

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        self._check_linears()  # which may have been replaced since
        if self._is_local() and self.output_postprocess is None:
            return self._region(self._routed, x_TD, topk_expert_ids_TK, topk_scores_TK)
        rows, sizes, metadata = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        with maybe_set_sparse_mesh():
            y = self._region(self._sorted, rows, sizes)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(y)
                y = self.output_postprocess(y)
        return self.token_dispatcher.combine(y, metadata, x_TD)

    def _is_local(self) -> bool:
        dispatcher = self.token_dispatcher
        if type(dispatcher) is AllToAllTokenDispatcher:
            return dispatcher.ep_mesh is None
        return type(dispatcher) is LocalTokenDispatcher

    def _region(self, function: Any, *inputs: Tensor) -> Tensor:
        """Both products are one region, which is saved if either of theirs would be."""
        up, down = (part.remat_should_recompute(_REGION) for part in (self.w13, self.w2))
        region = remat.region(function, self.w2.remat_region_name(_REGION), recompute=up and down)
        y = region(*inputs, recompute=up and not down)
        if self._is_local():
            remat.recompute_needs_tensor(y)
        return y

    def _routed(self, x: Tensor, ids: Tensor, scores: Tensor, recompute: bool) -> Tensor:
        y = moe(x.bfloat16(), ids, scores.float(), **self._arguments(), recompute=recompute)
        return y.type_as(x)

    def _sorted(self, x: Tensor, sizes: Tensor, recompute: bool) -> Tensor:
        y = mlp(x.bfloat16(), batch_sizes=sizes, **self._arguments(), recompute=recompute)
        return y.type_as(x)

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"activation": self._activation(), "precision": self.precision}
        for name, linear in (("up", self.w13), ("down", self.w2)):
            arguments[name] = linear.weight.flatten(1, -2).bfloat16()
            if hasattr(linear, "bias"):
                arguments[f"{name}_bias"] = linear.bias.flatten(1).bfloat16()
        return arguments

    def _activation(self) -> ActivationLike:
        theirs = self.activation_fn
        if type(theirs) is SwiGLU:
            return "swiglu"
        if type(theirs) is ClampedSwiGLU:
            return Activation("swiglu", alpha=theirs.alpha, limit=theirs.limit, up_offset=1)
        return lambda pre: theirs(pre.unflatten(-1, (2, -1)))


@override(target=RoutedExperts.Config, exact=True, description="Routed experts on grouped_gemm")
def experts(config: RoutedExperts.Config, precision: str | None = None) -> Experts.Config:
    return derive(config, Experts.Config, precision=precision)
