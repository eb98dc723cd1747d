"""Measures how much of a LoRA over quantised experts survives each way of merging it."""

import argparse
import copy
from pathlib import Path
from typing import Any

import peft
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from transformers import AutoTokenizer

from grouped_gemm.integrations.transformers import experts_weights, from_pretrained
from grouped_gemm.nn import quantize_module

CONTEXT, HELD_OUT = 256, 2048


@torch.no_grad()
def loss_of(model: Any, tokens: Tensor) -> float:
    windows = tokens.view(-1, CONTEXT).to(model.device)
    return model.eval()(windows, labels=windows, use_cache=False).loss.item()


def train(model: Any, tokens: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    windows = tokens.unfold(0, CONTEXT, 1).to(model.device)
    for _ in track(range(steps), "Training", transient=True):
        batch = windows[torch.randint(len(windows), (1,))]
        model.train()(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help=f"in UTF-8; its first {HELD_OUT} tokens test")
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
        base = from_pretrained(
            args.model, quantize="int4", group_size=32, dtype=torch.float32, device_map="auto"
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot measure {args.model} on {args.text}: {error}")
    if len(tokens) < 2 * HELD_OUT:
        parser.error(f"{args.text} has {len(tokens)} tokens; expected at least {2 * HELD_OUT}")

    test, stacks = tokens[:HELD_OUT], [name for name, _, _ in experts_weights(base)]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=stacks)
    losses = {"no adapter": loss_of(base, test)}
    torch.manual_seed(0)
    # The same numbers, on which a CPU trains faster.
    exact = peft.get_peft_model(copy.deepcopy(base).dequantize(), config)
    train(exact, tokens[HELD_OUT:], args.steps)
    model: Any = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(exact))
    losses["the adapter, not merged"] = loss_of(model, test)
    losses["merged into int4"] = loss_of(model.merge_and_unload(), test)
    losses["dequantised and merged"] = loss_of(plain := exact.merge_and_unload(), test)
    losses["that, quantised to int8"] = loss_of(quantize_module(plain, "int8"), test)

    table, (before, after, *_) = Table("experts", "loss", "of the gain", box=None), losses.values()
    for label, loss in losses.items():
        table.add_row(label, f"{loss:.3f}", f"{(before - loss) / (before - after):.0%}")
    Console().print(table)


if __name__ == "__main__":
    main()
