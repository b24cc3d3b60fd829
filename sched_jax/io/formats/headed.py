"""Traces that are a table with a header: one row a job, recognised by the columns."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError
from ...workload.jobs import MAX_SECONDS, MIN_SECONDS
from ..table import Table, normal
from .leftovers import NOT_ENDED, skip_runaways
from .limits import time_limits
from .node_limits import node_limits
from .records import NEEDS, NODE_LIMITS, OPTIONAL_TEXT, SECONDS_IN, ReadSpec, Records, numbered
from .times import instants, lengths, run_times, since
from .totals import without_totals


class _Layout(NamedTuple):
    required: Mapping[str, str]  # the file's column for each of ours
    optional: Mapping[str, str] = {}
    marks: tuple[str, ...] = ()  # further columns that it must have
    unused: tuple[str, ...] = ()  # and those that nobody need be told are ignored


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COMMON = _same("job_id", "submit_time", "duration")
_ENDS = ("start_time", "end_time")
_TIRESIAS = _COMMON | {"num_gpus": "num_gpu"}
_HELIOS = _COMMON | {"num_gpus": "gpu_num"}
_HELIOS_UNUSED = ("cpu_num", "node_num", "start_time", "end_time", "queue")
# Of two that both fit, the first is taken.
_LAYOUTS = {
    "sched_jax": _Layout(_same("job_id", "submit_time", "num_gpus", "duration")),
    "philly": _Layout(
        {"submit_time": "timestamp", **_same("duration", "num_gpus")},
        {"vc": "cluster"},
        unused=("gpu_time",),
    ),
    "pollux": _Layout(
        {
            "job_id": "name",
            "submit_time": "time",
            "model": "application",
            "num_gpus": "num_replicas",
            "batch_size": "batch_size",
        }
    ),
    "acme": _Layout(_HELIOS, marks=("type", "gpu_time"), unused=_HELIOS_UNUSED),
    "helios": _Layout(_HELIOS, unused=_HELIOS_UNUSED),
    "helios_slice": _Layout(
        {**_same("job_id", "submit_time"), "num_gpus": "num_chips", "duration": "duration_s"},
        {"vc": "tenant", "state": "final_status"},
        unused=("class", "chip_type", "num_nodes", "walltime_limit_s"),
    ),
    "alibaba_2020": _Layout(_TIRESIAS | {"num_workers": "num_inst"}, {"cpus": "num_cpu"}),
    "alibaba_2023": _Layout(
        {
            "job_id": "name",
            "submit_time": "creation_time",
            "start_time": "scheduled_time",
            "end_time": "deletion_time",
            "num_gpus": "num_gpu",
        },
        {"state": "pod_phase", "vc": "qos", "gpu_type": "gpu_spec"}
        | {"gpu_share": "gpu_milli", "cpus": "cpu_milli", "memory_gb": "memory_mib"},
        marks=("gpu_milli",),
    ),
    "alibaba_2026": _Layout(
        {
            "job_id": "job_name",
            "num_gpus": "gpu_request",
            "num_workers": "worker_num",
            **_same("submit_time", "duration"),
        },
        {"vc": "organization"},
        unused=("cpu_request",),
    ),
    "tiresias": _Layout(_TIRESIAS, {"model": "model_name"}, unused=("iterations", "interval")),
}
_LEAST_AND_WHOLE = {
    "min_gpus": (1, True),
    "max_gpus": (1, True),
    "batch_size": (1, True),
    "priority": (0, False),
    "target": (MIN_SECONDS, False),
}
_TEXT = (*OPTIONAL_TEXT, "tenant", "qos", "account")
# What a column's numbers are multiplied by, if its name gives a unit that is not ours.
_FACTORS = {"gpu_milli": 1e-3, "cpu_milli": 1e-3, "memory_mib": 2**-10}
_CHRONUS = ("expect_time_list", "best_effort")
_WORKERS = re.compile(r"(n|num_?)?(worker|inst|instance|replica|pod)s?(_num|_count)?")


def _mapped(spec: ReadSpec) -> _Layout:
    given = {ours: normal(theirs) for ours, theirs in spec.columns.items()}
    by_ends = "duration" not in given and not given.keys().isdisjoint(_ENDS)
    length = _same(*_ENDS) if by_ends else _same("duration")
    return _Layout(_same("submit_time", "num_gpus") | length | given, _same("job_id"))


def layouts(spec: ReadSpec) -> dict[str, list[str]]:
    """Lists the columns that each format must have."""
    known = {"mapped": _mapped(spec)} if spec.columns else _LAYOUTS
    return {name: [*layout.required.values(), *layout.marks] for name, layout in known.items()}


def read(table: Table, spec: ReadSpec) -> Records:
    layout = _mapped(spec) if spec.columns else _LAYOUTS[table.layout]
    optional = _same(*_LEAST_AND_WHOLE, *_TEXT, *NEEDS, "time_limit", "deadline")
    optional |= layout.optional
    optional = _same(*(key for key in NODE_LIMITS if key not in layout.unused)) | optional
    optional |= {"constraint": "constraints"} if "constraints" in table.columns else {}
    names = {key: name for key, name in optional.items() if name in table.columns}
    names |= layout.required
    used = {*names.values(), *layout.marks, *layout.unused, "start_time"}
    used |= set(_CHRONUS) if _CHRONUS[0] in table.columns else set()
    ignored = tuple(column for column in table.columns if column not in used)
    notes = _doubts(table, names, ignored)
    if _CHRONUS[0] in table.columns and spec.time_unit is None:
        spec = dataclasses.replace(spec, time_unit="min")
        notes.append("Times are read as minutes, in which Chronus counts.")

    amounts = [names[key] for key in ("num_gpus", "duration") if key in names]
    table, skipped = without_totals(table, names.get("job_id"), names["submit_time"], amounts)
    submit_unit = "us" if table.layout == "helios_slice" else spec.time_unit
    is_dated = table.layout in ("philly", "helios", "acme")
    submit = instants(table, names["submit_time"], submit_unit, None if is_dated else notes)
    jobs = numbered(table, submit, names.get("job_id"))
    has_dates = table.has_dates(names["submit_time"])
    records = Records(table.layout, jobs, skipped, notes, ignored, has_dates, table.row_name)
    if (is_odd := jobs["submit_time"].isna().to_numpy()).any():
        records.skip_odd(is_odd, "no submit time")
        table = table.where(~is_odd)
    records.jobs = records.jobs.assign(**_amounts(table, names, spec, notes))
    records.jobs = records.jobs.assign(**_terms(table, names, records, spec))
    records.jobs = records.jobs.assign(**node_limits(table, names, notes))
    _apply_quirks(table, records, spec)
    if "start_time" in names and "duration" not in names:
        records.skip(records.jobs["duration"].isna(), "no start or end")
    if table.layout == "mapped":
        skip_runaways(records, _is_open(records.jobs), spec)
    return records


def _is_open(jobs: pd.DataFrame) -> pd.Series:
    return jobs.get("state", pd.Series("", jobs.index)).str.upper().isin(NOT_ENDED)


def _amounts(
    table: Table, names: Mapping[str, str], spec: ReadSpec, notes: list[str]
) -> dict[str, Any]:
    """Reads every column but the ids and the submit times."""
    # In a log, a gap marks an odd row, to be skipped. In a workload it is the author's mistake.
    is_log = table.layout not in ("sched_jax", "pollux")
    columns: dict[str, Any] = {**_needs(table, names, spec, is_log), "duration": np.nan}
    if "duration" in names:
        columns["duration"] = table.numbers(
            names["duration"],
            low=-MAX_SECONDS if is_log else 0,
            high=MAX_SECONDS,
            optional=is_log,
            clock=True,
            unit=SECONDS_IN[spec.time_unit or "s"],
        )
    elif "end_time" in names:
        start, end = (instants(table, names[key], spec.time_unit, notes) for key in _ENDS)
        columns["duration"] = run_times(table, names["end_time"], start, end, notes)
    for key, (low, whole) in _LEAST_AND_WHOLE.items():
        if key in names:
            lacks = (table.layout, key) != ("pollux", "batch_size")
            columns[key] = table.numbers(names[key], low=low, high=1e9, whole=whole, optional=lacks)
    if table.layout == "pollux":
        table.reject(table.text(names["model"]) == "", names["model"], "must be given")
    return columns | {key: table.text(names[key]).array for key in names.keys() & _TEXT}


def _needs(
    table: Table, names: Mapping[str, str], spec: ReadSpec, is_log: bool
) -> dict[str, np.ndarray]:
    """Reads the GPUs, CPUs and memory of all a job's workers together."""
    whole = table.layout == "pollux"
    gpus = table.numbers(names["num_gpus"], whole=whole, high=1e9, optional=is_log)
    needs = {
        key: table.numbers(names[key], high=1e9, optional=True, unit=_FACTORS.get(names[key], 1))
        for key in NEEDS
        if key in names and key not in spec.ignore
    }
    if (share := needs.pop("gpu_share", None)) is not None:
        table.reject(share > 1, names["gpu_share"], "must be at most one whole GPU")
        gpus = np.where(share > 0, gpus * share, gpus)
    needs["num_gpus"] = gpus
    if "num_workers" not in names:
        return needs
    workers = table.numbers(names["num_workers"], whole=True, high=1e6, optional=True)
    return {key: each * workers for key, each in needs.items()}


def _terms(
    table: Table, names: Mapping[str, str], records: Records, spec: ReadSpec
) -> dict[str, Any]:
    """Reads the time limits, the deadlines and the waits that the jobs really had."""
    unit, notes = SECONDS_IN[spec.time_unit or "s"], records.notes
    submit, deadline = records.jobs["submit_time"].to_numpy(), names.get("deadline", "")
    ended = records.jobs["duration"].mask(_is_open(records.jobs)).to_numpy()
    columns = {
        "time_limit": time_limits(table, names.get("time_limit", ""), ended, spec, notes),
        "real_wait": since(
            table, names.get("start_time", "start_time"), submit, spec.time_unit, notes
        ),
    }
    if deadline and table.has_dates(deadline):
        return columns | {"deadline": since(table, deadline, submit, spec.time_unit, notes)}
    if not deadline and _CHRONUS[0] in table.columns:
        deadline, best_effort = _CHRONUS
        notes.append("A soft deadline counts by its first time, and rewards are not used.")
        first = table.text(deadline).str.replace("-.*", "", regex=True)
        if best_effort in table.columns:  # such jobs have no deadline
            first = first.mask(table.text(best_effort).isin(["1", "1.0"]), "")
        table = table.with_text(deadline, first)
    return columns | {"deadline": lengths(table, deadline, unit, notes)}


def _doubts(table: Table, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
    """Writes a note wherever columns that are ignored would give other jobs."""
    if table.layout == "mapped":
        return [
            f"If {names['num_gpus']} is for each worker, add read.columns.num_workers={column}."
            for column in ignored
            if _WORKERS.fullmatch(column) and "num_workers" not in names
        ]
    return [
        f"The file is read in the {table.layout} format, but has the columns of {name} too; "
        "read.columns.KEY= chooses the columns."
        for name, other in _LAYOUTS.items()
        if table.columns.keys() >= {*other.required.values(), *other.marks}
        and not set(other.required.values()).isdisjoint(ignored)
    ]


def _apply_quirks(table: Table, records: Records, spec: ReadSpec) -> None:
    if table.layout in ("acme", "helios") and table.columns.keys() >= set(_ENDS):
        _remove_waits(table, records, spec)
    if table.layout == "alibaba_2023":
        records.jobs = records.jobs.assign(num_nodes=1.0)  # a pod is never split
    if table.layout == "helios_slice" and spec.time_unit not in (None, "s"):
        raise InputError(f"{table.path}: this format has its own units; leave read.time_unit out")
    if table.layout == "acme" and not table.columns.keys() >= set(_ENDS):
        records.notes.append(
            "In Acme's Kalos log, duration includes the wait, which cannot be removed without "
            "start_time and end_time."
        )


def _remove_waits(table: Table, records: Records, spec: ReadSpec) -> None:
    """Removes the wait from durations that count from the submission, as in Acme's Kalos log."""
    start, end = (instants(table, column, spec.time_unit) for column in _ENDS)
    given, submit = (records.jobs[key].to_numpy() for key in ("duration", "submit_time"))
    run_time = np.where(np.isnan(start), 0, end - start)
    has_wait = np.abs(given - (end - submit)) < np.abs(given - run_time)
    if has_wait.any():
        records.jobs = records.jobs.assign(duration=np.where(has_wait, run_time, given))
        records.notes.append(
            f"The duration of {has_wait.sum():,} jobs includes their wait, so end_time less "
            "start_time is used."
        )
