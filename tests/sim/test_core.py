"""The simulator as pure functions, which users jit and vmap."""

from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.run.comparison import Comparison

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
SRTF = sj.make_policy("srtf", placer="spread")  # so that jobs cross the links


def small(load=1.0, **cluster):
    workload = {"jobs": 16, "sizes": "lognormal"}
    return sj.make_scenario(cluster={"nodes": 4} | cluster, workload=workload, load=load)


def assert_as_compared(found, scenario, replica, seed=0):
    expected = sj.compare(scenario, {"srtf": SRTF}, replicas=replica + 1, seed=seed).replicas
    expected = expected.iloc[replica, 2:].to_dict() | {"finished": 1}
    assert {key: float(value) for key, value in found.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_thousand_clusters_are_one_program_and_each_is_what_compare_gives():
    rng, count = np.random.default_rng(0), 1024
    matrices, loads = rng.uniform(0.5, 12, (count, 4, 4)), rng.uniform(0.3, 3, count)
    matrices[:, range(4), range(4)] = 16
    scenarios = [small(load, bandwidth_gbps=m) for load, m in zip(loads, matrices, strict=True)]
    sims = sj.stack([sj.make_sim(scenario, window=16) for scenario in scenarios])
    keys = sj.replica_key(5, np.arange(count) % 3)

    chex.clear_trace_counter()
    rollouts = jax.jit(jax.vmap(chex.assert_max_traces(sj.Sim.rollout, 1), (0, None, 0)))
    found = jax.device_get(rollouts(sims, SRTF, keys))
    assert found["finished"].all() and len(set(found["mean_jct"])) > 1000
    for i in (0, 1, 500, 1023):
        assert_as_compared({key: found[key][i] for key in found}, scenarios[i], i % 3, seed=5)
    # Other clusters and another policy of the same kind need no new trace.
    backwards = jax.tree.map(lambda array: np.asarray(array)[::-1], sims)
    other = rollouts(jax.device_put(backwards), sj.make_policy("fifo"), keys)
    assert other["finished"].all() and (other["restarts"] == 0).all() and found["restarts"].any()


def test_a_full_window_gives_no_metrics_and_the_engine_is_float32_under_x64():
    scenarios = [small(load, bandwidth_gbps=np.full((4, 4), 5.0)) for load in (0.3, 1000)]
    with jax.enable_x64(True):
        sims = sj.stack([sj.make_sim(scenario, window=12) for scenario in scenarios])
        rollouts = jax.jit(jax.vmap(sj.Sim.rollout, (0, None, None)))
        found = jax.device_get(rollouts(sims, SRTF, sj.replica_key(0, 1)))
    assert found["finished"].tolist() == [True, False] and np.isnan(found["mean_jct"][1])
    assert found["mean_jct"].dtype == np.float32
    assert_as_compared({key: found[key][0] for key in found}, scenarios[0], 1)


def test_under_vmap_on_a_cpu_replicas_take_turns_in_one_kernel():
    def is_one_kernel(function):
        keys = sj.replica_key(0, np.arange(2))
        return "xla_cpu_small_call" in jax.jit(jax.vmap(function)).lower(keys).as_text()

    def scanned(key):
        def step(episode, _):
            return env.step(episode, np.zeros(8))[0], None

        return jax.lax.scan(step, env.reset(key)[0], length=3)[0].now

    on_cpu, env = jax.default_backend() == "cpu", sj.make_env(small(), window=8)
    sims = [sj.make_sim(small(), batching=batching) for batching in ("auto", "vmap")]
    assert [is_one_kernel(partial(sim.rollout, SRTF)) for sim in sims] == [on_cpu, False]
    assert is_one_kernel(env.by_replica(scanned)) == on_cpu
    with pytest.raises(sj.InputError, match="unknown batching"):
        sj.make_sim(batching="lanes")


@pytest.mark.fresh_traces
def test_compare_gives_the_same_numbers_with_x64_on():
    def jobs():
        scenario = small(bandwidth_gbps=np.full((4, 4), 5.0))
        return sj.compare(scenario, {"srtf": SRTF}, replicas=2).jobs

    expected = jobs()
    jax.config.update("jax_enable_x64", True)  # unlike the context, this reaches other threads
    try:
        pd.testing.assert_frame_equal(jobs(), expected, check_exact=True)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.slow
def test_vmap_ends_when_some_lanes_have_nothing_to_place_and_gives_the_timeline_of_serial():
    """These replicas once hung at step 289, in a loop that a lane ran for a slot out of range."""
    run = Comparison("pollux", ["fifo"], replicas=128, seed=0)
    together = run.run(timeline=True, vectorised=True, first_window=64)
    in_turn = run.run(timeline=True, vectorised=False)
    assert len(in_turn.allocation) > 160 and in_turn.links["nic_max"].max() > 0
    for table in ("jobs", "replicas", "allocation", "links"):
        tables = (getattr(results, table) for results in (together, in_turn))
        pd.testing.assert_frame_equal(*tables, rtol=1e-4, obj=table)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (lambda: [], "at least one"),
        (lambda: [sj.make_sim(small(), window=w) for w in (8, 9)], r"window \(8 and 9\)"),
        (lambda: [SRTF, sj.make_policy("optimus")], "cannot stack items 0 and 1"),
        (lambda: [sj.make_policy("drf"), sj.make_policy("afs")], "cannot stack items 0 and 1"),
    ],
)
def test_what_cannot_be_stacked(items, message):
    with pytest.raises(sj.InputError, match=message):
        sj.stack(items())


def test_a_simulator_takes_one_key_and_a_policy():
    sim = sj.make_sim(small())
    with pytest.raises(sj.InputError, match=r"use jax\.vmap"):
        sim.rollout(SRTF, sj.replica_key(0, np.arange(2)))
    with pytest.raises(sj.InputError, match="takes a Policy"):
        jax.eval_shape(lambda key: sim.init("srtf", key), sj.replica_key(0, 0))
