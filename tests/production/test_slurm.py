"""The policy `slurm` against recordings of a real one, and an operator's way from its files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.traces import read_trace

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.csv"))
MULTIFACTOR = {"weight_age": 1000, "weight_job_size": 1000, "max_age": 600}
SLURM_CONF = """\
PriorityType=priority/multifactor
PriorityWeightAge=1000
PriorityWeightQOS=5000 # comment
PriorityWeightPartition=10
PriorityMaxAge=1-12
PriorityDecayHalfLife=30:00
SchedulerParameters=bf_continue,bf_window=2880
NodeName=n[1-4] Gres=gpu:v100:4
"""
SACCT = """\
JobID|User|Account|QOS|State|Submit|Start|Elapsed|Timelimit|AllocTRES
1|ann|<b>vision|normal|COMPLETED|2024-03-01T08:00:00|2024-03-01T08:00:00|01:00:00|02:00:00|gres/gpu=16
2|bob|speech|normal|COMPLETED|2024-03-01T08:10:00|2024-03-01T09:30:00|00:30:00|UNLIMITED|gres/gpu=4
3|bob|speech|high|TIMEOUT|2024-03-01T08:20:00|2024-03-01T09:00:00|00:30:00|30:00|gres/gpu=16
4|ann|<b>vision|normal|COMPLETED|2024-03-02T08:00:00|Unknown|00:01:00|1-00:00:00|gres/gpu=1
"""


def replay(trace, **knobs):
    scenario = sj.make_scenario(trace=trace, physics="ideal", cluster={"nodes": 8})
    return sj.compare(scenario, {"slurm": sj.make_policy("slurm", **knobs)}).jobs


def starts(rows, **knobs):
    columns = ["submit_time", "num_gpus", "duration", "time_limit", "user"]
    trace = pd.DataFrame([(*row, "one")[:5] for row in rows], columns=columns)
    trace = trace.assign(start_time=0).reset_index(names="job_id")
    return replay(trace, **knobs)["start_time"].tolist()


def test_a_job_is_backfilled_only_if_its_limit_delays_nobody():
    rows = [(0, 24, 100, 200), (1, 32, 50, 60), (2, 8, 10, 300), (3, 8, 10, 100)]
    assert starts(rows) == [0, 100, 150, 3]
    assert starts(rows, backfill=False) == [0, 100, 150, 150]


def test_a_job_waits_for_a_node_that_can_hold_it_whole():
    rows = [*[(0, 3, 100 + n, 200) for n in range(8)], (1, 2, 10, 20)]
    assert starts(rows)[-1] == 100


def test_each_factor_of_priority_reorders_the_queue():
    rows = [(0, 32, 100, 200, "a"), (0, 1, 1, 200, "b"), (150, 32, 99, 200, "a")]
    rows += [(151, 20, 10, 20, "a"), (152, 32, 10, 20, "a"), (153, 24, 10, 20, "b")]
    for knobs, order in [
        ({}, [0, 1, 2]),
        ({"weight_job_size": 1000}, [1, 2, 0]),
        ({"weight_job_size": 1000, "favor_small": True}, [0, 2, 1]),
        ({"weight_job_size": 1000, "weight_age": 1e9}, [0, 1, 2]),
        ({"weight_fairshare": 1000}, [2, 0, 1]),
    ]:
        assert np.argsort(starts(rows, **knobs)[3:]).tolist() == order, knobs


def agreement(paths):
    """Gives the ratio of mean waits, and the share of starts within 10 s, over some recordings."""
    tables = []
    for path in paths:
        trace = pd.read_csv(path).rename(columns={"slurm_start": "start_time"})
        tables.append(replay(trace, **(MULTIFACTOR if "multifactor" in path.name else {})))
    jobs = pd.concat(tables)
    wait = jobs["start_time"] - jobs["submit_time"]
    return wait.mean() / jobs["real_wait"].mean(), ((wait - jobs["real_wait"]).abs() <= 10).mean()


def test_the_mean_wait_is_that_of_a_real_slurm(shared):
    everything = [*RECORDINGS, shared / "data/slurm_backfill/jobs.csv"]
    for path in everything:
        print(path.stem, np.round(agreement([path]), 2))
    for paths in (RECORDINGS, everything):
        ratio, share = agreement(paths)
        print(len(paths), "together", np.round([ratio, share], 2))
        assert len(paths) >= 5 and ratio == pytest.approx(1, abs=0.1) and share > 0.6


def test_sacct_gives_limits_accounts_and_real_waits(tmp_path):
    (tmp_path / "sacct.txt").write_text(SACCT)
    jobs = read_trace(tmp_path / "sacct.txt").jobs
    np.testing.assert_equal(jobs["time_limit"].tolist(), [7200, np.nan, 1800, 86_400])
    np.testing.assert_equal(jobs["real_wait"].tolist(), [0, 4800, 2400, np.nan])
    assert jobs["tenant"][1] == "speech"
    with pytest.raises(sj.InputError, match="unknown QOS 'hihg'"):
        sj.make_scenario(trace=tmp_path / "sacct.txt", read={"qos": {"hihg": 2}})


def test_slurm_conf_sets_the_knobs_and_can_be_scaled(tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM_CONF)
    scenario = sj.make_scenario(cluster={"file": tmp_path / "slurm.conf", "scale": 1.25})
    policy = sj.make_policy("slurm", scenario)
    assert (policy.weight_age, policy.weight_qos, policy.bf_window) == (1000, 5000, 172_800)
    assert (policy.max_age, policy.decay_half_life) == (36 * 3600, 1800)
    assert any("PriorityWeightPartition" in note for note in scenario.cluster.layout.notes)
    cluster = scenario.cluster.build()
    assert (cluster.num_gpus, cluster.gpu_types) == (20, ("v100",))


@pytest.mark.slow
def test_an_operator_sees_real_waits_beside_replayed_ones(command, tmp_path):
    (tmp_path / "sacct.txt").write_text(SACCT)
    (tmp_path / "slurm.conf").write_text(SLURM_CONF)
    keys = ["trace=sacct.txt", "cluster.file=slurm.conf", "physics=ideal", "read.qos.high=10"]
    keys += ["policies=[slurm]", "tenants.by=tenant", "cluster.scale=1,1.25", "out=what_if"]
    status, out, err = command("compare", "-m", *keys)
    assert status == 0, err
    rows = [line.split() for line in out.splitlines() if line.endswith(("4,320", "%"))]
    real, replayed, _, larger = rows
    assert real[3] == replayed[1] == "2,400" and larger[1] == "800"
    assert command("report", "runs=what_if")[0] == 0
    page = (tmp_path / "what_if/report.html").read_text()
    assert "real (the log)" in page and "cluster.scale=1.25" in page
    assert "&lt;b&gt;vision" in page and "<b>vision" not in page
    assert (tmp_path / "what_if/waits.pdf").exists()
