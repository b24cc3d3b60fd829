"""The lower bound against exact optima. test_contract.py sets it against every policy."""

import dataclasses
import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from test_network import TOY
from test_reference import CASES

import sched_jax as sj

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
FAST, SLOW, SLOW_SPEED = 2, 1, 0.5  # GPUs of each type, and the second's speed


def tiny_jobs(key):
    when, size, length, kind = jax.random.uniform(key, (4, 3))
    gpus, is_elastic = 1 + (3 * size).astype(int), kind < 0.5
    return {
        "submit_time": jnp.floor(60 * when),
        "num_gpus": gpus,
        "duration": 2 * jnp.floor(5 + 50 * length) + is_elastic,  # the odd ones are elastic
        "min_gpus": jnp.where(is_elastic, 1, gpus),
        "max_gpus": jnp.where(is_elastic, 3, gpus),
        "model": "toy",
    }


def optimum(jobs):
    """Tries every allocation at every arrival and completion. A step takes 1 + samples seconds."""

    def choices(job):
        sizes = (1, 2, 3) if job.duration % 2 else (job.num_gpus,)
        return [(0, 0, 0.0)] + [
            (fast, slow, (SLOW_SPEED if slow else 1) * (1 + 6) / (1 + 6 * job.num_gpus / size))
            for fast, slow in itertools.product(range(FAST + 1), range(SLOW + 1))
            if (size := fast + slow) in sizes
        ]

    @functools.cache
    def speeds(present):
        """Leaves out the allocations in which no job is faster than in some other."""
        found = {
            tuple(speed for _, _, speed in own)
            for own in itertools.product(*(choices(jobs[at]) for at in present))
            if sum(c[0] for c in own) <= FAST and sum(c[1] for c in own) <= SLOW
        }
        return [a for a in found if not any(a != b and all(map(float.__le__, a, b)) for b in found)]

    def rest(now, left):
        """Gives the least time that the jobs will yet spend in the cluster."""
        if not any(left):
            return 0
        present = tuple(at for at, job in enumerate(jobs) if left[at] and job.submit_time <= now)
        arrival = min((job.submit_time for job in jobs if job.submit_time > now), default=np.inf)
        totals = []
        for own in speeds(present):
            running = {at: speed for at, speed in zip(present, own, strict=True) if speed}
            until = min([arrival, *(now + left[at] / speed for at, speed in running.items())])
            after = (work - running.get(at, 0) * (until - now) for at, work in enumerate(left))
            later = rest(until, [work * (work > 1e-9) for work in after])
            totals.append(len(present) * (until - now) + later)
        return min(totals)

    return rest(0, [job.duration for job in jobs]) / len(jobs)


@pytest.mark.slow
def test_it_is_below_the_exhaustive_optimum_of_tiny_instances_and_near_it(tmp_path):
    model = dataclasses.asdict(TOY) | {"gpu_speed": {"fast": 1, "slow": SLOW_SPEED}}
    model |= {"compute_fixed": 1, "compute_per_sample": 1, "gradient_bytes": 0}
    # A job requests 6 samples for each GPU, and the only other batch size is far slower.
    model |= {"min_local_batch": 2, "max_local_batch": 18, "min_batch": 900, "max_batch": 900}
    (tmp_path / "toy.json").write_text(json.dumps({"format_version": 1, "models": {"toy": model}}))
    scenario = sj.make_scenario(
        cluster={"nodes": 2, "gpus_per_node": [FAST, SLOW], "gpu_type": ["fast", "slow"]},
        workload={"generator": tiny_jobs, "profiles": tmp_path / "toy.json", "model": "toy"},
        physics={"pause": 0},
    )
    results = sj.compare(scenario, ["waterfill"], replicas=60, bound=True)
    best = np.array([optimum([*own.itertuples()]) for _, own in results.jobs.groupby("replica")])
    ratios = results.replicas["lower_bound"] / best
    assert (results.replicas["mean_jct"] >= best - 0.01).all()  # the search is of the same physics
    print("bound over optimum", ratios.mean().round(2))
    assert ratios.max() <= 1 and ratios.mean() > 0.75


@pytest.fixture(scope="module")
def one_after_another(trace_file):
    trace = trace_file([(1, 0, 64, 100), (2, 0, 64, 300), (3, 1000, 64, 50)])
    # This model has one batch size, so no policy can speed these jobs up.
    model = dataclasses.asdict(TOY) | {"min_batch": 64, "max_batch": 64, "gpu_speed": {"t4": 1}}
    model |= {"compute_per_sample": 1, "min_local_batch": 1, "max_local_batch": 1}
    profiles = trace.with_name("toy.json")
    profiles.write_text(json.dumps({"format_version": 1, "models": {"toy": model}}))
    workload = {"profiles": profiles, "model": "toy"}
    scenario = sj.make_scenario(trace=trace, physics="ideal", workload=workload)
    return sj.compare(scenario, ["srtf"], bound=True)


def test_it_counts_a_wait_that_no_policy_can_avoid(one_after_another):
    floor, best = (100 + 300 + 50) / 3, (100 + 400 + 50) / 3
    row = one_after_another.replicas.iloc[0]
    assert row["mean_jct"] == pytest.approx(best)
    assert floor + 0.4 * (best - floor) < row["lower_bound"] <= best


def test_the_table_and_the_saved_report_show_the_gap(one_after_another, tmp_path):
    row = one_after_another.replicas.iloc[0]
    gap = row["mean_jct"] / row["lower_bound"] - 1
    one_after_another.save(tmp_path / "out")
    opened = sj.load_results(tmp_path / "out")
    assert opened.summary.set_index("metric").loc["gap_to_bound", "mean"] == pytest.approx(gap)
    for text in (str(opened), (tmp_path / "out/report.html").read_text()):
        assert "above the bound" in text and f"{100 * gap:.1f}" in text


class Boost(sj.Effect):
    def speed_factor(self, memory, seen):
        return jnp.full(seen.num_slots, 2.0)


def test_it_is_refused_where_nothing_limits_the_speeds():
    with pytest.raises(sj.InputError, match="no lower bound can be proved, because the effect up"):
        sj.compare(sj.make_scenario(effects={"up": Boost()}), ["fifo"], bound=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.endswith("_60")])
def test_it_is_below_the_schedules_of_other_simulators(shared, case):
    name, _, nodes, size = CASES[case]
    jobs = pd.read_csv(shared / "reference" / case / "jobs.csv")
    cluster = {"nodes": nodes, "gpus_per_node": size}
    scenario = sj.make_scenario(trace=jobs, physics="ideal", cluster=cluster)
    row = sj.compare(scenario, [name], bound=True).replicas.iloc[0]
    assert jobs["duration"].mean() < row["lower_bound"] <= row["mean_jct"]
