"""Runs the steps that are not up to date, so the same command goes on after a kill."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sched_jax import InputError
from sched_jax.backend.compiler import reusing_traces
from sched_jax.io.versioned import write_file

from .steps import WORK, RemakeStep, all_steps


def run(
    steps: Sequence[RemakeStep], records: Path, show: Callable[[str], None], *, dry: bool
) -> None:
    for step in steps:
        record, inputs = records / step.name, step.inputs()
        if record.exists() and record.read_text().strip() == inputs:
            continue
        show(step.name)
        if not dry:
            began = time.perf_counter()
            step.make()
            record.parent.mkdir(parents=True, exist_ok=True)
            write_file(record, inputs)
            show(f"{step.name} took {time.perf_counter() - began:,.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.remake", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the steps whose names begin with these")
    parser.add_argument("--data", type=Path, default="../shared", help="holds data/ and reference/")
    parser.add_argument("--peer", help="runs the Pollux authors' simulator, as docs/speed.md says")
    parser.add_argument("--list", action="store_true", help="only list the steps that are due")
    given = parser.parse_args()
    steps = all_steps(given.data.resolve(), given.peer)
    for name in given.names:
        if not any(step.name.startswith(name) for step in steps):
            parser.error(f"no step's name begins with {name}")
    if not (given.list or (given.data / "data").is_dir()):
        parser.error(f"{given.data} has no folder data/; name the right one with --data")
    wanted = [step for step in steps if step.name.startswith(tuple(given.names or [""]))]
    try:
        with reusing_traces():
            run(wanted, WORK / "done", lambda line: print(line, flush=True), dry=given.list)
    except (InputError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
