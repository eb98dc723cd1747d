"""Fine-tunes a Hugging Face MoE model over int4 experts with TRL, merges the LoRA, and saves it.

The folder is in the format compressed-tensors. Needs trl.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
from datasets import Dataset  # type: ignore[import-untyped]
from trl import SFTConfig, SFTTrainer

from grouped_gemm.integrations.transformers import from_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file, with an example in each paragraph")
    parser.add_argument("output", type=Path, help="a new folder, for the model")
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    parser.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("steps must be 1 or more")
    if args.output.exists():
        parser.error(f"{args.output} exists; expected a new folder")
    gpu = torch.cuda.is_available()
    try:
        parts = args.text.read_text(encoding="utf-8-sig").split("\n\n")
        if not (examples := [part.strip() for part in parts if part.strip()]):
            parser.error(f"{args.text} is empty; expected paragraphs")
        base = from_pretrained(
            args.model,
            quantize="int4",
            group_size=32,
            dtype=torch.bfloat16 if gpu else torch.float32,
            device_map="cuda" if gpu else "cpu",
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot fine-tune {args.model} on {args.text}: {error}")

    stacks = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=8, target_modules=[], target_parameters=stacks, task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as runs:
        options = SFTConfig(
            runs, max_steps=args.steps, learning_rate=args.lr, bf16=gpu, save_strategy="no"
        )
        data = Dataset.from_dict({"text": examples})
        trainer = SFTTrainer(base, options, train_dataset=data, peft_config=lora)
        trainer.train()
    trainer.model.merge_and_unload().save_pretrained(args.output)
    trainer.processing_class.save_pretrained(args.output)
    print(f"The model is in {args.output}")


if __name__ == "__main__":
    main()
