"""Philly's own `cluster_job_log`: a JSON list of jobs, each with its attempts."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import InputError
from ..table import gathered
from .json_lists import objects
from .records import Records, numbered

_COLUMNS = ["jobid", "submitted_time", "user", "vc", "status", "gpus", "start_time", "end_time"]


def _attempts(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields a row for each attempt, or for a job that has none. Only the first has the id."""
    for line, job in objects(path, text):
        try:
            about = [str(job["jobid"]), str(job["submitted_time"])]
            about += [str(job.get(key) or "") for key in ("user", "vc", "status")]
            for attempt in job["attempts"] or [{}]:
                gpus = sum(len(node["gpus"]) for node in attempt.get("detail") or ())
                times = (str(attempt.get(key) or "") for key in ("start_time", "end_time"))
                yield line, [*about, str(gpus), *times]
                about = ["", "", *about[2:]]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}, line {line}: JSON, but not a job of Philly's log, which has jobid, "
                "submitted_time and attempts, nor the output of sacct --json"
            ) from error


def read(path: Path, text: str) -> Records:
    """Reads the log. A job lasts the sum of its whole attempts, on the most GPUs that one had."""
    table = gathered(path, "philly_log", _COLUMNS, _attempts(path, text), ",")
    start, end = (table.instants(key, optional=True) for key in ("start_time", "end_time"))
    is_first = ((table.text("jobid") != "") | (table.text("submitted_time") != "")).to_numpy()
    table.reject(~is_first[:1], "jobid", "must be given")
    attempts = pd.DataFrame({"seconds": np.maximum(end - start, 0), "gpus": table.numbers("gpus")})
    totals = attempts.dropna().groupby(np.cumsum(is_first)[~np.isnan(end - start)] - 1)
    table = table.where(is_first)
    submit = table.instants("submitted_time", optional=True)
    waited = start[is_first] - submit
    jobs = numbered(table, submit, "jobid").assign(
        num_gpus=totals["gpus"].max(),
        duration=totals["seconds"].sum(),
        real_wait=np.where(waited >= 0, waited, np.nan),
        state=table.text("status"),
        **{key: table.text(key) for key in ("user", "vc")},
    )
    records = Records("philly_log", jobs, has_dates=table.has_dates("submitted_time"))
    records.skip(jobs["duration"].isna(), "no start or end")
    return records
