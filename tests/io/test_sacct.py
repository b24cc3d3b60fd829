"""What Slurm's `sacct` really prints: cut cells, raw delimiters, odd rows and JSON."""

import json

import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.traces import read_trace

DAY = "2024-10-27T"
T0, T1, T2 = (f"{DAY}08:0{minute}:00" for minute in range(3))
GPU = "cpu=4,gres/gpu={},node=1".format


def bars(header, *rows, delimiter="|"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [header.split(), *rows])


def fixed(header, *rows):
    """Lays rows out as sacct does by default. The header gives the widths, as in `JobID%12`."""
    names, widths = zip(*(field.split("%") for field in header.split()), strict=True)

    def cell(text, width):
        data, width = text.encode(), int(width)
        return (data if len(data) <= width else data[: width - 1] + b"+").ljust(width).decode()

    ruler = ["-" * int(width) for width in widths]
    return "".join(" ".join(map(cell, row, widths)) + " \n" for row in [names, ruler, *rows])


def as_json(job_id, submit, elapsed, gres, **more):
    times = {"submission": 1_700_000_000 + submit, "eligible": 0, "elapsed": elapsed}
    allocated = [{"type": "gres", "name": name, "count": count} for name, count in gres.items()]
    steps = [{"time": {"elapsed": 7}, "tres": {"allocated": allocated}}]
    job = {"job_id": job_id, "time": times, "tres": {"allocated": allocated}, "steps": steps}
    return job | {"state": {"current": ["COMPLETED"]}} | more


def number(value):
    return {"set": value is not None, "infinite": False, "number": value or 0}


JSON_JOBS = [
    as_json(8, 0, 60, {"gpu": 2, "gpu:a100": 2}, array={"job_id": 7, "task_id": number(0)}),
    as_json(9, 60, 30, {"gpu": 1}, het={"job_id": 9, "job_offset": number(0)}),
    as_json(10, 60, 30, {"gpu": 3}, het={"job_id": 9, "job_offset": number(1)}),
    as_json(11, 70, 5, {}, array={"job_id": 0, "task_id": number(None)}),
]

# Each holds two jobs: 2 GPUs for 60 s, and a minute later 4 GPUs for 30 s.
# After the text come the count of skipped rows and words of a note.
JOBS = [[0, 2, 60], [60, 4, 30]]
LOGS = {
    "cut ids of tasks and steps": (
        fixed(
            "Partition%9 JobID%8 AllocTRES%30 Elapsed%8 Submit%19",
            ("gpu", "1234567_1", GPU(2), "00:01:00", T0),
            ("", "1234567_1.batch", GPU(2), "00:01:00", T0),
            ("gpu", "1234567_2", GPU(4), "00:00:30", T1),
            ("", "1234567_2.0", GPU(4), "00:00:29", T1),
        ),
        2,
        "2 job ids are cut short",
    ),
    "cut ids beside raw ones": (
        fixed(
            "JobID%8 JobIDRaw%8 Submit%19 Elapsed%8 AllocTRES%30",
            ("1234567_1", "71", T0, "00:01:00", GPU(2)),
            ("1234567_1.0", "71.0", T0, "00:01:00", GPU(2)),
            ("1234567_2", "72", T1, "00:00:30", GPU(4)),
        ),
        1,
        "",
    ),
    "cut Elapsed beside Start and End": (
        fixed(
            "JobID%5 Submit%19 Start%19 End%19 Elapsed%7 AllocTRES%30",
            ("1", T0, T1, T2, "00:01:00", GPU(2)),
            ("2", T1, T1, f"{DAY}08:01:30", "00:00:30", GPU(4)),
        ),
        0,
        "End less Start",
    ),
    "cut names, and lists cut after the GPUs": (
        fixed(
            "JobID%5 JobName%10 Submit%19 Elapsed%8 AllocTRES%20",
            ("1", "größe", T0, "00:01:00", GPU(2)),
            ("2", "a very long name", T1, "00:00:30", GPU(4)),
        ),
        0,
        "Cells of jobname are cut short",
    ),
    "steps whose ids a spreadsheet took for numbers": (
        bars(
            "JobID User Submit Elapsed AllocTRES",
            (7, "ann", T0, "00:01:00", GPU(2)),
            (7, "", f"{DAY}08:00:05", "00:00:20", GPU(2)),
            ("7,1", "", f"{DAY}08:00:25", "00:00:20", GPU(2)),
            (8, "bo", T1, "00:00:30", GPU(4)),
            delimiter=";",
        ),
        2,
        "",
    ),
    "line breaks in the last field": (
        bars(
            "JobID Submit Elapsed AllocTRES Comment",
            (1, T0, "00:01:00", GPU(2), "first\n2nd | third\n\n4"),
            (2, T1, "00:00:30", GPU(4), "x\ny"),
        ),
        0,
        "more of the text",
    ),
    "bars in three fields": (
        bars(
            "WorkDir JobID JobName Submit ElapsedRaw AllocTRES Constraints",
            ("/a|b", 1, "x|y|z", T0, 60, GPU(2), "a100|h100"),
            ("/c", 2, "x", T1, 30, GPU(4), "v100|t4"),
        ),
        0,
        "",
    ),
    "shards on two nodes": (
        bars(
            "JobID Submit Elapsed AllocTRES",
            (1, T0, "01:00", "gres/shard:a100=6,gres/shard=6,node=2"),
            (2, T1, "00:30", "gres/gpu=4,gres/gpumem=80G,gres/shard=32,node=1"),
        ),
        0,
        "1 jobs share GPUs by shards",
    ),
    "GPUs in either field, by name or by number": (
        bars(
            "AllocGRES AllocTRES JobID Submit Elapsed",
            ("7696487:2,nic:1", "cpu=4", 1, T0, "00:01:00"),
            ("", GPU(4), 2, T1, "00:00:30"),
            ("nic:1", "cpu=4", 3, T1, "00:00:30"),
        ),
        1,
        "",
    ),
    "MIG slices": (
        bars(
            "JobID Submit Elapsed AllocTRES",
            (1, T0, "00:01:00", "gres/gpu:3g.40gb=4,gres/gpu=4"),
            (2, T1, "00:00:30", GPU(4)),
        ),
        0,
        "1 jobs ran on MIG slices",
    ),
    "held until Eligible": (
        bars(
            "JobID Eligible Submit Elapsed AllocTRES",
            (1, "Unknown", T0, "00:01:00", GPU(2)),
            (2, T1, "2024-10-01T00:00:00", "00:00:30", GPU(4)),
        ),
        0,
        "1 jobs arrive at Eligible",
    ),
    "running, pending and suspended": (
        bars(
            "JobID State Submit Start End Suspended AllocTRES",
            (1, "RUNNING", T0, T1, "Unknown", "00:00:00", GPU(2)),
            (2, "COMPLETED", T1, T1, T2, "00:00:30", GPU(4)),
            (3, "PENDING", T1, "Unknown", "Unknown", "00:00:00", ""),
        ),
        1,
        "1 jobs were still running",
    ),
    "a clock change": (
        bars(
            "JobID Submit Start End AllocTRES",
            (1, f"{DAY}01:00:00", f"{DAY}01:59:30", f"{DAY}01:00:30", GPU(2)),
            (2, f"{DAY}01:01:00", T0, f"{DAY}08:00:30", GPU(4)),
            (3, T0, T2, T1, GPU(4)),
        ),
        1,
        "taken for a clock change",
    ),
    "a heterogeneous job with a component of CPUs": (
        bars(
            "JobID Submit Elapsed AllocTRES",
            (1, T0, "00:01:00", GPU(2)),
            ("2+0", T1, "00:00:30", "cpu=64"),
            ("2+0.0", T1, "00:00:30", "cpu=64"),
            ("2+1", T1, "00:00:29", GPU(1)),
            ("2+2", T1, "00:00:30", GPU(3)),
        ),
        3,
        "Unless sacct ran with -D",
    ),
    "odd rows": (
        bars(
            "JobID Submit Elapsed AllocTRES",
            (5, T0, "INVALID", GPU(1)),
            (1, T0, "00:01:00", GPU(2)),
            (6, "", "00:01:00", GPU(1)),
            (7, T0, "49710-06:28:06", GPU(1)),
            (2, T1, "00:00:30", GPU(4)),
            ("Total", "", "00:02:30", ""),
        ),
        4,
        "The first row with no run time is line 2",
    ),
    **{
        f"times such as {first}": (
            bars("JobID Submit Elapsed AllocTRES", (1, first, 60, GPU(2)), (2, later, 30, GPU(4))),
            0,
            "",
        )
        for first, later in [
            ("Sun Oct 27 08:59:00 2024", "Sun Oct 27 09:00:00 2024"),
            ("20241027085900", "20241027090000"),
            (1_730_019_540, 1_730_019_600),
        ]
    },
    "JSON": (json.dumps({"meta": {}, "jobs": JSON_JOBS, "errors": []}, indent=2), 2, ""),
    "two JSON dumps, joined": (
        json.dumps({"jobs": JSON_JOBS[:1]}) + "\n" + json.dumps({"jobs": JSON_JOBS}),
        3,
        "",
    ),
    "JSON below a banner": (
        "[ann@head ~]$ sacct --json\n*** {no} entry ***\nsacct: warning: slow\n"
        + json.dumps({"jobs": JSON_JOBS}, indent=1)
        + "\nConnection to head closed.",
        2,
        "",
    ),
    "a list of JSON between a banner and a farewell": (
        f"Welcome\r\n\r\n{json.dumps(JSON_JOBS, indent=1)}\r\nlogout\r\n",
        2,
        "",
    ),
    "JSON in the first field": (
        bars(
            "AdminComment JobID Submit Elapsed AllocTRES",
            ('{"a":1}', 1, T0, "00:01:00", GPU(2)),
            ('{"a":2}', 2, T1, "00:00:30", GPU(4)),
        ),
        0,
        "",
    ),
    "ids saved as decimals": (
        bars(
            "JobID User Submit Elapsed AllocTRES",
            (401.0, "", T0, 60, GPU(2)),
            (402.0, "", T1, 30, GPU(4)),
        ),
        0,
        "",
    ),
    "ids saved as decimals, beside their steps and a task": (
        bars(
            "JobID User Submit Elapsed AllocTRES",
            ("401,0", "ann", T0, 60, GPU(2)),
            ("401,0", "", T0, 50, GPU(2)),
            ("401,1", "", T0, 10, GPU(2)),
            ("402_1", "bo", T1, 30, GPU(4)),
            ("399,0", "", T1, 10, GPU(2)),
            delimiter=";",
        ),
        3,
        "",
    ),
    "JSON, a job a line": ("\n".join(map(json.dumps, JSON_JOBS)), 2, ""),
}


def read(tmp_path, content):
    (tmp_path / "log").write_text(content, "utf-8")
    return read_trace(tmp_path / "log")


def jobs_of(trace):
    return trace.jobs[["submit_time", "num_gpus", "duration"]].to_numpy().tolist()


@pytest.mark.parametrize("kind", LOGS)
def test_each_kind_of_log_gives_its_jobs(tmp_path, kind):
    content, skipped, note = LOGS[kind]
    trace = read(tmp_path, content)
    assert (trace.format, jobs_of(trace), sum(trace.skipped.values())) == ("sacct", JOBS, skipped)
    assert note in " ".join(trace.notes)


def test_json_names_jobs_as_the_text_does(tmp_path):
    trace = read(tmp_path, LOGS["JSON"][0])
    assert trace.jobs["job_id"].tolist() == ["7_0", "9"]
    assert trace.labels["state"] == {"COMPLETED": 2}


def test_typed_columns_in_parquet(tmp_path):
    columns = {"Submit": pd.to_datetime([T0, T1]), "Elapsed": pd.to_timedelta([60, 30], "s")}
    pd.DataFrame({"JobID": [1, 2], "AllocTRES": [GPU(2), GPU(4)], **columns}).to_parquet(
        tmp_path / "log"
    )
    assert jobs_of(read_trace(tmp_path / "log")) == JOBS


def test_a_log_with_second_attempts_needs_no_advice(tmp_path):
    rows = [(1, "REQUEUED", T0, "00:01:00", GPU(2)), (1, "COMPLETED", T1, "00:00:30", GPU(4))]
    trace = read(tmp_path, bars("JobID State Submit Elapsed AllocTRES", *rows))
    assert (jobs_of(trace), trace.notes) == (JOBS, ())


ROW = ("1234567_1", T0, "12-01:02:03", "cpu=4,mem=8G,node=1,gres/gpu=16")
REFUSED = {
    "line 3: jobid must be whole.*to tell jobs from steps": (
        fixed("JobID%8 Submit%19 Elapsed%11 AllocTRES%40", ROW)
    ),
    "line 3: submit must be whole": fixed("JobID%9 Submit%14 Elapsed%11 AllocTRES%40", ROW),
    "line 3: elapsed must be whole": fixed("JobID%9 Submit%19 Elapsed%10 AllocTRES%40", ROW),
    "line 3: alloctres must be a whole list": (
        fixed("JobID%9 Submit%19 Elapsed%11 AllocTRES%30", ROW)
    ),
    "line 2: the record does not have 5 fields": (
        bars("JobID Submit Elapsed AllocTRES JobName", (*ROW, "a lost line break", *ROW, "x"))
    ),
    "not a job as sacct --json gives it": json.dumps({"jobs": [{"job_id": 1}]}),
    "line 3: JSON, but not a job": 'Welcome\n\n{"jobs": [{"job_id": 1}]}',
    "broken JSON": json.dumps({"jobs": JSON_JOBS})[:-2],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_cut_or_joined_is_never_taken_for_whole(tmp_path, message):
    with pytest.raises(sj.InputError, match=message):
        read(tmp_path, REFUSED[message])
