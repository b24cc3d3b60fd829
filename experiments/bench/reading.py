"""How the time to read a trace grows with its length."""

import tempfile
import time
from pathlib import Path

import numpy as np

from sched_jax.io.traces import read_trace
from sched_jax.report.table import grid

_JOBS = (100_000, 1_000_000)
_HEADER = "JobID|JobName|User|Partition|State|Submit|Elapsed|AllocTRES\n"


def _write_log(path: Path, jobs: int) -> None:
    submits = np.datetime64("2024-01-01T00:00:00") + 30 * np.arange(jobs)
    with path.open("w") as file:
        file.write(_HEADER)
        for job, submit in enumerate(submits):
            elapsed = f"{job % 24:02}:{job % 59:02}:{1 + job % 53:02}"
            resources = f"billing=8,cpu=8,gres/gpu={2 ** (job % 4)},mem=64G,node=1"
            about = f"{job}|run{job % 997}|user{job % 89}|gpu|COMPLETED"
            file.write(f"{about}|{submit}|{elapsed}|{resources}\n")


def measure_reading() -> list[str]:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sacct.txt"
        for jobs in _JOBS:
            _write_log(path, jobs)
            began = time.perf_counter()
            if len(read_trace(path).jobs) != jobs:
                raise RuntimeError("the reader lost jobs")
            seconds.append(time.perf_counter() - began)
    rows = [
        [f"{jobs:,} jobs", f"{taken:.1f}", f"{taken / seconds[0]:.1f}x"]
        for jobs, taken in zip(_JOBS, seconds, strict=True)
    ]
    return [grid(["reading sacct's output", "s", "against the first"], rows)]
