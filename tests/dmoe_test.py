"""MegaBlocks' own dMoE over our grouped_gemm and megablocks_ops. docs/compat.md installs it."""

import pytest
import torch
from torch.nn import functional as F

from support import BF16, assert_matches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("memory_optimized", [False, True])
@pytest.mark.parametrize("mlp_type", ["mlp", "glu"])
def test_dmoe_matches_plain_torch(mlp_type, memory_optimized):
    dmoe = pytest.importorskip("megablocks.layers.dmoe")
    experts, hidden, top_k = 8, 256, 2
    arguments = dmoe.Arguments(
        **{"hidden_size": hidden, "ffn_hidden_size": 384, "bias": False, "activation_fn": F.silu},
        **{"moe_num_experts": experts, "moe_top_k": top_k, "moe_loss_weight": 0},
        **{"mlp_impl": "grouped", "mlp_type": mlp_type, "memory_optimized_mlp": memory_optimized},
        **{"fp16": False, "bf16": True},
    )
    layer = dmoe.dMoE(arguments).to(BF16)
    x = torch.randn(150, 2, hidden, device="cuda", dtype=BF16)
    x[..., 0] = 4
    layer.router.layer.weight.data[3, 0] = -10  # an empty expert
    ids = layer.router(x)[2]
    assert 3 not in ids
    names = [name for name, _ in layer.named_parameters()]

    def theirs(x, *values):
        # The memory-optimised backward pass writes over its inputs.
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x.clone())

    def reference(x, *values):
        named = {name.split(".", 2)[2]: value for name, value in zip(names, values, strict=True)}
        tokens, router = x.view(-1, hidden), named.pop("weight")
        w = {name: value.view(experts, -1, hidden) for name, value in named.items()}
        inner = F.silu(tokens @ w["w1"].mT)
        outputs = (inner * (tokens @ w["v1"].mT) if "v1" in w else inner) @ w["w2"]
        weights = (tokens @ router.T).softmax(-1) * F.one_hot(ids, experts).sum(1)
        return (outputs * weights.T.unsqueeze(-1)).sum(0).view(x.shape)

    assert_matches(theirs, reference, [x, *layer.parameters()])
