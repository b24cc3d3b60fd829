"""Measuring time and memory."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jax
from jax.experimental.compilation_cache import compilation_cache

from sched_jax.backend.compiler import Compiler
from sched_jax.backend.devices import on_cpu
from sched_jax.errors import InputError
from sched_jax.run.comparison import Comparison
from sched_jax.run.results import Results

Result = TypeVar("Result")
SCRIPT = "from sched_jax.cli import script; script()"


@dataclass(frozen=True)
class Timing:
    results: Results
    compile_seconds: float
    seconds: float  # per replica, from drawing its jobs to its rows of results

    @property
    def seconds_per_decision(self) -> float:
        return float(self.seconds / self.results.replicas["decisions"].mean())


@contextmanager
def one_core() -> Iterator[None]:
    """Pins every thread, and every child process, to one core where the system allows."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return

    def pin(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    before = os.sched_getaffinity(0)
    pin({min(before)})
    try:
        yield
    finally:
        pin(before)


@contextmanager
def without_disk_cache() -> Iterator[None]:
    def switch(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    switch(False)
    try:
        yield
    finally:
        switch(before)


@contextmanager
def cold_compilation() -> Iterator[None]:
    """Forgets all programs and switches JAX's disk cache off, so that compiling starts cold."""
    jax.clear_caches()
    with without_disk_cache(), mock.patch.multiple(Compiler, _by_content={}, _shared=None):
        yield


def time_comparison(comparison: Comparison) -> Timing:
    results = comparison.run(cores=1)
    seconds = results.run["run_seconds"] / comparison.replicas
    return Timing(results, results.run["compile_seconds"], seconds)


def time_command(words: Sequence[str], environment: dict[str, str] | None = None) -> float:
    """Runs a command without a shell, and gives the seconds that it took."""
    began = time.perf_counter()
    try:
        done = subprocess.run(
            words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment
        )
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"{' '.join(words)!r} cannot be run ({error})") from error
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise InputError(" ".join([f"{' '.join(words)!r} exited with {done.returncode}", *last]))
    return time.perf_counter() - began


def with_cache_in(folder: str) -> dict[str, str]:
    """Gives the environment of a command that chooses its own cache, as for a user, in a folder."""
    kept = {key: value for key, value in os.environ.items() if not re.match(r"JAX_\w*CACHE", key)}
    return kept | {"XDG_CACHE_HOME": f"{folder}/cache"}


def spawned() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """Calls a function in a new process, and gives its result and that process's peak GB.

    Two processes may not share an accelerator, so there the function runs in this process.
    """
    if not on_cpu():
        return _with_peak(function, *arguments)
    with spawned() as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    return function(*arguments), _peak_memory_gb()


def _peak_memory_gb() -> float:
    with suppress(OSError):  # on Linux, `getrusage` would include the parent's peak
        if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024 / 1e9
    import resource  # not on Windows, where the rest of the package still works

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
