"""Job by job against schedules that other simulators computed."""

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj

OPTIMISED = True
LAS = {"thresholds": [3250, 7200], "whole_seconds": True}
CASES = {
    "fifo_blocking_60": ("fifo", {}, 2, 4),
    "fifo_blocking_philly2000": ("fifo", {}, 8, 8),
    "fifo_skipping_60": ("fifo_skip", {}, 2, 4),
    "fifo_skipping_philly1511": ("fifo_skip", {}, 20, 8),
    "las_gpu_corrected_philly422": ("tiresias", LAS, 8, 8),
    "las_time_philly1435": ("tiresias", LAS | {"count_gpus": False}, 6, 8),
    "sjf_blocking_philly2000": ("sjf", {}, 8, 8),
    "sjf_skipping_philly2000": ("sjf_skip", {}, 8, 8),
    "srsf_60": ("srsf", {}, 2, 4),
    "srsf_philly1511": ("srsf", {}, 20, 8),
    "srsf_philly5000": ("srsf", {}, 8, 8),
    "srtf_60": ("srtf", {}, 2, 4),
    "srtf_philly2000": ("srtf", {}, 8, 8),
    "srtf_philly422": ("srtf", {}, 8, 8),
}


def test_every_case_is_covered(shared):
    assert {path.name for path in (shared / "reference").iterdir()} == set(CASES)


@pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
@pytest.mark.parametrize("offset", [0, 1_700_000_000])
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c.endswith("_60") else pytest.mark.slow) for c in CASES]
)
def test_schedule(shared, tmp_path, case, offset):
    name, knobs, nodes, gpus_per_node = CASES[case]
    jobs = pd.read_csv(shared / "reference" / case / "jobs.csv")
    jobs.assign(submit_time=jobs.submit_time + offset).to_csv(tmp_path / "jobs.csv", index=False)
    scenario = sj.make_scenario(
        trace=tmp_path / "jobs.csv",
        physics="ideal",
        knowledge="oracle",
        cluster={"nodes": nodes, "gpus_per_node": gpus_per_node},
    )
    got = sj.compare(scenario, {name: sj.make_policy(name, **knobs)}).jobs
    expected = pd.read_csv(shared / "reference" / case / "expected.csv", dtype={"job_id": str})
    assert sorted(got.job_id) == sorted(expected.job_id)
    expected = expected.set_index("job_id").loc[list(got.job_id)] - jobs.submit_time.min()
    for column in ("start_time", "end_time"):
        np.testing.assert_allclose(got[column], expected[column], rtol=0, atol=0.01)
