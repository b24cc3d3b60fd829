"""Changes that must change nothing, under every policy, on seeded random traces."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.registry import POLICIES
from sched_jax.run.comparison import Comparison

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", [1, 2, 3])]
JOBS, NODES = 48, 4
LEARNED = ["dars", "meta", "harmony", "least_interference"]


def trace(seed):
    random = np.random.default_rng(seed)
    gpus, duration = random.choice([1, 2, 4, 8], JOBS), np.ceil(random.lognormal(7, 1.2, JOBS))
    is_elastic = random.random(JOBS) < 0.5
    columns = {
        "submit_time": np.cumsum(np.ceil(random.exponential(400, JOBS))),
        "num_gpus": gpus,
        "min_gpus": np.where(is_elastic, 1, gpus),
        "max_gpus": np.where(is_elastic, 8, gpus),
        "duration": duration,
        "deadline": np.where(random.random(JOBS) < 0.5, 3 * duration, np.nan),
        "user": random.choice(list("uvwxy"), JOBS),
        "tenant": random.choice(list("abc"), JOBS),
    }
    return pd.DataFrame(columns).reset_index(names="job_id")


def jcts(jobs, names=tuple(POLICIES), *, pause=8, window=None, **sections):
    sections = {"tenants": {"by": "tenant"}, "cluster": {"nodes": NODES}} | sections
    scenario = sj.make_scenario(
        "pollux",
        trace=jobs,
        physics={"pause": pause},
        knowledge="online",
        estimator={"predictor": None},
        **sections,
    )
    table = Comparison(scenario, list(names)).run(first_window=window).jobs
    table["jct"] = table["end_time"] - table["submit_time"]
    return table.pivot(index="job_id", columns="policy", values="jct")


@functools.cache
def plain(seed):
    return jcts(trace(seed))


def differing(found, expected, rtol=0.0):
    return [name for name in found if not np.allclose(found[name], expected[name], rtol, 0)]


@pytest.mark.parametrize("borrow", [True, False])
def test_a_quota_that_cannot_bind(seed, borrow):
    tenants = {"quotas": 4 * NODES, "borrow": borrow}
    assert not differing(jcts(trace(seed), tenants=tenants), plain(seed), 1e-5)


def test_a_failure_rate_of_zero(seed):
    assert not differing(jcts(trace(seed), failures={"rate": 0, "repair": 60}), plain(seed))


def test_a_narrower_window(seed):
    assert not differing(jcts(trace(seed), window=16), plain(seed))


def test_other_names_for_users_and_tenants(seed):
    """The quotas bind, and the policies still differ under them."""
    quotas, renamed = {"a": 6, "b": 6, "c": 4}, dict(zip("abcuvwxy", "zyxedcba", strict=True))
    before = jcts(trace(seed), tenants={"quotas": quotas})
    after = jcts(
        trace(seed).replace(renamed), tenants={"quotas": {renamed[k]: quotas[k] for k in quotas}}
    )
    assert not differing(after, before)
    assert len(differing(before, plain(seed))) > 30
    assert before.mean().round().nunique() >= plain(seed).mean().round().nunique() - 4


def test_other_names_for_nodes(seed, tmp_path):
    """Names reach the engine only through its arrays, so equal arrays give equal runs."""
    random = np.random.default_rng(seed)
    sizes, down = random.choice([2, 4, 8], 8), random.integers(0, 8, 20)
    start = random.uniform(0, 1e4, 20)

    def arrays(names, with_names):
        pd.DataFrame({"node": names, "gpus": sizes}).to_csv(tmp_path / "nodes.csv", index=False)
        faults = pd.DataFrame({"node": names[down], "start": start, "end": start + 600})
        faults.to_csv(tmp_path / "faults.csv", index=False)
        cluster = {"file": tmp_path / "nodes.csv"} if with_names else {"nodes": 8}
        failures = {"file": tmp_path / "faults.csv"}
        sim = sj.make_sim(sj.make_scenario(trace=trace(seed), cluster=cluster, failures=failures))
        return jax.tree.map(np.asarray, jax.tree.leaves(sim))

    names = np.array([f"node{number}" for number in range(8)])
    for with_names in (True, False):
        renamed = arrays(random.permutation(names), with_names)
        np.testing.assert_equal(renamed, arrays(names, with_names))


def test_times_that_are_64_times_as_long(seed):
    jobs, names = trace(seed), [name for name in POLICIES if name not in ("slurm", *LEARNED)]
    jobs[["submit_time", "duration", "deadline"]] *= 64
    assert not differing(jcts(jobs, pause=8 * 64)[names] / 64, plain(seed), 1e-4)
