"""Reads users' files up to a limit, and replaces them whole."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

MIB = 2**20


def read(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit // MIB} MiB")
    return content


def replace(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, which keeps its mode, its group and links to it.

    A pipe, a device, or a file in a folder that forbids its renaming is written in place.
    """
    if path.is_file() or not path.exists():
        with contextlib.suppress(PermissionError):
            return _swap(path.resolve(), content)
    path.write_bytes(content)


def _swap(path: Path, content: bytes) -> None:
    new = path.with_name(f".{uuid.uuid4().hex}.new")
    try:
        with new.open("xb") as file:
            if path.exists():
                shutil.copymode(path, new)
                with contextlib.suppress(OSError):  # only a member may give a file to a group
                    os.chown(new, -1, path.stat().st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(new, path)
    finally:
        new.unlink(missing_ok=True)
