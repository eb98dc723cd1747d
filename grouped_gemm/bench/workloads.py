"""The layer shapes that are timed, and their routing."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

DEFAULT_SKEW = 0.25
DEFAULT_TOKENS = 8192
MAX_ROUTING_LOGITS = 2**30


class UsageError(Exception):
    """A fault in what the user gave, shown without a traceback."""


@dataclass(frozen=True)
class Workload:
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    tokens: int
    skew: float = DEFAULT_SKEW
    recorded: tuple[int, ...] | None = None  # rows per expert, in place of drawn routing

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    def with_sizes(self, sizes: list[int]) -> "Workload":
        return replace(self, experts=len(sizes), top_k=1, tokens=sum(sizes), recorded=tuple(sizes))

    def routing(self) -> tuple[Tensor, Tensor]:
        """Expert ids and weights: the top k of noise plus a preference that all tokens share."""
        generator = torch.Generator().manual_seed(0)
        if self.recorded is not None:
            ids = torch.repeat_interleave(torch.tensor(self.recorded))
            shuffled = ids[torch.randperm(len(ids), generator=generator)]
            return shuffled.unsqueeze(1), torch.ones(len(ids), 1)
        logits = torch.randn(self.tokens, self.experts, generator=generator)
        logits += self.skew * torch.randn(self.experts, generator=generator)
        top = logits.topk(self.top_k)
        return top.indices, top.values.softmax(-1)

    def sizes(self) -> list[int]:
        return self.routing()[0].flatten().bincount(minlength=self.experts).tolist()

    def scaled_down(self) -> "Workload":
        """Small enough for a CPU, with as many experts."""
        small = self
        while small.hidden * small.intermediate > max(min(2**15, 2**21 // small.experts), 1):
            small = replace(
                small, hidden=-(-small.hidden // 2), intermediate=-(-small.intermediate // 2)
            )
        shrink = -(-small.rows // 2048)
        if small.recorded is not None:
            return small.with_sizes([-(-size // shrink) for size in small.recorded])
        return replace(small, tokens=-(-small.tokens // shrink))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mixtral-8x7b", 4096, 14336, 8, 2, 8192),
        Workload("olmoe-1b-7b", 2048, 1024, 64, 8, 8192),
        Workload("qwen3-30b-a3b", 2048, 768, 128, 8, 8192),
        Workload("qwen3-next-80b", 2048, 512, 512, 10, 8192),
        Workload("deepseek-v3-ep8", 7168, 2048, 32, 8, 4096),
        Workload("gpt-oss-20b", 2880, 2880, 32, 4, 8192),
        Workload("fine-grained-7b", 1536, 256, 128, 8, 24576),
    )
}
