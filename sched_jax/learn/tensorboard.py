"""Writes a learning curve as an event file that TensorBoard can show."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from .run import Callback


@contextmanager
def tensorboard_writer(folder: Path) -> Iterator[Callback]:
    """Gives a callback that logs each row under `folder`, at the step of its episodes."""
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError("tensorboard=true needs a package: pip install 'sched-jax[tensorboard]'")
    from tensorboardX import SummaryWriter

    writers: list[SummaryWriter] = []  # made at the first row, so that a refused run writes nothing

    def write(row: dict[str, float]) -> None:
        step = int(row.pop("episodes"))
        if not writers:
            # Purging hides what an earlier run in this folder logged from this step on.
            writers.append(SummaryWriter(str(folder), purge_step=step))
        for name, value in row.items():
            writers[0].add_scalar(f"validation/{name}", value, step)
        writers[0].flush()

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()
