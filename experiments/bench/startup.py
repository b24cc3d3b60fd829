"""A small `simulate` with a warm cache, against Python with one trivial jitted function."""

import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path

from sched_jax.backend.devices import on_cpu
from sched_jax.report.table import grid

from .timing import SCRIPT, time_command, with_cache_in

_TRIVIAL = "import jax; jax.jit(lambda x: x + 1)(1.0)"
_ROUNDS = 5


def measure_startup() -> list[str]:
    if not on_cpu() or importlib.util.find_spec("hydra") is None:
        return ["Start-up is measured only on a CPU, and with Hydra."]
    with tempfile.TemporaryDirectory() as folder:
        python = [sys.executable, "-P", "-c"]
        small = [*python, SCRIPT, "simulate", "policy=srtf", "replicas=8", "overwrite=true"]
        commands = {
            "one jitted function": [*python, _TRIVIAL],
            "simulate, 8 replicas": [*small, f"out={folder}/out"],
            "  report=false": [*small, f"out={folder}/out", "report=false"],
        }
        variables = with_cache_in(folder)
        warming, *rounds = (
            [time_command(words, variables) for words in commands.values()]
            for _ in range(1 + _ROUNDS)
        )
        is_warm = any(path.is_file() for path in Path(folder, "cache").rglob("*"))
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    rows = [
        [label, f"{seconds:.2f}", f"{seconds / medians[0]:.2f}x"]
        for label, seconds in zip(commands, medians, strict=True)
    ]
    cold = ["  with an empty cache", f"{warming[1]:.2f}", f"{warming[1] / medians[0]:.2f}x"]
    note = [] if is_warm else ["The command cached no program, so every run compiled anew."]
    return [grid(["start-up", "s", "against the first"], [*rows, cold]), *note]
