"""A bar for work that may take minutes."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def progress(items: Sequence[T], title: str, show: bool = True) -> Iterable[T]:
    """It shows only on a terminal or in a notebook, and leaves nothing behind."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    shown = show and len(items) > 1 and (console.is_terminal or console.is_jupyter)
    return track(items, title, console=console, transient=True) if shown else items
