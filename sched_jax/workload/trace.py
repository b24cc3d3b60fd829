"""The jobs of a trace as they were read, before they are fitted to a cluster."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..cluster.layout import PartitionTimes
from ..errors import InputError

ANY_PARTITION = "*"  # for a job that may span partitions; '' is the default one
_GRACE = 300.0  # seconds for which Slurm may let a job run past its limit


@dataclass(frozen=True, eq=False)
class Trace:
    """A trace's jobs, one to a row in order of submission. What the file omits is NaN or ''.

    `num_gpus` is a whole number. These columns are there only if some job needs them:

    - `gpu_share`: the share of one GPU, with 1 for whole GPUs and 0 for a job with none.
    - `cpus` and `memory_gb`: what the whole job needs, on all its nodes together.
    """

    path: Path  # `<data frame>` if the jobs came from one
    format: str
    jobs: pd.DataFrame
    skipped: dict[str, int]  # rows, by reason
    ignored_columns: tuple[str, ...]
    notes: tuple[str, ...]  # on how its format was taken
    first_submit: str | float  # as the file has it
    labels: dict[str, dict[str, int]]  # how many jobs have each `state`, and each `vc`
    encoding: str | None = None  # of a text file
    row_name: str = "line"  # what the column `line` counts
    ignored_limits: tuple[str, ...] = ()  # on where jobs run, which `read.ignore` lifts

    def text(self, column: str) -> pd.Series:
        """Gives a column of names, which are all '' if the trace lacks it."""
        return self.jobs.get(column, pd.Series("", self.jobs.index))

    def numbers(self, column: str) -> np.ndarray:
        """Gives a column of numbers, which are all NaN if the trace lacks it."""
        return np.asarray(self.jobs.get(column, np.full(len(self.jobs), np.nan)), np.float64)

    @property
    def gpus(self) -> np.ndarray:
        """Each job's GPUs, with a share of one as a fraction."""
        return np.asarray(self.jobs["num_gpus"] * self.jobs.get("gpu_share", 1))

    @property
    def remarks(self) -> list[str]:
        """The notes for the user on how the file was read."""
        counts = ", ".join(f"{count:,} with {reason}" for reason, count in self.skipped.items())
        lists = {"Skipped rows": counts, "Ignored columns": ", ".join(self.ignored_columns)}
        return [*(f"{title}: {items}." for title, items in lists.items() if items), *self.notes]

    def with_partition_limits(self, times: Mapping[str, PartitionTimes]) -> "Trace":
        """Gives each job without a time limit that of its partition, unless it ran for longer."""
        jobs = self.jobs
        partition = self.text("partition" if "partition" in jobs else "vc")
        partition = partition.str.replace(",.*", "", regex=True)  # the first of several
        limits = given = jobs.get("time_limit", pd.Series(np.nan, jobs.index))
        # Slurm records a DefaultTime as the job's own limit, so Partition_Limit is the MaxTime.
        for key in ("max_time",) if self.format == "sacct" else ("default_time", "max_time"):
            limit = partition.map({name: getattr(own, key) for name, own in times.items()})
            limits = limits.fillna(limit.astype(float).mask(jobs["duration"] > limit + _GRACE))
        if not (count := limits.count() - given.count()):
            return self
        note = f"{count:,} jobs have no time limit of their own, and get their partition's."
        return dataclasses.replace(
            self, jobs=jobs.assign(time_limit=limits), notes=(*self.notes, note)
        )

    def reject(self, bad: np.ndarray, reason: str) -> None:
        """Raises an error that names the first bad job. `reason` may use its columns in braces."""
        if bad.any():
            job = self.jobs[bad].sort_values("line").iloc[0]
            more = f" ({bad.sum() - 1:,} more jobs too)" if bad.sum() > 1 else ""
            raise InputError(
                f"{self.path}, {self.row_name} {job['line']}: job {job['job_id']!r} "
                f"{reason.format(**job)}{more}"
            )
