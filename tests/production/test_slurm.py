"""The policy `slurm` on cases worked out by hand, and an operator's way from a site's files."""

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.cluster.site import Blocks, Site
from sched_jax.io.traces import read_trace
from sched_jax.policies.slurm_nodes import Shape

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
SLURM_CONF = """\
PriorityType=priority/multifactor
PriorityWeightAge=1000
PriorityWeightQOS=5000 # comment
PriorityWeightAssoc=10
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
SITE = """\
NodeName=n[1-4] Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
PartitionName=left Nodes=n[1-2] PriorityJobFactor=4
PartitionName=urgent Nodes=n[1-2] PriorityTier=9
PreemptType=preempt/qos
PreemptMode=REQUEUE
SchedulerParameters=bf_resolution=1,bf_max_job_user=3
"""
QOS = "Name|Priority|Preempt\nnormal|10|\nlow|0|\nhigh|40|\nboss|20|low\n"
SHARES = "Account|User|ParentName|Share\nbig||root|9\nsmall||root|1\n"
JOB = {"user": "ann", "tenant": "big", "partition": "all", "qos": "normal", "exclusive": 0}
# These come last and change nothing. They give every case the same arrays, and so one program.
LATE = [
    {"partition": "all,left", "qos": "low", "user": "zed"},
    {"partition": "urgent", "qos": "high"},
    {"qos": "boss"},
    {},
]


@pytest.fixture
def run(tmp_path):
    def run(rows, conf="", batching="auto", **knobs):
        """Each row has a submit time, GPUs, a duration, a limit, and perhaps other columns."""
        files = {"slurm.conf": SITE + conf, "qos.txt": QOS, "shares.txt": SHARES}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        late = [(10**5 + 10 * n, 1, 1, 60, LATE[n % 4]) for n in range(12 - len(rows))]
        keys = ("submit_time", "num_gpus", "duration", "time_limit")
        jobs = [JOB | dict(zip(keys, row, strict=False)) | (*row, {})[4] for row in rows + late]
        cluster = {"file": [tmp_path / name for name in files]}
        scenario = sj.make_scenario(
            trace=pd.DataFrame(jobs).reset_index(names="job_id"), physics="ideal", cluster=cluster
        )
        policy = {"slurm": sj.make_policy("slurm", scenario, **knobs)}
        return sj.compare(scenario, policy, replicas=1, batching=batching).jobs[: len(rows)]

    return run


@pytest.fixture
def starts(run):
    return lambda *rows, **knobs: run(*rows, **knobs)["start_time"].round(1).tolist()


def test_a_job_is_backfilled_only_if_its_limit_delays_nobody(starts):
    rows = [(0, 24, 100, 200), (1, 32, 50, 60), (2, 8, 10, 300), (3, 8, 10, 100)]
    assert starts(rows, bf_interval=0) == [0, 100, 150, 3]
    assert starts(rows, backfill=False) == [0, 100, 150, 150]
    assert starts(rows, "SchedulerParameters=bf_interval=-1,bf_max_job_user=3")[3] == 150


def test_backfill_runs_once_in_an_interval_but_the_first_in_line_never_waits_for_it(starts):
    rows = [(0, 24, 101, 900), (1, 32, 50, 60), (2, 4, 9, 60), (3, 4, 9, 60, {"user": "bob"})]
    assert starts(rows) == [0, 101, 2, 32]
    assert starts(rows, bf_interval=7) == [0, 101, 2, 9]


def test_backfill_goes_no_further_than_its_limits(starts):
    blocked = [(0, 24, 100, 900), *[(1, 32, 10, 60)] * 3]
    assert starts([*blocked, (2, 4, 9, 60)])[-1] > 100  # the fourth job of one user
    others = [*blocked, *[(2, 4, 50, 60, {"user": "bob"})] * 2]
    assert starts(others)[-2:] == [2, 2]
    assert starts(others, bf_max_job_start=1)[-2:] == [2, 32]
    assert min(starts(others, bf_max_job_test=3)[-2:]) >= 100
    far = [(0, 24, 100, 900), (1, 32, 10, 60), (2, 8, 10, 2000)]
    assert (starts(far)[-1], starts(far, bf_window=600)[-1]) == (110, 2)


def test_a_job_waits_for_nodes_that_can_hold_its_parts(starts):
    rows = [(0, 7, 100 + n, 200) for n in range(4)]
    assert starts([*rows, (1, 2, 10, 20)])[-1] == 100
    assert starts([*rows, (1, 2, 10, 20, {"num_nodes": 2})])[-1] == 1
    assert starts([*rows, (1, 1, 10, 20, {"exclusive": 1})])[-1] == 100
    alone = [(0, 4, 100, 200, {"exclusive": 1, "num_nodes": 4}), (1, 1, 10, 20)]
    assert starts(alone) == [0, 100]


def test_a_waiting_job_holds_up_only_those_that_could_use_its_partition(starts):
    left = {"partition": "left"}
    rows = [(0, 12, 100, 200, left), (1, 16, 10, 60, left), (2, 16, 9, 999), (3, 1, 9, 999, left)]
    assert starts(rows, backfill=False) == [0, 100, 2, 110]
    assert starts([rows[0], (1, 16, 10, 60, {"partition": "left,all"})]) == [0, 1]


@pytest.mark.parametrize(
    ("last", "knobs", "order"),
    [
        ({}, {}, [0, 1, 2]),
        ({}, {"weight_job_size": 1000}, [1, 2, 0]),
        ({}, {"weight_job_size": 1000, "favor_small": True}, [0, 2, 1]),
        ({}, {"weight_job_size": 1000, "weight_age": 1e9}, [0, 1, 2]),
        ({"qos": "high"}, {}, [0, 1, 2]),
        ({"qos": "high"}, {"weight_qos": 10}, [2, 0, 1]),
        ({"partition": "left"}, {}, [0, 1, 2]),
        ({"partition": "left"}, {"weight_partition": 10}, [2, 0, 1]),
        ({"partition": "urgent", "qos": "low"}, {"weight_qos": 1e6}, [2, 0, 1]),
        ({"user": "bob"}, {"weight_fairshare": 1000}, [2, 0, 1]),
    ],
)
def test_each_factor_of_priority_reorders_the_queue(starts, last, knobs, order):
    gpus = 16 if "partition" in last else 24
    rows = [(0, 32, 999, 2000), (1, 20, 10, 20), (2, 32, 10, 20), (3, gpus, 10, 20, last)]
    assert np.argsort(starts(rows, **knobs)[1:], kind="stable").tolist() == order


def test_an_account_is_ranked_before_its_users_and_by_its_shares(starts):
    def first(big_seconds, **knobs):
        """Ann of `big` and Bob of `small` have run. Then Ann and a newcomer to `small` wait."""
        rows = [(0, 32, 600, 9000, {"tenant": "small", "user": "bob"}), (1, 32, big_seconds, 9000)]
        rows += [(700, 32, 9, 60, {"tenant": "small", "user": "cyd"}), (701, 32, 9, 60)]
        return ["cyd", "ann"][np.argmin(starts(rows, weight_fairshare=1000, **knobs)[2:])]

    for fair_tree in (True, False):
        assert first(1200, fair_tree=fair_tree) == "ann"  # twice the use, of nine times the shares
    assert first(8000) == "cyd"
    assert first(1200, decay_half_life=60) == "cyd"


def test_a_job_that_ends_between_two_recalculations_is_charged_only_under_limits(starts):
    rows = [(0, 32, 200, 900), (1, 32, 200, 900, {"user": "cyd"})]
    rows += [(2, 32, 9, 60), (3, 32, 9, 60, {"user": "bob"})]
    assert starts(rows, "PriorityWeightFairshare=1000")[2:] == [400, 409]
    enforced = "PriorityWeightFairshare=1000\nAccountingStorageEnforce=limits"
    assert starts(rows, enforced)[2:] == [409, 400]


def test_a_qos_preempts_as_few_as_it_must_and_they_are_held_for_two_minutes(run):
    low = {"qos": "low"}
    rows = [(0, 16, 500, 900, low), (0, 8, 500, 900, low), (0, 8, 500, 900)]
    jobs = run([*rows, (10, 8, 20, 60, {"qos": "boss"}), (11, 8, 5, 60, {"qos": "high"})])
    assert jobs["start_time"].round().tolist() == [0, 0, 0, 10, 30]
    assert jobs["end_time"].round().tolist()[:3] == [500, 621, 500]
    wide = run([*rows, (10, 16, 20, 60, {"qos": "boss"}), (40, 32, 5, 60, {"qos": "boss"})])
    assert wide["end_time"][0] > 600 and wide["end_time"][2] == 500
    assert wide["start_time"].tolist()[3:] == [10, 500]  # it preempts only if it can then start


@pytest.mark.slow
def test_side_by_side_it_decides_the_same(run):
    draw = np.random.default_rng(0)
    rows = [
        (
            5 * n,
            draw.choice([3, 8, 12, 16]),
            draw.integers(50, 400),
            500,
            LATE[n % 4] | {"qos": qos},
        )
        for n, qos in enumerate(["low"] * 4 + ["normal", "boss"] * 2)
    ]
    serial, side_by_side = (run(rows, batching=b, weight_fairshare=100) for b in ("serial", "vmap"))
    assert (serial["end_time"] - serial["start_time"] > [row[2] + 99 for row in rows]).any()
    assert serial.equals(side_by_side)


def chosen(free, nodes, site):
    def choose(free):
        shape = Shape.of(4 * nodes, nodes, 4, np.full(len(free), 4), site, 4)
        return shape.chosen(free, site) & shape.fits(free, site, 4)

    return np.flatnonzero(jax.jit(choose)(np.array([4 * int(n) for n in free]))).tolist()


def test_nodes_are_taken_by_weight_and_then_in_the_tightest_run():
    assert chosen("11101101", 2, Site()) == [4, 5]
    assert chosen("11101101", 2, Site(node_rank=np.int32([1, 1, 0, 0, 1, 1, 1, 0]))) == [2, 7]


def test_a_job_stays_inside_the_smallest_block_that_holds_it():
    site = Site(blocks=Blocks(np.arange(12, dtype=np.int32) // 3, 4, (3, 6)))
    assert chosen("111011001000", 2, site) == [4, 5]  # the fullest block that has room
    assert chosen("011011011011", 3, site) == []
    assert chosen("111000111011", 5, site) == [6, 7, 8, 10, 11]
    assert chosen("111000111001", 5, site) == []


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
    assert any("PriorityWeightAssoc" in note for note in scenario.cluster.layout.notes)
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
