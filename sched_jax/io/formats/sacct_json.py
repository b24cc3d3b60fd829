"""Makes the table that `sacct` would print from the output of `sacct --json`."""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError
from ...workload.jobs import MAX_JOBS
from ..frames import frame_table
from ..table import Table
from .json_lists import expecting, objects, slurm_number

_TEXT = {"jobname": "name", "user": "user", "partition": "partition", "cluster": "cluster"}
_TEXT |= {"account": "account", "qos": "qos", "constraints": "constraints"}
_DATES = {"submit": "submission", "eligible": "eligible", "start": "start"}
_JOBS = re.compile(r'"jobs"\s*:\s*\[')
_SUBMISSION = re.compile(r'"submission"\s*:')


def is_sacct(text: str) -> bool:
    """Tells whether JSON text is sacct's whole output, or the jobs that `jq` took from it."""
    return bool(_JOBS.search(text, 0, 2**20) or _SUBMISSION.search(text, 0, 2**20))


def _job_id(job: Any) -> str:
    for kind, mark, key in (("het", "+", "job_offset"), ("array", "_", "task_id")):
        group = job.get(kind) or {}
        whole, part = slurm_number(group.get("job_id")), slurm_number(group.get(key))
        if whole > 0 and part >= 0:
            return f"{whole:.0f}{mark}{part:.0f}"
    return str(job["job_id"]).removesuffix(".0")


def _resources(allocated: Any) -> str:
    """Spells the resources that a job needs as AllocTRES does."""
    return ",".join(
        f"{each['type']}/{each.get('name') or ''}".rstrip("/")
        + f"={slurm_number(each['count']):.0f}"
        for each in allocated or ()
        if each["type"] in ("gres", "node", "cpu", "mem")
    )


def _row(path: Path, line: int, job: Any) -> dict[str, Any]:
    with expecting("a job as sacct --json gives it", f"{path}, line {line}"):
        time, state = job["time"], (job.get("state") or {}).get("current") or ""
        return {
            "line": line,
            "jobid": _job_id(job),
            "state": str(state[0] if isinstance(state, list) else state),
            "alloctres": _resources(job["tres"]["allocated"]),
            "reqtres": _resources(job["tres"].get("requested") or job["tres"]["allocated"]),
            "elapsedraw": slurm_number(time["elapsed"]),
            "timelimitraw": slurm_number(time.get("limit")),
            **{field: slurm_number(time.get(key)) or np.nan for field, key in _DATES.items()},
            **{field: str(job.get(key) or "") for field, key in _TEXT.items()},
        }


def read_table(path: Path, text: str) -> Table:
    jobs = objects(path, text, "jobs" if _JOBS.search(text, 0, 2**20) else None)
    frame = pd.DataFrame(_row(path, *job) for job in itertools.islice(jobs, MAX_JOBS + 1))
    if frame.empty:
        raise InputError(f"{path}: sacct's list of jobs is empty")
    lines = frame.pop("line").to_numpy()
    for field in _DATES:
        frame[field] = pd.to_datetime(frame[field], unit="s", utc=True)
    table = frame_table(path, frame, "sacct", list(frame.columns))
    return dataclasses.replace(table, lines=lines, row_name="line")
