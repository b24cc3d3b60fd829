"""Traces whose columns go by position: Standard Workload Format, Gavel, Shockwave and Alibaba."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import InputError
from ...workload.jobs import MAX_SECONDS
from ..table import Table, positional_table
from ..text import read_text, text_and_encoding
from .records import ReadSpec, Records, numbered
from .times import lengths
from .totals import without_totals

_NUMBER = re.compile(r"-?\d+([.,' \u00a0\u202f]\d+)*([eE][-+]?\d+)?")
_SWF = ["job_id", "submit_time", "wait", "run_time", "processors", "", "", "requested_processors"]
_SWF += ["time_limit", "", "state", "user", "", "group", "vc", "", "", ""]
_SWF_STATES = {"0": "FAILED", "1": "COMPLETED", "5": "CANCELLED"}
_GAVEL = (
    ["job_type", "", "", "", "steps", "submit_time", "num_gpus"],
    ["job_type", "", "", "", "", "steps", "num_gpus", "priority", "target", "submit_time"],
    # Shockwave's
    [
        *("job_type", "", "", "", "", "steps", "num_gpus", "batch_mode"),
        *("priority", "target", "duration", "submit_time"),
    ],
)
_GAVEL_WORDS = ("", "job_type", "batch_mode")
_GAVEL_TABLE = "simulation_throughputs.json"
_PAI_STATES = ("Terminated", "Failed", "Running", "Waiting", "Interrupted")
_PAI_NEEDS = {
    "num_gpus": ("plan_gpu", 100),
    "cpus": ("plan_cpu", 100),
    "memory_gb": ("plan_mem", 1),
}
_PAI = {
    "job": ["job_name", "inst_id", "user", "status", "start_time", "end_time"],
    "task": [
        "job_name",
        "",
        "inst_num",
        "status",
        "start_time",
        "end_time",
        "plan_cpu",
        "plan_mem",
        "plan_gpu",
        "",
    ],
}


def read(path: Path, text: str, spec: ReadSpec) -> Records | None:
    """Reads the file in the first of these formats that fits, or gives None."""
    if table := positional_table(path, text, _SWF, _are_numbers, ";", may_have_more=True):
        return _swf(table, is_marked=text[:4096].lstrip().startswith(";"))
    for names in _GAVEL:
        if table := positional_table(path, text, names, partial(_is_gavel, names)):
            return _gavel(table, spec)
    for kind in _PAI:
        if table := _pai_table(path, text, kind):
            return _pai(table, kind, spec)
    return None


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _swf(table: Table, is_marked: bool) -> Records:
    notes = ["Each processor of this log counts as one GPU."]
    table, skipped = without_totals(table, "job_id", "submit_time", ["processors", "run_time"])
    # A job that was swapped out may have a row for each part of its run, beside its own.
    is_part = table.text("state").isin(["2", "3", "4"])
    is_part &= table.text("job_id").isin(table.text("job_id")[~is_part])
    if is_part.any():
        skipped["a part of a job's run"] = int(is_part.sum())
        table = table.where(~is_part.to_numpy())

    def known(column: str, high: float, whole: bool = False) -> np.ndarray:
        values = table.numbers(column, low=-1, high=high, whole=whole)
        return np.where(values == -1, np.nan, values)

    allocated = known("processors", 1e9, whole=True)
    requested = table.parsed("requested_processors")
    is_requested = np.isnan(allocated) & (requested > 0)
    jobs = numbered(table, known("submit_time", 1e15), "job_id").assign(
        num_gpus=np.where(is_requested, requested, np.nan_to_num(allocated)),
        duration=np.nan_to_num(known("run_time", MAX_SECONDS)),
        state=table.text("state").replace(_SWF_STATES),
        time_limit=lengths(table, "time_limit", 1, notes),
        real_wait=np.where((wait := table.parsed("wait")) >= 0, wait, np.nan),
        **{key: table.text(key).replace("-1", "") for key in ("user", "group", "vc")},
    )
    if count := int((is_requested & (jobs["duration"] > 0)).sum()):
        notes.append(f"{count:,} jobs get the processors that they requested: no others are given.")
    if not is_marked:
        notes.append(
            "The file is taken for Standard Workload Format only because its rows have 18 "
            "numbers. If it is another table, name its columns with read.columns.KEY=."
        )
    return Records("swf", jobs, skipped, notes)


def _is_gavel(names: list[str], row: list[str]) -> bool:
    flag = names.index("steps") - 2
    numbers = (cell for name, cell in zip(names, row, strict=True) if name not in _GAVEL_WORDS)
    return bool(re.match("--?[a-z]", row[flag])) and _are_numbers([row[flag + 1], *numbers])


def _gavel_throughputs(trace: Path, spec: ReadSpec) -> dict[str, float]:
    nearby = [folder / _GAVEL_TABLE for folder in trace.absolute().parents[:5]]
    path = Path(str(spec.throughputs)).expanduser() if spec.throughputs else None
    if (path := path or next((each for each in nearby if each.is_file()), None)) is None:
        raise InputError(
            f"{trace}: Gavel's jobs have steps, not durations; put its {_GAVEL_TABLE} in a folder "
            "above, or give read.throughputs=FILE"
        )
    text = read_text(path)
    try:
        return {key: float(entry["null"]) for key, entry in json.loads(text)["v100"].items()}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: is not Gavel's file of throughputs") from error


def _gavel(table: Table, spec: ReadSpec) -> Records:
    table, skipped = without_totals(table, None, "submit_time", ["num_gpus", "steps"])
    kind = table.text("job_type").str.replace("\u00a0", " ")
    gpus = table.numbers("num_gpus", whole=True, high=1e9)
    if "duration" in table.columns:
        name, duration = "shockwave", table.numbers("duration", high=MAX_SECONDS)
        notes = ["Durations are Shockwave's nominal ones, at each job's first batch size."]
    else:
        keys = pd.Series([str((job, int(count))) for job, count in zip(kind, gpus, strict=True)])
        speed = keys.map(_gavel_throughputs(table.path, spec)).astype(float)
        name, duration = "gavel", table.numbers("steps") / speed.where(speed > 0)
        notes = ["Durations are steps over Gavel's throughputs on V100."]
    if (table.parsed("target") > 0).any():
        notes.append("The jobs' deadlines (SLOs) are not used.")
    model = (
        kind.str.lower()
        .str.replace("-", "")
        .str.replace(r" \(batch size (\d+)\)", r"_b\1", regex=True)
    )
    jobs = numbered(table, table.numbers("submit_time", optional=True)).assign(
        num_gpus=gpus,
        duration=duration,
        model=model,
        priority=table.numbers("priority", optional=True, high=1e9),
    )
    records = Records(name, jobs, skipped, notes)
    records.skip(jobs["duration"].isna(), "no V100 throughput for its type and size")
    return records


def _pai_table(path: Path, text: str, kind: str) -> Table | None:
    return positional_table(path, text, _PAI[kind], lambda row: row[3] in _PAI_STATES)


def _pai(table: Table, kind: str, spec: ReadSpec) -> Records:
    """Joins Alibaba's table of jobs (submissions) to that of tasks (GPUs and run times)."""
    other = "task" if kind == "job" else "job"
    beside = table.path.with_name(table.path.name.replace(f"{kind}_table", f"{other}_table"))
    twin = None
    if beside.is_file():
        twin = _pai_table(beside, text_and_encoding(beside, encoding=spec.encoding)[0], other)
    if twin is None:
        raise InputError(
            f"{table.path}: Alibaba's table of {kind}s cannot be replayed without "
            f"pai_{other}_table.csv beside it, under a matching name"
        )
    by_job, by_task = (table, twin) if kind == "job" else (twin, table)
    start, end = (by_task.numbers(key, optional=True) for key in ("start_time", "end_time"))
    instances = by_task.numbers("inst_num", optional=True)
    needs = {
        key: instances * by_task.numbers(column, optional=True) / per_unit
        for key, (column, per_unit) in _PAI_NEEDS.items()
    }
    tasks = pd.DataFrame({**needs, "start": start, "end": end})
    totals = tasks.groupby(by_task.text("job_name")).agg(
        {**dict.fromkeys(needs, "sum"), "start": "min", "end": "max"}
    )
    totals = totals.reindex(by_job.text("job_name")).reset_index(drop=True)
    jobs = numbered(by_job, by_job.numbers("start_time", optional=True), "job_name").assign(
        **{key: totals[key] for key in needs},
        duration=np.maximum(totals["end"] - totals["start"], 0),
        user=by_job.text("user"),
        state=by_job.text("status"),
    )
    records = Records("alibaba_2020", jobs)
    records.skip(jobs["num_gpus"].isna(), f"no task in {by_task.path.name}")
    records.skip(records.jobs[["submit_time", "duration"]].isna().any(axis=1), "no start or end")
    return records
