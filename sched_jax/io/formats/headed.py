"""Traces that are a table with a header: one row a job, recognised by the columns."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError
from ...workload.jobs import MAX_SECONDS, MIN_SECONDS
from ..table import Table, normal
from .records import OPTIONAL_TEXT, SECONDS_IN, ReadSpec, Records, numbered, reject_day_numbers


class _Layout(NamedTuple):
    required: Mapping[str, str]  # the file's column for each of ours
    optional: Mapping[str, str] = {}
    marks: tuple[str, ...] = ()  # further columns that it must have
    unused: tuple[str, ...] = ()  # and those that nobody need be told are ignored


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COMMON = _same("job_id", "submit_time", "duration")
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
    "alibaba_2020": _Layout(_TIRESIAS, marks=("num_inst",), unused=("num_cpu",)),
    "alibaba_2023": _Layout(
        {
            "job_id": "name",
            "submit_time": "creation_time",
            "start_time": "scheduled_time",
            "end_time": "deletion_time",
            "num_gpus": "num_gpu",
        },
        {"state": "pod_phase", "vc": "qos"},
        marks=("gpu_milli",),
        unused=("cpu_milli", "memory_mib"),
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
_WITH_FRACTIONS = ("alibaba_2020", "mapped")


def _mapped(spec: ReadSpec) -> _Layout:
    given = {ours: normal(theirs) for ours, theirs in spec.columns.items()}
    by_ends = "duration" not in given and not given.keys().isdisjoint({"start_time", "end_time"})
    length = _same("start_time", "end_time") if by_ends else _same("duration")
    return _Layout(_same("submit_time", "num_gpus") | length | given, _same("job_id"))


def layouts(spec: ReadSpec) -> dict[str, list[str]]:
    """The columns to look for, by format."""
    known = {"mapped": _mapped(spec)} if spec.columns else _LAYOUTS
    return {name: [*layout.required.values(), *layout.marks] for name, layout in known.items()}


def read(table: Table, spec: ReadSpec) -> Records:
    layout = _mapped(spec) if spec.columns else _LAYOUTS[table.layout]
    optional = _same(*_LEAST_AND_WHOLE, *OPTIONAL_TEXT) | dict(layout.optional)
    names = {k: name for k, name in optional.items() if name in table.columns} | dict(
        layout.required
    )
    unit = SECONDS_IN[spec.time_unit]
    jobs = numbered(table, names.get("job_id"))
    submit_unit = 1e-6 if table.layout == "helios_slice" else unit
    jobs["submit_time"] = table.instants(names["submit_time"], unit=submit_unit)
    if table.layout in ("philly", "helios", "acme"):
        reject_day_numbers(table, names["submit_time"], jobs["submit_time"])
    whole = table.layout not in _WITH_FRACTIONS
    jobs["num_gpus"] = table.numbers(names["num_gpus"], whole=whole, high=1e9)
    jobs["duration"] = _durations(table, names, unit)
    for key, (low, whole) in _LEAST_AND_WHOLE.items():
        if key in names:
            lacks = key not in layout.required or table.layout == "mapped"
            jobs[key] = table.numbers(names[key], low=low, high=1e9, whole=whole, optional=lacks)
    for key in names.keys() & OPTIONAL_TEXT:
        jobs[key] = table.text(names[key])
    if table.layout == "pollux":
        table.reject(jobs["model"] == "", names["model"], "must be given")

    used = {*names.values(), *layout.marks, *layout.unused}
    records = Records(
        table.layout,
        jobs,
        ignored_columns=tuple(column for column in table.columns if column not in used),
        has_dates=table.has_dates(names["submit_time"]),
    )
    _apply_quirks(table, records, spec)
    if "start_time" in names and "duration" not in names:
        records.skip(jobs["duration"].isna(), "no start or end")
    return records


def _durations(table: Table, names: Mapping[str, str], unit: float) -> np.ndarray | float:
    if "duration" in names:
        return table.numbers(names["duration"], high=MAX_SECONDS, clock=True, unit=unit)
    if "end_time" not in names:
        return np.nan
    start, end = (
        table.instants(names[k], optional=True, unit=unit) for k in ("start_time", "end_time")
    )
    table.reject(end < start, names["end_time"], f"must not be before {names['start_time']}")
    return np.asarray(end - start)


def _apply_quirks(table: Table, records: Records, spec: ReadSpec) -> None:
    jobs: pd.DataFrame = records.jobs
    if table.layout == "alibaba_2020":
        jobs["num_gpus"] *= table.numbers("num_inst", whole=True, high=1e6)
    if table.layout == "alibaba_2023":
        shared = (jobs["num_gpus"] > 0) & (table.numbers("gpu_milli") < 1000)
        if shared.any():
            records.notes.append(
                f"{shared.sum():,} pods ask for part of a GPU, and get a whole one."
            )
    if "expect_time_list" in table.columns and spec.time_unit == "s":
        records.notes.append("Chronus counts in minutes: read.time_unit=min makes them so.")
    if table.layout == "helios_slice" and spec.time_unit != "s":
        raise InputError(f"{table.path}: this format has its own units; leave read.time_unit out")
