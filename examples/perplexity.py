"""Measures what each weight format costs a Hugging Face MoE model, on a text of yours."""

import argparse
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoTokenizer

from grouped_gemm.integrations.transformers import experts_weights, from_pretrained

SCHEMES: dict[str, dict[str, Any]] = {
    "plain": {},
    "int8": {"quantize": "int8"},
    "int4, groups of 32": {"quantize": "int4", "group_size": 32},
    "int4, groups of 128": {"quantize": "int4", "group_size": 128},
    "int4, groups of 128, zero points": {"quantize": "int4", "group_size": 128, "symmetric": False},
    "mxfp4": {"quantize": "mxfp4"},
    "nvfp4": {"quantize": "nvfp4"},
    "fp8": {"quantize": "fp8"},
    "int4, FP8 products": {"quantize": "int4", "group_size": 128, "precision": "fp8"},
    "mxfp4, FP8 products": {"quantize": "mxfp4", "precision": "fp8"},
    "nvfp4, FP8 products": {"quantize": "nvfp4", "precision": "fp8"},
    "fp8, activations too": {"quantize": "fp8", "precision": "fp8"},
}


@torch.no_grad()
def measure(name: str, scheme: dict[str, Any], windows: list[Tensor]) -> tuple[list[Tensor], float]:
    """Each window's log-probabilities, and the bits that the experts take for a weight."""
    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32
    model = from_pretrained(name, **scheme, dtype=dtype, device_map="cuda" if gpu else "cpu")
    weights = [getattr(owner, key) for _, owner, key in experts_weights(model)]
    bits = 8 * sum(w.nbytes for w in weights) / max(sum(w.shape.numel() for w in weights), 1)
    logits = (model(w[None, :-1].to(model.device), use_cache=False).logits[0] for w in windows)
    return [x.float().log_softmax(-1).cpu() for x in logits], bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096, help="from its start; default: 4096")
    parser.add_argument("--context", type=int, default=1024, help="default: 1024")
    args = parser.parse_args()
    if min(args.tokens, args.context) < 2:
        parser.error("tokens and context must be 2 or more")
    table = Table("experts", "bits a weight", "perplexity", "KL from plain", box=None)
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
        windows = [w for w in tokens[: args.tokens].split(args.context) if len(w) > 1]
        if not windows:
            parser.error(f"{args.text} has {len(tokens)} tokens; expected at least 2")
        targets, plain = torch.cat([w[1:] for w in windows]), None
        for label, scheme in SCHEMES.items():
            parts, bits = measure(args.model, scheme, windows)
            logs = torch.cat(parts)
            plain = logs if plain is None else plain
            divergence = F.kl_div(logs, plain, reduction="batchmean", log_target=True)
            perplexity = F.nll_loss(logs, targets).exp()
            table.add_row(label, f"{bits:.2f}", f"{perplexity:.2f}", f"{divergence:.4f}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot measure {args.model} on {args.text}: {error}")
    Console().print(table)


if __name__ == "__main__":
    main()
