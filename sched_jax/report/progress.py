"""Progress bars and lines of a log, on standard error."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ..backend import hosts
from ..errors import printable


def log(line: str) -> None:
    if hosts.is_first():
        print(printable(line), file=sys.stderr)


@contextmanager
def progress_bars(
    labels: Iterable[str], total: int, shown: bool
) -> Iterator[Callable[[str, int], None]]:
    """Yields a function that advances the bar of a label. Logs and pipes get no bars."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    shown &= multiprocessing.parent_process() is None  # workers would overwrite each other's bars
    can_draw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    hidden = not (shown and can_draw)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=hidden) as bars:
        tasks = {name: bars.add_task(printable(name), total=total) for name in labels}
        yield lambda name, count: bars.advance(tasks[name], count)
