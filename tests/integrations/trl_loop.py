"""A few steps of one of TRL's trainers. trl_test.py calls it, and runs it under torchrun."""

import sys
from pathlib import Path

import accelerate
import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from grouped_gemm.integrations.transformers import from_pretrained

WORDS = [f"w{index}" for index in range(93)]


def make_tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def text(seed, length):
    return "".join(f" {WORDS[(seed * 7 + place * place) % len(WORDS)]}" for place in range(length))


def reward(completions, **_):
    return [float(sum(map(ord, x)) % 7) for x in completions]


def train(kind, model, folder, adapted=False, resume=None, **options):
    """The trainer, after its steps. `adapted` gives it a model that has the adapter already."""
    rows = [
        {"prompt": text(i, 4), "chosen": text(i + 1, 6), "rejected": text(i + 2, 6)}
        for i in range(8)
    ]
    more = {}
    if kind == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    elif kind == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        more["reward_funcs"] = reward
    options = {"per_device_train_batch_size": 4, "save_strategy": "no"} | options
    arguments = getattr(trl, f"{kind}Config")(
        str(folder),
        max_steps=3,
        learning_rate=0.05,
        optim="sgd",
        logging_steps=1,
        report_to=[],
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        **options,
    )
    if "fsdp" in options:  # which accelerate would not use on CPUs
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=stacks, task_type="CAUSAL_LM"
    )
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        peft.get_peft_model(model, lora) if adapted else model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=make_tokenizer(),
        peft_config=None if adapted else lora,
        **more,
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


if __name__ == "__main__":
    folder, way = Path(sys.argv[1]), sys.argv[2]
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if way == "FSDP2" else {}
    base = from_pretrained(folder, quantize="int4", group_size=32)
    options = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
    trainer = train("SFT", base, folder / "runs", **options, **sharding)
    weight = base.model.layers[0].mlp.experts.get_base_layer().down_proj
    own = weight.to_local() if way == "FSDP2" else weight
    assert (own.format, len(own)) == ("int4", 2 if way == "FSDP2" else 4)
    trainer.save_model(folder / way)
