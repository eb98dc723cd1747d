"""Trains a small byte-level MoE transformer on a text file.

Under torchrun, each rank holds a share of the experts, and FSDP2 shards the rest.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn
from torch.nn import functional as F

import grouped_gemm
from grouped_gemm.distributed import clip_grad_norm_, shard_experts, sharded_parameters

BYTES = 256
HEAD = 32
DISTRIBUTED, RANK = "RANK" in os.environ, int(os.environ.get("RANK", 0))


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(args.hidden)
        self.qkv = nn.Linear(args.hidden, 3 * args.hidden)
        self.mix = nn.Linear(args.hidden, args.hidden)
        self.moe_norm = nn.LayerNorm(args.hidden)
        options = {"precision": args.precision, "backend": args.backend}
        self.moe = grouped_gemm.nn.MoE(
            args.hidden, args.hidden, args.experts, args.top_k, **options
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, 1e-2 * aux.load_balancing_loss + 1e-3 * aux.z_loss


class Transformer(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, args.hidden)
        self.positions = nn.Parameter(torch.randn(args.context, args.hidden))
        self.blocks = nn.ModuleList(Block(args) for _ in range(args.layers))
        self.head = nn.Sequential(nn.LayerNorm(args.hidden), nn.Linear(args.hidden, BYTES))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The next byte's logits, and the routers' penalty."""
        x = self.embedding(tokens) + self.positions
        penalty = x.new_zeros(())
        for block in self.blocks:
            x, block_penalty = block(x)
            penalty = penalty + block_penalty
        return self.head(x), penalty


def distribute(model: Transformer, device: torch.device) -> None:
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    fully_shard(shard_experts(model, mesh), mesh=mesh, ignored_params=sharded_parameters(model))


def train(text: bytes, args: argparse.Namespace) -> Iterator[float]:
    """Yields each step's loss, in nats per byte."""
    torch.manual_seed(args.seed)
    device = torch.device(args.device)
    model = Transformer(args).to(device)
    if DISTRIBUTED:
        distribute(model, device)
        torch.manual_seed(args.seed + 1 + RANK)  # batches of its own
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / args.steps)),
    )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, args.context + 1, 1)
    for _ in range(args.steps):
        batch = windows[torch.randint(len(windows), (args.batch,))].to(device).long()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits, penalty = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + penalty).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


def parse_arguments() -> tuple[bytes, argparse.Namespace]:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--backend", help="force a grouped_gemm back end")
    parser.add_argument("--precision", choices=["fp8"], help="of the experts' products")
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--losses", type=Path, help="write each step's loss to this JSON file")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    counts = {"steps": 200, "experts": 8, "top_k": 2}
    if gpu:
        counts |= {"hidden": 256, "layers": 4, "context": 128, "batch": 64}
    else:
        counts |= {"hidden": 96, "layers": 2, "context": 64, "batch": 16}
    for name, default in counts.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    for name in counts:
        if vars(args)[name] < 1:
            parser.error(f"{name} is {vars(args)[name]}; expected 1 or more")
    if args.hidden % HEAD:
        parser.error(f"hidden is {args.hidden}; expected a multiple of {HEAD}")
    if args.losses and not args.losses.parent.is_dir():
        parser.error(f"cannot write {args.losses}: its folder does not exist")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= args.context:
        parser.error(f"the text has {len(text)} bytes; expected over the context, {args.context}")
    return text, args


def main() -> None:
    text, args = parse_arguments()
    if DISTRIBUTED:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl" if args.device == "cuda" else "gloo")
    if RANK == 0:
        train_and_report(text, args)
    else:
        list(train(text, args))
    if DISTRIBUTED:
        torch.distributed.destroy_process_group()


def train_and_report(text: bytes, args: argparse.Namespace) -> None:
    print(f"Training on {len(text):,} bytes, on {args.device}")
    losses = []
    began = time.perf_counter()
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as bar:
        task = bar.add_task("loss", total=args.steps)
        for step, loss in enumerate(train(text, args), 1):
            losses.append(loss)
            bar.update(task, advance=1, description=f"loss {loss:.3f}")
            if step == 1 or step % 25 == 0:
                print(f"step {step:4}  loss {loss:.3f}")
    seconds = time.perf_counter() - began
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f} in {args.steps} steps and {seconds:.1f} s")
    if args.losses:
        args.losses.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
