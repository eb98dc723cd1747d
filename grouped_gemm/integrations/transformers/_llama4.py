"""Llama 4, whose experts are outside transformers' interface: each gets every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate
from transformers.models.llama4 import modeling_llama4 as theirs

from grouped_gemm.integrations.transformers._config import NAME
from grouped_gemm.integrations.transformers._experts import unknown_parts, warn_of


class Llama4TextExperts(theirs.Llama4TextExperts):
    """Without ids it is called as transformers' is, which knows that class by this name."""

    has_gate = is_transposed = is_concatenated = True
    has_bias = False
    _apply_gate = _default_apply_gate

    def forward(self, hidden_states: Tensor, *routing: Tensor, **options: Any) -> Tensor:
        if not routing:
            return super().forward(hidden_states)
        return ALL_EXPERTS_FUNCTIONS[NAME](self, hidden_states, *routing, **options)


class Llama4TextMoe(theirs.Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        experts: Any = self.experts
        while hasattr(experts, "base_layer"):  # peft's wrappers
            experts = experts.base_layer
        if type(experts) is not Llama4TextExperts or experts.config._experts_implementation != NAME:
            return super().forward(hidden_states)
        if unknown := unknown_parts(experts):
            warn_of(experts, unknown)
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        scores, ids = scores.topk(self.top_k)
        # A score scales the expert's input, so each slot goes through as a token of its own.
        slots, ids = (x.unsqueeze(1) * scores.unsqueeze(2)).flatten(0, 1), ids.reshape(-1, 1)
        y = self.experts(slots, ids, torch.ones_like(ids, dtype=torch.float32))
        y = y if self.top_k == 1 else y.unflatten(0, (-1, self.top_k)).sum(1)
        return self.shared_expert(x) + y, logits


def adopt(block: Any) -> None:
    for experts in block.experts.modules():
        if type(experts) is theirs.Llama4TextExperts:
            experts.__class__, block.__class__ = Llama4TextExperts, Llama4TextMoe
            experts.config, experts.rows_per_token = block.shared_expert.config, block.top_k
