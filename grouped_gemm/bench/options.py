"""The command line, and the workloads that it asks for."""

import argparse
import importlib.util
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from grouped_gemm.backends import BACKENDS
from grouped_gemm.bench import (
    bandwidth_suites,
    dense_suites,
    files,
    fp8_suites,
    gemm_suite,
    host_suite,
    layer_suite,
    model_suite,
    quantized_suites,
    serving_suite,
    sharded_suite,
    trainer_suite,
)
from grouped_gemm.bench.layer import GROUP_SIZES
from grouped_gemm.bench.suite import AUTO
from grouped_gemm.bench.workloads import (
    DEFAULT_SKEW,
    DEFAULT_TOKENS,
    MAX_ROUTING_LOGITS,
    WORKLOADS,
    UsageError,
    Workload,
)
from grouped_gemm.runtime.checks import MAX_DIMENSION, MAX_EXPERTS

SUITES = {
    suite.name: suite
    for suite in (
        gemm_suite.SUITE,
        layer_suite.SUITE,
        trainer_suite.SUITE,
        sharded_suite.SUITE,
        serving_suite.SUITE,
        serving_suite.LORA,
        model_suite.SUITE,
        model_suite.GENERATE,
        model_suite.LORA,
        host_suite.SUITE,
        bandwidth_suites.ROUTING,
        dense_suites.DENSE,
        dense_suites.LINEAR,
        dense_suites.FP8,
        quantized_suites.FORWARD,
        quantized_suites.LINEAR,
        fp8_suites.GEMM,
        fp8_suites.FORWARD,
        fp8_suites.STEP,
    )
}
STDOUT = Path("-")
_SHAPE = ("hidden", "intermediate", "experts", "top_k")
_ROUTING = ("top_k", "tokens", "skew")


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="python -m grouped_gemm.bench",
        description="Times an MoE layer and its grouped products against what the GPU can do.",
    )
    result.add_argument("--suite", choices=SUITES, default="gemm", help="default: gemm")
    case = result.add_argument_group("what to time (default: the suite's named workloads)")
    source = case.add_mutually_exclusive_group()
    source.add_argument(
        "--workload",
        nargs="+",
        action="extend",
        choices=WORKLOADS,
        metavar="NAME",
        help=", ".join(WORKLOADS),
    )
    source.add_argument("--config", type=Path, help="a Hugging Face config.json, or its folder")
    case.add_argument("--hidden", type=positive, help="the model's width")
    case.add_argument("--intermediate", type=positive, help="an expert's width")
    case.add_argument("--experts", type=positive)
    case.add_argument("--top-k", type=positive)
    case.add_argument("--tokens", type=positive, help=f"default: {DEFAULT_TOKENS}, or a workload's")
    case.add_argument("--skew", type=float, help=f"routing imbalance; default: {DEFAULT_SKEW}")
    case.add_argument("--sizes", type=Path, metavar="FILE", help="recorded rows per expert")
    case.add_argument(
        "--format", choices=GROUP_SIZES, help="quantises the experts of the serve and lora suites"
    )
    case.add_argument("--precision", choices=["fp8"], help="of the serve suites' products")
    how = result.add_argument_group("how")
    how.add_argument("--quick", action="store_true", help="only ours against the baseline, briefly")
    how.add_argument(
        "--backend",
        nargs="+",
        choices=[AUTO, *BACKENDS],
        default=[AUTO],
        help="the back ends to race; default: gmm's own choice",
    )
    output = result.add_argument_group("output")
    output.add_argument(
        "--kernels", action="store_true", help="time each kernel of the layer suite"
    )
    output.add_argument(
        "--json", nargs="?", type=Path, const=STDOUT, metavar="FILE", help="default: stdout"
    )
    output.add_argument(
        "--plot", nargs="?", type=Path, const="bench.png", metavar="FILE", help="default: bench.png"
    )
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def check_outputs(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after minutes of timing."""
    for path in (args.json, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"cannot write {path}; expected a file in a folder that exists")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UsageError(f"--plot is {args.plot}; expected a .png, .svg, .pdf or .jpg file")


def workloads(args: argparse.Namespace) -> list[Workload]:
    """Flags override what a named workload or a config gives."""
    given = {key: value for key in {*_SHAPE, *_ROUTING} if (value := vars(args)[key]) is not None}
    suite = SUITES[args.suite]
    path = args.config and (args.config / "config.json" if args.config.is_dir() else args.config)
    sizes = files.read_sizes(args.sizes, _known_experts(args, path)) if args.sizes else None
    if args.kernels and args.suite != "layer":
        raise UsageError("--kernels needs --suite layer")
    if args.format and args.suite not in ("serve", "serve-lora", "lora"):
        raise UsageError("--format needs --suite serve, serve-lora or lora")
    if args.precision and args.suite not in ("serve", "serve-lora"):
        raise UsageError("--precision needs --suite serve or serve-lora")
    if sizes and args.suite.endswith(("serve", "model", "generate", "lora")):
        raise UsageError(f"the {args.suite} suite draws its own routing, so --sizes cannot apply")
    if sizes:
        if clash := [key for key in _ROUTING if key in given]:
            raise UsageError(f"--sizes fixes the routing, so {_flags(clash)} cannot apply")
        if given.get("experts", len(sizes)) != len(sizes):
            raise UsageError(f"{args.sizes} has {len(sizes)} sizes; --experts is {args.experts}")
        given |= {"experts": len(sizes), "top_k": 1}

    if suite.workloads[0].experts == 1 and given.keys() & {"hidden", "intermediate"}:
        given = {"experts": 1, "top_k": 1} | given  # a dense shape needs neither
    missing = [key for key in _SHAPE if key not in given]
    fields: dict[str, Any] = {"tokens": DEFAULT_TOKENS} | given
    if path:
        name = path.absolute().parent.name if path.name == "config.json" else path.stem
        fields |= files.read_config(path, missing)
        chosen = [Workload(name, **fields)]
    elif args.workload or len(missing) == len(_SHAPE):
        named = [WORKLOADS[name] for name in dict.fromkeys(args.workload or [])]
        chosen = [replace(workload, **given) for workload in named or suite.workloads]
    elif missing:
        raise UsageError(f"the shape lacks {_flags(missing)}; give that, --workload or --config")
    else:
        chosen = [Workload("custom", **fields)]
    return [_checked(workload.with_sizes(sizes) if sizes else workload) for workload in chosen]


def _known_experts(args: argparse.Namespace, config: Path | None) -> int | None:
    if args.experts:
        return args.experts
    if config:
        return files.read_config(config, ["experts"], required=False).get("experts")
    return WORKLOADS[args.workload[0]].experts if args.workload else None


def _checked(workload: Workload) -> Workload:
    limits = {
        "the number of experts": (workload.experts, MAX_EXPERTS),
        "top k": (workload.top_k, workload.experts),
        "the number of rows": (workload.rows, MAX_DIMENSION),
        "the width": (max(workload.hidden, 2 * workload.intermediate), MAX_DIMENSION),
    }
    if workload.recorded is None:
        limits["tokens times experts"] = (workload.tokens * workload.experts, MAX_ROUTING_LOGITS)
    for what, (value, limit) in limits.items():
        if value > limit:
            raise UsageError(f"{workload.name}: {what} is {value}; expected at most {limit}")
    if not 0 <= workload.skew < math.inf:
        raise UsageError(f"--skew is {workload.skew}; expected a finite number from 0 up")
    return workload


def _flags(keys: list[str]) -> str:
    return " and ".join(f"--{key.replace('_', '-')}" for key in keys)
