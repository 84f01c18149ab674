"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def track_progress(
    description: str, total: float | None, show: bool | None = None
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar. If `show` is None, it is shown in terminals and notebooks."""
    console = Console(stderr=True) if show is None or show else None
    if console is None or not (show or console.is_terminal or console.is_jupyter):
        yield lambda amount: None
        return
    with Progress(console=console, transient=console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
