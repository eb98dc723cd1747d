"""A whole model of gpt-oss-20b's shapes, with random weights."""

import pytest
import torch

from grouped_gemm import quantize


@pytest.mark.gpu
def test_lora_over_mxfp4_fits_in_24_gib():
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    from grouped_gemm.integrations.peft import get_peft_model
    from grouped_gemm.integrations.transformers import experts_weights, mark_quantized

    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for _, owner, key in list(experts_weights(base)):
        count, *shape = owner._parameters.pop(key).mT.shape
        one = quantize(torch.randn(1, *shape, device="cuda").bfloat16() / 50, "mxfp4")
        setattr(owner, key, torch.cat([one] * count).mT)
    for module in base.modules():
        for name, x in module.named_parameters(recurse=False):
            if x.is_meta:
                new = torch.empty_like(x, device="cuda").normal_(std=0.02)
                setattr(module, name, torch.nn.Parameter(new))
    base.model.rotary_emb = type(base.model.rotary_emb)(config).cuda()
    mark_quantized(base)
    base.gradient_checkpointing_enable()
    names = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(
        base, peft.LoraConfig(r=16, target_modules=[], target_parameters=names)
    ).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    tokens = torch.randint(config.vocab_size, (1, 1024), device="cuda")

    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        assert all(p.grad.isfinite().all() for p in optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()
    print(f"The peak is {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    assert torch.cuda.max_memory_allocated() < 24 * 2**30
