"""What every trace reader is given, and what it gives back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError, as_tuple, check_choice, check_count, check_flag, check_number
from ..table import Table

OPTIONAL_NUMBERS = ("min_gpus", "max_gpus", "batch_size", "priority", "target")
OPTIONAL_TEXT = ("model", "user", "group", "state", "vc")
# A trace has each of these columns only if the file gives some value of it.
TERMS = ("time_limit", "deadline", "real_wait")
OWNERS = ("tenant", "vc", "qos", "account")
NODE_TEXT = ("partition", "gpu_type", "constraint")
NODE_NUMBERS = ("num_nodes", "exclusive")
LEVELS = ("required_level", "preferred_level", "slice_level")  # of the network
POD_NUMBERS = ("gpus_per_pod", "slice_size")
NODE_LIMITS = (*NODE_TEXT, *NODE_NUMBERS, *LEVELS, *POD_NUMBERS)  # on where a job runs
NEEDS = ("gpu_share", "cpus", "memory_gb")
MAPPABLE = (
    *("job_id", "submit_time", "num_gpus", "duration", "start_time", "end_time", "num_workers"),
    *OPTIONAL_NUMBERS,
    *OPTIONAL_TEXT,
    *("time_limit", "deadline", "tenant", "qos", "account"),
    *NODE_LIMITS,
    *NEEDS,
)
SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "day": 86_400.0}


@dataclass(frozen=True, kw_only=True)
class ReadSpec:
    """The `read.` keys: how to read a trace, and which of its jobs to keep."""

    fields: tuple[str, ...] = ()  # the names of the columns, where the file has no header
    columns: Mapping[str, str] = field(default_factory=dict)  # the file's name for each of ours
    encoding: str | None = None  # of the text; by default it is detected
    time_unit: str | None = None  # of plain numbers; by default seconds, if they look so
    limit_unit: str | None = None  # of time limits; by default the unit that the run times fit
    throughputs: str | None = None  # Gavel's table, for its traces
    start: str | float | None = None  # a date, or seconds from the first submission
    end: str | float | None = None
    vc: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    max_gpus: int | None = None
    cpu_only: bool = False  # whether to keep the jobs that need CPUs or memory, but no GPU
    shards_per_gpu: float | None = None  # Slurm's `shard` count of a node, over its GPUs
    mps_per_gpu: float | None = None  # and its `mps` count
    mig: str | None = None  # whether a MIG slice is a `share` of a GPU, or a `whole` one
    ignore: tuple[str, ...] = ()  # those of `NODE_LIMITS` and `NEEDS` that are not to hold
    qos: Mapping[str, float] = field(default_factory=dict)  # the priority of each QOS; others: 1

    @staticmethod
    def of(changes: Mapping[str, Any]) -> "ReadSpec":
        for key in changes:
            check_choice("read key", key, [known.name for known in dataclasses.fields(ReadSpec)])
        given = ReadSpec(**{key: value for key, value in changes.items() if value is not None})
        if not isinstance(given.columns, Mapping):
            raise InputError("write a column as read.columns.OURS=THEIRS")
        for ours in given.columns:
            check_choice("key under read.columns", ours, MAPPABLE)
        if not isinstance(given.qos, Mapping):
            raise InputError("write a priority as read.qos.NAME=PRIORITY")
        for name, priority in given.qos.items():
            check_number(f"read.qos.{name}", priority, 0)
        for key in ("time_unit", "limit_unit"):
            if getattr(given, key) is not None:
                check_choice(f"read.{key}", getattr(given, key), SECONDS_IN)
        if given.max_gpus is not None:
            check_count("read.max_gpus", given.max_gpus, 1, 10**9)
        check_flag("read.cpu_only", given.cpu_only)
        for key in ("shards_per_gpu", "mps_per_gpu"):
            if getattr(given, key) is not None:
                check_number(f"read.{key}", getattr(given, key), 1)
        if given.mig is not None:
            check_choice("read.mig", given.mig, ("share", "whole"))

        def names(value: object) -> tuple[str, ...]:
            return tuple(part.strip() for item in as_tuple(value) for part in str(item).split(","))

        for name in names(given.ignore):
            check_choice("read.ignore", name, (*NODE_LIMITS, *NEEDS))
        return dataclasses.replace(
            given,
            ignore=names(given.ignore),
            fields=names(given.fields),
            encoding=None if given.encoding is None else str(given.encoding),
            columns={ours: str(theirs) for ours, theirs in given.columns.items()},
            vc=names(given.vc),
            state=names(given.state),
        )

    def has_needs(self, jobs: pd.DataFrame) -> pd.Series:
        """Marks the jobs that need GPUs or, with `cpu_only`, anything at all."""
        keys = ["num_gpus", "cpus", "memory_gb"] if self.cpu_only else ["num_gpus"]
        return (jobs.filter(keys) > 0).any(axis=1)


@dataclass
class Records:
    """The jobs that a reader found, and the rows that it skipped.

    `jobs` has `line`, `job_id`, `submit_time`, `num_gpus`, `duration` and optional columns.
    Here `num_gpus` may be a fraction.
    """

    format: str
    jobs: pd.DataFrame
    skipped: dict[str, int] = field(default_factory=dict)  # rows that are not in `jobs`, by reason
    notes: list[str] = field(default_factory=list)
    ignored_columns: tuple[str, ...] = ()
    has_dates: bool = False
    row_name: str = "line"  # what the column `line` counts

    def skip(self, rows: Any, reason: str) -> None:
        if rows.any():
            self.skipped[reason] = self.skipped.get(reason, 0) + int(rows.sum())
            self.jobs = self.jobs[~rows]

    def skip_odd(self, rows: Any, reason: str) -> None:
        """Skips rows that may be a mistake, and says where to look."""
        if rows.any():
            first = self.jobs["line"][rows].min()
            self.notes.append(f"The first row with {reason} is {self.row_name} {first}.")
        self.skip(rows, reason)


def numbered(table: Table, submit_time: np.ndarray, ids: str | None = None) -> pd.DataFrame:
    """Starts a table of jobs. Without a column of ids, they are the row numbers."""
    jobs = pd.DataFrame({"line": table.lines, "submit_time": submit_time})
    if ids is None:
        return jobs.assign(job_id=jobs.index.astype(str))
    job_id = table.text(ids)
    is_job = ~np.isnan(submit_time)  # the other rows will be skipped
    table.reject((job_id == "") & is_job, ids, "must be given")
    table.reject(job_id.where(is_job).duplicated() & is_job, ids, "must differ from those above")
    return jobs.assign(job_id=job_id)
