"""The edges of a log's period: earlier jobs, runaway jobs and the pieces that `sacct -T` cuts."""

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace
from sched_jax.scenario.simulator import build

HOUR, DAY = 3600, 86_400
BEGINS = pd.Timestamp("2025-03-03")
COLUMNS = ["JobID", "State", "Submit", "Start", "ElapsedRaw", "TimelimitRaw"]
RENAMED = {"job_id": "JobID", "submit_time": "Submit", "start_time": "Start", "num_gpus": "GPUs"}
RENAMED |= {"duration": "ElapsedRaw", "time_limit": "TimelimitRaw"}
WEEK = [(100 + n, "COMPLETED", n * HOUR, n * HOUR, 4 * HOUR, 300) for n in range(168)]


@pytest.fixture(params=["sacct", "a table made from it"])
def keys(request):
    return {} if request.param == "sacct" else {"columns": RENAMED}


def log(rows):
    """Makes a log of jobs with 8 GPUs. The rows' times are in seconds from `BEGINS`."""
    frame = pd.DataFrame(rows, columns=COLUMNS).assign(AllocTRES="gres/gpu=8", GPUs=8)
    dates = {key: BEGINS + pd.to_timedelta(frame[key], "s") for key in ("Submit", "Start")}
    return frame.assign(**dates)


def read(rows, **keys):
    return read_trace(log(rows), ReadSpec.of(keys))


def test_earlier_jobs_arrive_with_what_they_had_left(keys):
    waiting = (1, "COMPLETED", -21 * DAY, 2 * HOUR, HOUR, 120)
    running = (2, "COMPLETED", -9 * DAY, -2 * DAY, 2 * DAY + HOUR, 3 * 1440)
    trace = read([waiting, running, *WEEK], **keys)
    found = trace.jobs[["job_id", "submit_time", "duration", "time_limit", "real_wait"]]
    assert found[:3].to_numpy().tolist() == [
        ["2", 0, HOUR + 1, DAY + 1, 0],
        ["1", 1, HOUR, 2 * HOUR, 2 * HOUR],
        ["100", 1, 4 * HOUR, 5 * HOUR, 0],
    ]
    assert "seems to begin at 2025-03-03 00:00:00" in " ".join(trace.notes)


def test_an_earlier_job_dilutes_neither_the_load_nor_a_load_that_is_asked_for():
    frame = log([(1, "COMPLETED", -21 * DAY, HOUR, 60, 5), *WEEK])
    assert build(sj.make_scenario(trace=frame))[1].offered_load == pytest.approx(0.5, rel=0.01)
    submit = build(sj.make_scenario(trace=frame, load=0.5))[1].table.submit.to_float64()
    assert submit[-1] - submit[1] == pytest.approx(167 * HOUR, rel=0.01)


def test_an_earlier_job_is_found_without_its_start():
    frame = log([(1, "COMPLETED", -21 * DAY, HOUR, 60, 5), *WEEK]).drop(columns="Start")
    jobs = read_trace(frame).jobs
    assert (jobs["submit_time"].max(), jobs["duration"][0]) == (167 * HOUR, 60)


@pytest.mark.parametrize("seed", range(5))
def test_a_week_cut_from_a_busy_year_has_the_load_of_that_week(seed):
    random = np.random.default_rng(seed)
    submit = np.sort(random.uniform(-60 * DAY, 7 * DAY, 10_000)).round()
    start = submit + random.lognormal(7, 2.5, len(submit)).round()
    end = start + random.lognormal(9, 1.5, len(submit)).round() + 1
    rows = zip(range(10_000), ["COMPLETED"] * 10_000, submit, start, end - start, strict=True)
    trace = read([(*row, np.nan) for row, ends in zip(rows, end, strict=True) if ends > 0])
    load = trace.jobs["duration"].sum() / trace.jobs["submit_time"].max()
    true = (end - start.clip(0))[end > 0].sum() / (7 * DAY)
    assert submit[end > 0].min() < -7 * DAY and load == pytest.approx(true, rel=0.06)


@pytest.mark.parametrize(
    ("first", "keys"),
    [
        ((1, "COMPLETED", -21 * DAY, -21 * DAY, 60, 5), {}),  # it ended, so the log covers its time
        ((1, "COMPLETED", -5 * HOUR, -5 * HOUR, DAY, 1440), {}),
        ((1, "COMPLETED", -21 * DAY, HOUR, 60, 5), {"start": "2025-01-01"}),
    ],
)
def test_a_log_that_may_be_whole_is_left_alone(first, keys):
    jobs = read([first, *WEEK], **keys).jobs
    assert (jobs["submit_time"][1], jobs["duration"][0]) == (-first[2], first[4])


def test_read_start_and_end_count_from_the_beginning_of_the_period():
    jobs = read([(1, "COMPLETED", -21 * DAY, HOUR, 60, 5), *WEEK], start=0, end=2 * HOUR).jobs
    assert jobs["job_id"].tolist() == ["100", "101"]


@pytest.mark.parametrize(
    ("state", "days", "limit", "is_runaway"),
    [
        ("RUNNING", 400, 1440, True),
        ("SUSPENDED", 3, 60, True),
        ("RUNNING", 400, np.nan, True),
        ("RUNNING", 40, np.nan, False),
        ("RUNNING", 0.5, 60, False),
        ("COMPLETED", 400, 1440, False),
    ],
)
def test_runaway_jobs_are_skipped(keys, state, days, limit, is_runaway):
    trace = read([(1, state, -days * DAY, -days * DAY, days * DAY + 60, limit), *WEEK], **keys)
    assert len(trace.jobs) == len(WEEK) + (not is_runaway)
    assert any("runaway" in note for note in trace.notes) == is_runaway


@pytest.mark.parametrize(
    ("records", "durations"),
    [
        ([("RUNNING", 0, 10, 90), ("RUNNING", 0, 100, 100), ("FAILED", 0, 200, 5)], [195]),
        ([("COMPLETED", 0, 100, 50), ("COMPLETED", 0, 10, 89)], [139]),
        ([("RUNNING", 0, 10, 190), ("COMPLETED", 0, 100, 150)], [240]),
        ([("COMPLETED", 0, 10, 240), ("RUNNING", 0, 10, 90)], [240]),
        ([("PREEMPTED", 0, 10, 90), ("PREEMPTED", 0, 100, 5), ("FAILED", 105, 300, 7)], [95, 7]),
        ([("NODE_FAIL", 0, 10, 90), ("COMPLETED", 0, 100, 50)], [90, 50]),
    ],
    ids=["three", "reversed", "overlapping", "outdated", "requeued", "run again"],
)
def test_the_pieces_of_one_run_are_one_job(records, durations):
    trace = read([(7, *record, 60) for record in records])
    assert trace.jobs["duration"].tolist() == durations and trace.jobs["real_wait"][0] == 10
    assert len(durations) + sum(trace.skipped.values()) == len(records)
    assert "RUNNING" not in trace.labels["state"]


def test_end_stands_in_for_start():
    frame = log([(7, "RUNNING", 0, 10, 90, 60), (7, "COMPLETED", 0, 100, 50, 60)])
    frame["End"] = frame.pop("Start") + pd.to_timedelta(frame["ElapsedRaw"], "s")
    assert read_trace(frame).jobs[["duration", "real_wait"]].to_numpy().tolist() == [[140, 10]]
