"""Traces that come as a data frame, or as a Parquet file."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.traces import read_trace

JOBS = [["7", 0, 1, 1.125], ["8", 90, 2, 3723]]
FRAME = pd.DataFrame(JOBS, columns=["job_id", "submit_time", "num_gpus", "duration"])
DATES = pd.to_datetime(["2024-10-27 00:59:00", "2024-10-27 01:00:30"])
FORMS = {
    "plain": FRAME,
    "ids as the index": FRAME.assign(job_id=[7, 8]).set_index("job_id"),
    "ids as floats": FRAME.assign(job_id=[7.0, 8.0]),
    "unsorted": FRAME[::-1],
    "text": FRAME.astype(str),
    "objects": FRAME.astype(object).assign(duration=[Decimal("1.125"), Decimal(3723)]),
    "categories": FRAME.astype("category"),
    "nullable": FRAME.assign(max_gpus=[None, 4]).convert_dtypes(),
    "times": FRAME.assign(submit_time=DATES, duration=pd.to_timedelta([1125, 3723000], "ms")),
    "arrow": FRAME.assign(submit_time=DATES).convert_dtypes(dtype_backend="pyarrow"),
    "a clock change": FRAME.assign(submit_time=DATES.tz_localize("UTC").tz_convert("Europe/Oslo")),
    # As text, the comma would be taken for the table's decimal mark.
    "a comma in a name": FRAME.assign(group=["0,5", "x"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_and_its_parquet_file_read_like_the_csv_file(tmp_path, form):
    before = FORMS[form].copy()
    before.to_parquet(tmp_path / "jobs.parquet")
    for source in (FORMS[form], tmp_path / "jobs.parquet"):
        assert read_trace(source).jobs[FRAME.columns].to_numpy().tolist() == JOBS
    pd.testing.assert_frame_equal(FORMS[form], before)


def test_a_scenario_takes_a_frame():
    frame = FRAME.rename(columns={"num_gpus": "Cards"})
    trace = sj.make_scenario(trace=frame, read={"columns": {"num_gpus": "Cards"}}).trace
    assert (str(trace.path), trace.jobs["num_gpus"].tolist()) == ("<data frame>", [1, 2])


BAD = {
    ", row 1: duration must not be negative, but is '-5'": FRAME.assign(duration=[1, -5]),
    ", row 31: duration must be a number": FRAME.assign(duration=[1, np.nan]).set_axis([30, 31]),
    ", row 0: num_gpus must be from": FRAME.assign(num_gpus=[np.inf, 1]).set_axis(["a", "b"]),
    ", row 0: duration must be a number": FRAME.assign(duration=DATES),
    ", row 1: job '8' has min_gpus 3": FRAME.assign(min_gpus=[1, 3]),
    ": missing column duration": FRAME.drop(columns="duration"),
    ": does not have the columns": pd.DataFrame(np.ones((2, 4))),
    ": column duration appears twice": FRAME.assign(Duration=1),
    ": has columns but no rows": FRAME[:0],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_frame_is_named_with_its_row(message):
    with pytest.raises(sj.InputError, match=f"^<data frame>{message}"):
        read_trace(BAD[message])
