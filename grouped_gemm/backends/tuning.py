"""The file of tuned algorithms: their names, by GPU, by library version and by problem."""

import contextlib
import fcntl
import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from grouped_gemm.backends import vendor
from grouped_gemm.backends.vendor import Matmul
from grouped_gemm.runtime import files, layout

FORMAT_VERSION = 1
MAX_BYTES = 64 * files.MIB
Winners = dict[str, dict[str, dict[str, str]]]


def path() -> Path:
    return _path(os.environ.get("GROUPED_GEMM_TUNING_FILE"))


@functools.cache
def _path(chosen: str | None) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(chosen or f"{cache}/grouped_gemm/tuning.json"))


def describe(matmul: Matmul) -> str:
    """The problem's key in the file, and so a part of its format."""

    def tensor(x: Tensor) -> str:
        return str(x.dtype).removeprefix("torch.") + (
            ".T" if x.dim() > 1 and layout.is_transposed(x.stride()) else ""
        )

    (*stack, m, k), n = matmul.a.shape, matmul.b.shape[-1]
    named = zip(Matmul._fields, matmul, strict=True)
    tensors = " ".join(f"{name}={tensor(x)}" for name, x in named if isinstance(x, Tensor))
    key = f"batch={math.prod(stack)} m={m} k={k} n={n} {tensors} epilogue={matmul.finish.epilogue}"
    return f"{key} tf32" if matmul.tf32 else key


@functools.cache
def machine(device: torch.device) -> tuple[str, str]:
    return torch.cuda.get_device_name(device), vendor.library()


def winner(matmul: Matmul) -> str | None:
    winners = winners_for(path(), *machine(matmul.out.device))
    return winners.get(describe(matmul)) if winners else None


@functools.cache
def winners_for(file: Path, gpu: str, library: str) -> dict[str, str]:
    if file == _path(None) and not os.access(file, os.R_OK):  # a user may have no home
        return {}
    return read(file).get(gpu, {}).get(library, {})


def read(file: Path) -> Winners:
    def damaged(why: object) -> ValueError:
        return ValueError(f"The tuning file {file} cannot be used: {why}. Mend or delete it.")

    try:
        document = json.loads(files.read(file, MAX_BYTES))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(error) from None
    version = document.get("version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise damaged(f"its version is {version!r}, and this release reads {FORMAT_VERSION}")
    if not _is_nested(document.get("winners"), 3):
        raise damaged("`winners` must hold names by GPU, by library and by problem")
    return document["winners"]


def _is_nested(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_is_nested(x, depth - 1) for x in value.values())


def store(file: Path, gpu: str, library: str, problem: str, algorithm: str) -> None:
    """Adds one winner. Readers see the old file or the new, and writers take turns."""
    file = file.resolve()  # a link to it stays a link
    file.parent.mkdir(parents=True, exist_ok=True)
    with _locked(f"{file}.lock"):
        winners = read(file)
        winners.setdefault(gpu, {}).setdefault(library, {})[problem] = algorithm
        document = {"version": FORMAT_VERSION, "winners": winners}
        files.replace(file, json.dumps(document, indent=1).encode())
    winners_for.cache_clear()


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    """The lock's file is for every user of the folder. Only NFS needs it open for writing."""
    try:
        lock = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        with contextlib.suppress(PermissionError):
            os.fchmod(lock, 0o666)
    except PermissionError:
        if not os.path.exists(name):
            raise
        lock = os.open(name, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
