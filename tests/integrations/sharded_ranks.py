"""transformers' models with sharded experts. sharded_test.py runs it, with a folder."""

import copy
import itertools
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from tiny_models import make
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from grouped_gemm import QuantizedWeight, quant
from grouped_gemm.distributed import shard_experts
from grouped_gemm.integrations.transformers import experts_weights, from_pretrained

dist.init_process_group("gloo")
FOLDER, RANK, RANKS = Path(sys.argv[1]), dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (RANKS,))
torch.manual_seed(0)
TOKENS = torch.randint(96, (RANKS, 10))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def check(sharded, plain):
    """Under DDP, each rank has one sequence of the batch."""
    expected, own = plain(TOKENS, labels=TOKENS), TOKENS[RANK, None]
    actual = (wrapped := DistributedDataParallel(sharded))(own, labels=own)
    close(actual.logits[0], expected.logits[RANK])
    actual.loss.backward()
    expected.loss.backward()
    for ours, theirs in zip(wrapped.parameters(), plain.parameters(), strict=True):
        close(ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad, theirs.grad)


def adapted(model):
    torch.manual_seed(1)
    stacks = [name for name, _, _ in experts_weights(model)]
    options = {"target_modules": ["q_proj"], "target_parameters": stacks}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def saved(model, name, **options):
    """transformers writes only on rank 0."""
    model.save_pretrained(FOLDER / name, **options)
    dist.barrier()
    return FOLDER / name


for family, max_tokens in itertools.product(["qwen2_moe", "gpt_oss", "llama4_text"], [None, 10]):
    plain = make(family)
    check(shard_experts(copy.deepcopy(plain), mesh, max_tokens=max_tokens), plain)

# The most experts that are quantised, or read from a quantised checkpoint, at once.
counts, quantize, read = [], quant.quantize, quant.from_checkpoint
quant.quantize = lambda x, **more: counts.append(len(x) * (not x.is_meta)) or quantize(x, **more)
quant.from_checkpoint = lambda *x, **more: counts.append(len(y := read(*x, **more))) or y

int4 = {"quantize": "int4", "group_size": 32}
mixtral, gpt_oss = saved(make("mixtral"), "mixtral"), saved(make("gpt_oss"), "gpt_oss")
for folder, options in [
    (mixtral, {}),
    (gpt_oss, {}),
    (mixtral, int4),
    (mixtral, {"quantize": "fp8", "precision": "fp8"}),
    (saved(from_pretrained(mixtral, **int4), "by expert"), {}),
    (saved(from_pretrained(gpt_oss, quantize="mxfp4"), "in stacks"), {}),
]:
    plain = from_pretrained(folder, **options)
    counts.clear()
    model = from_pretrained(folder, mesh=mesh, max_tokens=10, **options)
    assert folder.name == "in stacks" or max(counts, default=0) <= 4 // RANKS
    assert getattr(model, "is_quantized", False) == getattr(plain, "is_quantized", False)
    for name, experts, key in experts_weights(model):
        own, whole = getattr(experts, key).to_local(), plain.get_parameter(name)
        assert isinstance(own, QuantizedWeight) == isinstance(whole, QuantizedWeight)
        memory = own.packed_values if isinstance(own, QuantizedWeight) else own
        assert (len(own), memory.untyped_storage().nbytes()) == (4 // RANKS, memory.nbytes)
    if getattr(model, "is_quantized", False):
        with pytest.raises(ValueError, match="is sharded; expected"):
            model.save_pretrained(FOLDER / "refused")
    else:
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        again = from_pretrained(saved(model, f"{folder.name} again", state_dict=state))
        assert again(TOKENS).logits.equal(plain(TOKENS).logits)
    check(model := adapted(model), adapted(plain))
    with pytest.raises(ValueError, match="is sharded; expected a whole model to merge into"):
        model.merge_and_unload()

# The adapter may come first. Every rank has all of it, so it is saved as usual.
plain = adapted(from_pretrained(mixtral, **int4))
check(model := shard_experts(copy.deepcopy(plain), mesh), plain)
model.save_pretrained(FOLDER / f"adapter {RANK}")
loaded = peft.PeftModel.from_pretrained(
    from_pretrained(mixtral, **int4), FOLDER / f"adapter {RANK}"
)
close(loaded(TOKENS).logits, plain(TOKENS).logits)

model = from_pretrained(mixtral, mesh=mesh, max_tokens=10, **int4)
compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
close(compiled(TOKENS[RANK, None], use_cache=False).logits, model(TOKENS[RANK, None]).logits)

# The ranks' texts end at different steps.
options = {"max_new_tokens": 2 + 3 * RANK, "do_sample": False}
expected = from_pretrained(mixtral, **int4).generate(TOKENS[RANK, None], **options)
assert model.generate(TOKENS[RANK, None], synced_gpus=True, **options).equal(expected)

with pytest.raises(ValueError, match="has 3 experts; expected a multiple of the mesh's 2 ranks"):
    from_pretrained(saved(make("mixtral", num_local_experts=3), "odd"), mesh=mesh)
print("passed")
