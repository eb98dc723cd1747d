"""Fine-tunes a Hugging Face MoE model on a text file, with LoRA on its experts. Needs peft.

Under torchrun, each rank holds a share of the experts.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
from rich.progress import Progress
from transformers import AutoTokenizer

from grouped_gemm.integrations.peft import get_peft_model
from grouped_gemm.integrations.transformers import experts_weights, from_pretrained
from grouped_gemm.quant.formats import FORMATS

DISTRIBUTED = "WORLD_SIZE" in os.environ
RANK = int(os.environ.get("RANK", 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="a new folder, for the adapter")
    parser.add_argument("--quantize", choices=FORMATS, help="a plain model's experts, as it loads")
    parser.add_argument("--group-size", type=int, help="default: 128 for int4")
    parser.add_argument("--lr", type=float, default=2e-4)
    for name, default in {"steps": 100, "batch": 4, "context": 512, "rank": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.context - 1, args.rank) < 1:
        parser.error("steps, batch and rank must be 1 or more, and context 2 or more")
    if args.output.exists():
        parser.error(f"{args.output} exists; expected a new folder")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    except (OSError, ValueError) as error:
        parser.error(f"cannot tokenise {args.text} for {args.model}: {error}")
    if len(tokens) < args.context:
        parser.error(f"{args.text} has {len(tokens)} tokens; expected at least {args.context}")

    torch.manual_seed(0)
    gpu, mesh = torch.cuda.is_available(), None
    if DISTRIBUTED:  # which also chooses this rank's GPU
        ranks = int(os.environ["WORLD_SIZE"])
        mesh = torch.distributed.init_device_mesh("cuda" if gpu else "cpu", (ranks,))
    try:
        base = from_pretrained(
            args.model,
            quantize=args.quantize,
            group_size=args.group_size or (128 if args.quantize == "int4" else None),
            dtype=torch.bfloat16 if gpu else torch.float32,
            device_map=f"cuda:{torch.cuda.current_device()}" if gpu else "cpu",
            mesh=mesh,
        )
        stacks = [name for name, _, _ in experts_weights(base)]
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if not stacks:
        parser.error(f"{args.model} has no experts; expected a mixture-of-experts model")
    lora = peft.LoraConfig(r=args.rank, target_modules=[], target_parameters=stacks)
    model = get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    step = torch.nn.parallel.DistributedDataParallel(model) if DISTRIBUTED else model
    torch.manual_seed(1 + RANK)  # batches of its own

    windows, losses = tokens.unfold(0, args.context, 1), []
    with Progress(transient=True, disable=RANK > 0) as bar:
        task = bar.add_task("loss", total=args.steps)
        for _ in range(args.steps):
            batch = windows[torch.randint(len(windows), (args.batch,))].to(base.device)
            loss = step(batch, labels=batch, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            bar.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
    if RANK == 0:  # every rank has the whole adapter
        model.save_pretrained(str(args.output))
        print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}. The adapter is in {args.output}")
    if DISTRIBUTED:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
