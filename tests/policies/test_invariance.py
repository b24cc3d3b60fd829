"""Changes that must change nothing, under every policy, on seeded random traces."""

import functools

import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.registry import POLICIES
from sched_jax.run.comparison import Comparison

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", [1, 2, 3])]
JOBS, NODES = 48, ["n10", "n11", "n12", "n13"]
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


def jcts(jobs, names=tuple(POLICIES), *, pause=8, window=None, nodes=NODES, **sections):
    sections = {"tenants": {"by": "tenant"}, "cluster": {"nodes": len(nodes)}} | sections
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
    tenants = {"quotas": 4 * len(NODES), "borrow": borrow}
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


def test_times_that_are_64_times_as_long(seed):
    jobs, names = trace(seed), [name for name in POLICIES if name not in ("slurm", *LEARNED)]
    jobs[["submit_time", "duration", "deadline"]] *= 64
    assert not differing(jcts(jobs, pause=8 * 64)[names] / 64, plain(seed), 1e-4)
