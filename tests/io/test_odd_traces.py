"""Ordinary traces that are easily misread. Those of `sacct` are in test_sacct.py."""

import pytest

import sched_jax as sj
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace

OWN = "job_id,submit_time,num_gpus,duration\n"
SWF = "{} {} 0 {} {} -1 -1 {} -1 -1 {} 1 1 -1 1 -1 -1 -1".format
BY_ENDS = {"submit_time": "queued", "start_time": "from", "end_time": "to", "num_gpus": "cards"}

# Each holds two jobs: 2 GPUs for 60 s, and a minute later 4 GPUs for 30 s.
# After the text come the `read.` keys, the count of skipped rows and words of a note.
JOBS = [[0, 2, 60], [60, 4, 30]]
TABLES = {
    "Acme's waits, and a job that never started": (
        "gpu_time;end_time;start_time;submit_time;duration;type;gpu_num;job_id\n"
        "1;2023-05-17 11:02:00;2023-05-17 11:01:00;2023-05-17 11:00:00;120;Eval;2;a\n"
        "1;2023-05-17 11:01:30;2023-05-17 11:01:00;2023-05-17 11:01:00;30;Eval;4;b\n"
        "1;2023-05-17 11:09:00;;2023-05-17 11:01:00;480;Eval;8;c\n",
        {},
        1,
        "The duration of 2 jobs includes their wait",
    ),
    "GPUs for each worker": (
        "submit_time,duration,cards,pods\n0,60,0.25,8\n60,30,4,1\n",
        {"columns": {"num_gpus": "cards", "num_workers": "pods"}},
        0,
        "",
    ),
    "workers that the mapping leaves out": (
        "submit_time,duration,cards,num_workers\n0,60,2,8\n60,30,4,1\n",
        {"columns": {"num_gpus": "cards"}},
        0,
        "add read.columns.num_workers=num_workers",
    ),
    "gaps and an end before its start": (
        "queued,from,to,cards\nNULL,0,9,1\n0,5,65,2\n3,,,1\n4,9,7,1\n60,60,90,4\n",
        {"columns": BY_ENDS},
        3,
        "The first row with a negative run time is line 5",
    ),
    "a submit time that was never set": (
        "timestamp,duration,num_gpus\n2017-10-01 00:00:00,60,2\n1970-01-01 08:00:00,5,1\n"
        "2017-10-01 00:01:00,30,4\n",
        {},
        1,
        "The first row with no submit time is line 3",
    ),
    "whole seconds that could be day numbers": (
        OWN + "a,45000,2,60\nb,45060,4,30\n",
        {},
        0,
        "could be a spreadsheet's day numbers",
    ),
    "seconds that look like day numbers": (
        OWN + "a,45000.5,2,60\nb,45060.5,4,30\n",
        {"time_unit": "s"},
        0,
        "",
    ),
    "a job named total": (OWN + "a,0,2,60\ntotal,60,4,30\n", {}, 0, ""),
    "totals and averages": (OWN + "1,0,2,60\n2,60,4,30\nTotal,,6,90\nMean,30,3,45\n", {}, 2, ""),
    "totals in another language": (
        OWN + "a,10,2,60\nb,70,4,30\nc,80,0,5\nGesamt,160,6,95\n",
        {},
        2,
        "",
    ),
    "parts of a GPU": (OWN + "a,0,1.1,60\nb,60,4,30\n", {}, 0, "1 jobs ask for part of a GPU"),
    "the columns of two formats": (
        "job_id,submit_time,num_gpus,duration,gpu_num\na,0,2,60,1\nb,60,4,30,1\n",
        {},
        0,
        "has the columns of helios too",
    ),
    "Chronus's deadlines": (
        "job_id,num_gpu,submit_time,duration,expect_time_list\n0,2,0,1,5-9\n1,4,1,0.5,7\n",
        {},
        0,
        "A soft deadline counts by its first time",
    ),
    "SWF with requests, parts of a run and further fields": (
        "; Computer: x\n"
        + "".join(
            SWF(*row).replace(" ", "\t") + "\tq1\n"
            for row in [(1, 0, 60, 2, 8, 1), (1, 0, 20, 2, 8, 2), (2, 60, 30, -1, 4, 1)]
        ),
        {},
        1,
        "1 jobs get the processors that they requested",
    ),
    "18 numbers without SWF's comments": (
        SWF(1, 0, 60, 2, 2, 1) + "\n" + SWF(2, 60, 30, 4, 4, 1),
        {},
        0,
        "only because its rows have 18 numbers",
    ),
    "Shockwave with grouped thousands": (
        "LM;run;dir;-n;0;14 612;2;static;1;-1,0;60;1 000\n"
        "LM;run;dir;-n;0;14 612;4;static;1;900;30;1 060\n",
        {},
        0,
        "deadlines (SLOs) are not used",
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_gives_its_jobs(tmp_path, kind):
    content, keys, skipped, note = TABLES[kind]
    (tmp_path / "jobs").write_text(content, "utf-8")
    trace = read_trace(tmp_path / "jobs", ReadSpec.of(keys))
    assert trace.jobs[["submit_time", "num_gpus", "duration"]].to_numpy().tolist() == JOBS
    assert sum(trace.skipped.values()) == skipped and note in " ".join(trace.notes)


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (OWN + "a,45719,1,5\nb,45720.75,1,5\n", {}, "day number"),
        ("timestamp,duration,num_gpus\n43017,5,1\n43018,5,1\n", {}, "day number"),
        ("queued;from;to;cards\n45719,5;45719,6;45719,7;1\n", {"columns": BY_ENDS}, "day number"),
        (OWN + "a,1700000000000,1,5\nb,1700000060000,1,5\n", {}, "read.time_unit, such as ms"),
    ],
)
def test_times_in_another_unit_are_not_read_as_seconds(tmp_path, content, keys, message):
    (tmp_path / "jobs").write_text(content, "utf-8")
    with pytest.raises(sj.InputError, match=f"line 2: .*{message}"):
        read_trace(tmp_path / "jobs", ReadSpec.of(keys))


RENAMED = {"columns": {"num_gpus": "cards"}}


@pytest.mark.parametrize(
    ("header", "limits", "keys", "note"),
    [
        ("cards,time_limit", (120, 1440), RENAMED, "read as minutes"),
        ("cards,time_limit", (2, 24), RENAMED, "read as hours"),
        ("cards,time_limit", (7200, 86_400), RENAMED, ""),
        ("cards,time_limit", ("02:00:00", "1-00:00:00"), RENAMED, ""),
        ("gpu_num,time_limit", (120, 1440), {}, "read as minutes"),
        ("num_gpus,time_limit", (120, 1440), {"limit_unit": "min"}, ""),
        ("num_gpus,TimelimitRaw", (120, 1440), {"columns": {"time_limit": "TimelimitRaw"}}, ""),
        ("num_gpus,wall_hours", (2, 24), {"columns": {"time_limit": "wall_hours"}}, ""),
    ],
)
def test_limits_are_read_in_their_own_unit(trace_file, header, limits, keys, note):
    rows = [("a", 0, 7230, 1, limits[0]), ("b", 9, 20, 1, limits[1]), ("c", 9, 20, 1, "")]
    trace = read_trace(trace_file(rows, f"job_id,submit_time,duration,{header}"), ReadSpec.of(keys))
    assert trace.jobs["time_limit"].dropna().tolist() == [7200, 86_400]
    assert note in " ".join(trace.notes) and bool(note) == bool(trace.notes)


def test_our_own_format_may_mean_its_jobs_to_overrun(trace_file):
    trace = read_trace(trace_file([("a", 0, 1, 500, 100)], OWN.strip() + ",time_limit"))
    assert trace.jobs["time_limit"].tolist() == [100] and "read.limit_unit=min" in trace.notes[0]
