import torch
from torch import Tensor, nn
from torch.types import Device

from grouped_gemm.functional import ActivationLike, Aux, auxiliary
from grouped_gemm.nn._experts import Experts
from grouped_gemm.nn._router import Router


class MoE(nn.Module):
    """A mixture-of-experts layer: `gate`, a Router, and `experts`, whose options it passes on.

    `gate` may be replaced by any module that returns a Routing.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        score: str = "softmax",
        renormalize: bool = True,
        selection_bias: bool = False,
        precision: str | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate: nn.Module = Router(
            hidden,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            selection_bias=selection_bias,
            device=device,
            dtype=dtype,
        )
        self.experts = Experts(
            hidden,
            intermediate,
            num_experts,
            activation=activation,
            gated=gated,
            bias=bias,
            precision=precision,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor, *, return_aux: bool = False) -> Tensor | tuple[Tensor, Aux]:
        """x [..., H] -> [..., H], and with return_aux the losses and the load."""
        routing = self.gate(x)
        y = self.experts(x, routing.expert_ids, routing.expert_weights)
        return (y, auxiliary(routing)) if return_aux else y
