"""Quotas, deadlines and time limits, and the policies that use them, on cases worked by hand."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace
from sched_jax.policies.gittins import gittins_indices

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
COLUMNS = ["submit_time", "num_gpus", "duration", "tenant", "time_limit", "deadline"]
NONE = np.nan
# Tenant a borrows all that b is promised, and then b wants it.
BORROWING = [(0, 4, 100, "a", 120, 100), (1, 4, 100, "a", 90, 105), (10, 4, 20, "b", NONE, NONE)]


def run(jobs, policies, columns=COLUMNS, physics=None, **sections):
    trace = pd.DataFrame(jobs, columns=columns).reset_index(names="job_id")
    cluster, physics = {"nodes": 2, "gpus_per_node": 4}, {"preset": "ideal"} | (physics or {})
    scenario = sj.make_scenario(trace=trace, physics=physics, cluster=cluster, **sections)
    return sj.compare(scenario, policies)


def ends(results, policy):
    return results.jobs.query("policy == @policy")["end_time"].round(1).tolist()


def test_idle_gpus_are_borrowed_and_reclaimed():
    results = run(BORROWING, ["fifo", "srtf"], tenants={"quotas": {"a": 4, "b": 4}})
    assert ends(results, "fifo") == ends(results, "srtf") == [100, 121, 30]
    by_tenant = results.by_tenant.query("policy == 'fifo'").set_index("tenant")
    assert by_tenant["mean_wait"].tolist() == pytest.approx([10, 0], abs=0.01)
    assert by_tenant["gpu_share"].tolist() == pytest.approx([10 / 11, 1 / 11], abs=1e-4)
    pace, row = np.array([200 / 220, 1]), results.replicas.iloc[0]
    assert row["jain_index"] == pytest.approx(pace.sum() ** 2 / (2 * pace @ pace), abs=1e-4)
    assert (row["deadline_misses"], row["over_limit"]) == (0.5, pytest.approx(1 / 3))
    assert "By tenant" in str(results) and "Jain's index" in str(results)


def test_without_borrowing_a_tenant_waits_beside_idle_gpus():
    results = run(BORROWING, ["fifo"], tenants={"quotas": 4, "borrow": False})
    assert ends(results, "fifo") == [100, 200, 30]


def test_a_policy_orders_the_jobs_within_a_quota():
    jobs = [(0, 4, 100, "a", 120, 100), (1, 4, 10, "a", 90, 105), (500, 4, 20, "b", 1, 1)]
    results = run(jobs, ["fifo", "srtf"], tenants={"quotas": 4, "borrow": False})
    assert (ends(results, "fifo"), ends(results, "srtf")) == ([100, 110, 520], [110, 11, 520])


def test_a_decision_that_ignores_the_quotas_is_cut_to_them():
    class Sneaky(sj.Policy):
        def decide(self, memory, seen, key):
            both = jnp.where(seen.now < 100, jnp.arange(2), jnp.array([-1, 1]))
            both = jnp.where(seen.now > 0, both, jnp.array([0, -1]))
            return memory, sj.Decision(jnp.repeat(both[:, None], 4, axis=1))

    results = run(BORROWING[:2], {"it": Sneaky()}, tenants={"quotas": 4, "borrow": False})
    assert ends(results, "it") == [100, 200]


@pytest.mark.parametrize("borrow", [True, False])
@pytest.mark.parametrize("quota", [4, 8])
@pytest.mark.slow
def test_a_policy_keeps_its_own_order_under_a_quota(quota, borrow):
    """With a quota of half the cluster, another tenant holds the other half."""
    jobs = [(0, quota, 10_000, "a"), (10, quota, 100, "a"), *[(0, 4, 20_000, "b")] * (quota == 4)]
    names = ["fifo", "srtf", "afs", "gavel", "themis", "tiresias", "gittins", "dars"]
    policies = {name: sj.make_policy(name) for name in names}
    policies["tiresias"] = sj.make_policy("tiresias", thresholds=[1000])
    results = run(jobs, policies, COLUMNS[:4], tenants={"quotas": quota, "borrow": borrow})
    own = results.jobs.query("tenant == 'a'").groupby("policy", observed=True)["end_time"]
    soonest = own.min().round().to_dict()
    assert soonest.pop("fifo") == 10_000 and soonest["srtf"] == soonest["afs"] == 110
    assert max(soonest.values()) < 800, soonest
    assert own.max().to_numpy() == pytest.approx(10_100)


@pytest.mark.slow
def test_a_borrower_gives_back_no_more_than_is_claimed():
    jobs = [(0, 2, 100, "a")] * 3 + [(0, 2, 100, "c"), (10, 2, 20, "b")]
    results = run(jobs, ["fifo", "slurm"], COLUMNS[:4], tenants={"quotas": {"a": 2, "b": 4}})
    assert ends(results, "fifo") == ends(results, "slurm") == [100, 100, 120, 100, 30]


class Restless(sj.Policy):
    """Serves the first job alone, and keeps moving it if it is the very first."""

    def decide(self, memory, seen, key):
        ranks = jnp.where(seen.present, seen.arrival_rank, 99)
        node = jnp.where(seen.gpu_job[0, 0] == ranks.argmin(), 1, 0)
        gpu_job = jnp.where(jnp.arange(2)[:, None] == node, ranks.argmin(), -jnp.ones((2, 4), int))
        wake_after = jnp.where(ranks.min() == 0, 0, jnp.inf)
        return memory, sj.Decision(jnp.where(seen.present.any(), gpu_job, -1), None, wake_after)


def test_a_policy_that_keeps_undoing_the_quotas_is_not_asked_for_ever():
    jobs = [(0, 4, 10, "a", NONE, NONE), (0, 4, 10, "a", NONE, NONE), (0, 4, 10, "b", NONE, NONE)]
    results = run(jobs, {"it": Restless()}, tenants={"quotas": {"a": 4, "b": 4}})
    assert results.replicas["decisions"][0] < 30


def test_a_killed_job_scores_as_one_that_must_run_again():
    jobs = [*BORROWING, (200, 1, 50, "a", 50, NONE)]
    results = run(jobs, ["fifo"], physics={"kill_at_limit": True})
    assert ends(results, "fifo") == [100, 91, 111, 250]
    assert results.jobs["killed"].tolist() == [False, True, False, False]
    row, jct = results.replicas.iloc[0], np.array([100, 90 + 100, 101, 50])
    assert row["deadline_misses"] == 0.5  # it ended in time, but unfinished
    assert row["mean_jct"] == pytest.approx(jct.mean()) and row["over_limit"] == 0.25
    assert row["mean_slowdown"] == pytest.approx(np.mean(jct / [100, 100, 20, 50]))
    lateness = 4 * (jct / [200, 200, 40, 100] - 1)
    assert row["utility"] == pytest.approx(np.mean([1, 0, 1, 1] / (1 + np.exp(lateness))))


def test_elasticflow_doubles_the_job_whose_gpu_time_grows_least():
    """The first gains more speed, but has so much work left that it would waste more GPU time."""
    sizes = {"num_gpus": 1, "min_gpus": 1, "max_gpus": 2}
    jobs = [{"remaining": 10_000, "scaling": [1, 1.9]}, {"remaining": 100, "scaling": [1, 1.5]}]
    scenario = sj.make_scenario(cluster={"nodes": 1, "gpus_per_node": 3})
    seen = sj.make_observation([job | sizes for job in jobs], scenario)
    assert sorted(sj.decide("elasticflow", seen).gpu_job.ravel()) == [0, 1, 1]


def test_sia_charges_each_model_its_own_restart_and_a_young_job_none():
    sizes = {"num_gpus": 1, "min_gpus": 1, "max_gpus": 2, "remaining": 1000}
    jobs = [("imagenet", 750), ("cifar10", 270), ("imagenet", 200)]
    seen = sj.make_observation([sizes | {"model": model, "age": age} for model, age in jobs])
    assert sj.make_policy("sia")._penalty(seen) == pytest.approx([0.75, 0.9, 1], abs=1e-4)


def test_qssf_matches_jobs_by_their_gpu_count():
    columns = ["submit_time", "num_gpus", "duration", "user"]
    jobs = [(0, 5, 1000, "u"), (1, 8, 10, "u"), (1005, 8, 500, "other")]
    jobs += [(1100, 5, 1000, "u"), (1200, 8, 10, "u")]
    policies = {"qssf": sj.make_policy("qssf", history_weight=1.0)}
    sections = {"knowledge": "online", "estimator": {"predictor": None}}
    assert ends(run(jobs, policies, columns, **sections), "qssf")[3:] == [2520, 1520]


def test_elasticflow_grows_the_job_that_would_miss_its_deadline():
    columns = ["submit_time", "num_gpus", "duration", "max_gpus", "deadline"]
    jobs = [(0, 1, 4000, 8, 2000), *[(0, 1, 1000, 8, NONE)] * 7]
    results = run(jobs, ["elasticflow", "fifo"], columns, knowledge="oracle")
    assert results.replicas["deadline_misses"].tolist() == [0, 1]


def test_qssf_learns_which_user_has_short_jobs():
    columns = ["submit_time", "num_gpus", "duration", "user"]
    jobs = [(0, 8, 1000, "slow"), (1, 8, 10, "quick"), (1005, 8, 500, "other")]
    jobs += [(1100, 8, 1000, "slow"), (1200, 8, 10, "quick")]
    policies = {"qssf": sj.make_policy("qssf", history_weight=1.0)}
    sections = {"knowledge": "online", "estimator": {"predictor": None}}
    assert ends(run(jobs, policies, columns, **sections), "qssf")[3:] == [2520, 1520]


def test_the_gittins_index_favours_a_job_just_short_of_a_common_size():
    """Jobs end in bin 2 (120 to 240 GPU-seconds) or in bin 6 (1,920 to 3,840), half in each."""
    indices = np.asarray(gittins_indices(jnp.zeros(24).at[jnp.array([2, 6])].set(1)))
    assert indices[[0, 2, 3, 6]] == pytest.approx([1 / 420, 1 / 180, 1 / 2640, 1 / 960])


def test_chronus_has_deadlines_in_minutes(shared):
    path = shared / "data/tiresias/chronus_trace_job_Philly_MIX1.csv.gz"
    jobs = read_trace(path, ReadSpec(time_unit="min")).jobs.set_index("job_id")
    assert jobs.loc["0", "deadline"] == 60 * 1105 and np.isnan(jobs.loc["2", "deadline"])
    assert jobs["deadline"].notna().mean() == pytest.approx(0.70, abs=0.01)


def test_a_column_that_a_replay_can_do_without_is_only_noted(trace_file):
    header = "job_id,submit_time,num_gpus,duration,deadline,time_limit"
    trace = read_trace(trace_file([(1, 0, 1, 5, "soon", "1:00:00"), (2, 0, 1, 5, 9, "")], header))
    assert "deadline" not in trace.jobs and trace.jobs["time_limit"][0] == 3600
    assert any("deadline is not used" in note and "line 2" in note for note in trace.notes)


def test_generated_terms_follow_their_keys():
    sim = sj.make_sim(sj.make_scenario("production", workload={"jobs": 20_000}))
    jobs = sim.source.draw(sj.replica_key(0, 0), 0)
    request = jobs.request
    assert np.isfinite(request.deadline).mean() == pytest.approx(0.7, abs=0.01)
    assert np.mean(jobs.duration / request.time_limit) == pytest.approx(0.46, abs=0.015)
    assert np.bincount(request.tenant) / 20_000 == pytest.approx([0.55, 0.22, 0.13, 0.1], abs=0.01)
    assert (request.time_limit >= jobs.duration).all()


def test_gavel_is_within_a_tenth_of_real_hardware(shared):
    """The rounds, the pause and the time between plans are those of the authors' scheduler."""
    folder = shared / "data/shockwave_physical"
    runs = pd.read_csv(folder / "jobs.csv").query("run == 'simulation'")
    trace = runs.assign(duration=runs["gpu_seconds"] / runs["gpus"]).groupby("job")
    trace = trace[["submit", "gpus", "duration"]].median().reset_index()
    trace.columns = ["job_id", "submit_time", "num_gpus", "duration"]
    physics = {"preset": "ideal", "round": 120, "pause": 20}
    scenario = sj.make_scenario(trace=trace, physics=physics, cluster={"nodes": 8})
    names = {"max_min_fairness": "max_min", "finish_time_fairness": "finish_time"}
    policies = {key: sj.make_policy("gavel", objective=names[key], replan=1000) for key in names}
    ours = sj.compare(scenario, policies).replicas.set_index("policy")["mean_jct"]
    real = pd.read_csv(folder / "summary.csv").query("run == 'physical'").set_index("policy")
    print((ours / real.loc[ours.index, "mean_jct"] - 1).round(3))
    np.testing.assert_allclose(ours, real.loc[ours.index, "mean_jct"], rtol=0.1)
