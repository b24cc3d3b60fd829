"""Computes the figures' tables, two at a time where that is faster.

Most of the time goes to tracing and compiling, which leave the second core of a process idle.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import NamedTuple

import pandas as pd

from sched_jax.backend.compiler import reusing_traces
from sched_jax.backend.devices import on_cpu, usable_cores
from sched_jax.errors import InputError

from .catalogue import FIGURES
from .experiment import Setup
from .networks import Retrained

_WORKERS_SETUP: ContextVar[Setup] = ContextVar("setup")  # it keeps the runs of earlier figures
_WHILE_WORKING = ExitStack()  # a worker never leaves it


class FigureTable(NamedTuple):
    name: str
    csv: str
    seconds: float


def computed(names: Sequence[str], setup: Setup) -> Generator[FigureTable, None, None]:
    """Yields the figures' tables as they finish. A figure of timings runs alone."""
    shared = [name for name in names if not FIGURES[name].is_timed]
    # Figures that retrain share their checkpoints, and an accelerator serves one process.
    if (
        len(shared) < 2
        or usable_cores() < 2
        or isinstance(setup.networks, Retrained)
        or not on_cpu()
    ):
        shared = []
    if shared:
        yield from _in_workers(shared, setup)
    yield from (_table(name, setup) for name in names if name not in shared)


def _in_workers(names: Sequence[str], setup: Setup) -> Iterator[FigureTable]:
    """Works inwards from both ends of the list, since neighbours share programs and runs."""
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    (lifeline, held), left = context.Pipe(duplex=False), deque(names)
    first, last = (ProcessPoolExecutor(1, context, _begin_worker, (lifeline, setup)) for _ in "ab")
    takes = {first: left.popleft, last: left.pop}
    with first, last, held:
        running = {pool.submit(_table_in_worker, takes[pool]()): pool for pool in takes}
        try:
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    table, pool = future.result(), running.pop(future)
                    if left:
                        running[pool.submit(_table_in_worker, takes[pool]())] = pool
                    yield table
        except BrokenProcessPool as error:
            raise InputError(
                "a process that computed figures was killed, most likely for lack of memory; "
                "the same command goes on from the finished figures"
            ) from error


def _begin_worker(lifeline: Connection, setup: Setup) -> None:
    """Sets up a worker, which ends as soon as its parent closes the lifeline or dies."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(200_000)
    _WORKERS_SETUP.set(setup)
    _WHILE_WORKING.enter_context(reusing_traces())
    threading.Thread(target=watch, daemon=True).start()


def _table_in_worker(name: str) -> FigureTable:
    return _table(name, _WORKERS_SETUP.get())


def _table(name: str, setup: Setup) -> FigureTable:
    began = time.perf_counter()
    rows = [
        point | {"x": _label(point["x"])} if "x" in point else point
        for point in FIGURES[name].compute(setup)
    ]
    csv = str(pd.DataFrame(rows).to_csv(index=False, lineterminator="\n"))
    return FigureTable(name, csv, time.perf_counter() - began)


def _label(x: object) -> str:
    return f"{x:.10g}" if isinstance(x, float) else str(x)
