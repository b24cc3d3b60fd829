"""The policy `slurm` against recordings of a real one. With `-s` it prints its figures."""

from pathlib import Path

import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.traces import read_trace

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")]
RECORDINGS = Path(__file__).parent / "recordings"
# The recordings without accounting are of one partition on 8 nodes, with these settings.
EVERY_SECOND = {"bf_interval": 1, "bf_resolution": 1, "calc_period": 60}
MULTIFACTOR = {"weight_age": 1000, "weight_job_size": 1000, "max_age": 600}


def replayed(scenario, **knobs):
    policy = {"slurm": sj.make_policy("slurm", scenario, **knobs)}
    jobs = sj.compare(scenario, policy, replicas=1).jobs.set_index("job_id")
    return scenario.trace.jobs.set_index("job_id").assign(
        wait=jobs["start_time"] - jobs["submit_time"]
    )


def errors(jobs):
    """Compares `wait` with `real_wait`: the means, the worst account's, and the single jobs'."""
    means = jobs.groupby(jobs.get("tenant", jobs["user"]))[["wait", "real_wait"]].mean()
    return {
        "mean": jobs["wait"].mean() / jobs["real_wait"].mean() - 1,
        "account": max(means["wait"] / means["real_wait"] - 1, key=abs),
        "starts": ((jobs["wait"] - jobs["real_wait"]).abs() <= 10).mean(),
    }


def test_it_stays_as_close_to_the_sites_as_the_manual_says():
    rows = {}
    for folder in sorted(path for path in RECORDINGS.iterdir() if path.is_dir()):
        files = [folder / name for name in ("slurm.conf", "shares.txt", "qos.txt")]
        jobs = replayed(sj.make_scenario(trace=folder / "jobs.txt.gz", cluster={"file": files}))
        again = read_trace(folder / "again.txt.gz").jobs.set_index("job_id")["real_wait"]
        rows[folder.name, "replay"] = errors(jobs)
        rows[folder.name, "again"] = errors(jobs.assign(wait=again).dropna(subset="wait"))
    table = pd.DataFrame(rows).T.unstack()
    print(table.round(3), table.abs().mean().round(3), sep="\n")
    typical = table.abs().mean()
    assert typical["mean", "replay"] < 0.15 and abs(table["mean", "replay"].mean()) < 0.1
    assert typical["account", "replay"] < 0.5
    assert typical["starts", "replay"] > 0.3


def without_accounts(paths):
    tables = []
    for path in paths:
        trace = pd.read_csv(path).rename(columns={"slurm_start": "start_time"})
        scenario = sj.make_scenario(trace=trace, physics="ideal", cluster={"nodes": 8})
        knobs = EVERY_SECOND | (MULTIFACTOR if "multifactor" in path.name else {})
        tables.append(replayed(scenario, **knobs))
        print(path.stem, errors(tables[-1]))
    print("together", together := errors(pd.concat(tables)))
    assert len(tables) >= 7 and abs(together["mean"]) < 0.1 and together["starts"] > 0.6


def test_the_mean_wait_is_that_of_a_slurm_without_accounts():
    without_accounts(sorted(RECORDINGS.glob("*.csv")))


def test_it_still_is_with_the_shared_recording(shared):
    without_accounts([*sorted(RECORDINGS.glob("*.csv")), shared / "data/slurm_backfill/jobs.csv"])
