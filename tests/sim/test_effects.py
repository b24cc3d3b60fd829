"""Effects of a user's own: worked by hand, under every policy, and with mistakes in them."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import matrix
import numpy as np
import pandas as pd
import pytest
from node_down import NodeDown
from paths import ROOT

import sched_jax as sj
from sched_jax.run.comparison import Comparison

pytestmark = pytest.mark.filterwarnings("ignore::sched_jax.OverloadWarning")
TRACE = pd.DataFrame(
    {"job_id": list("abc"), "submit_time": [0, 0, 700], "num_gpus": 4, "duration": [1000, 900, 50]}
)


def two_nodes(trace=TRACE, **effects):
    cluster = {"nodes": 2, "gpus_per_node": 4}
    options = {"physics": "ideal", "resample": False}
    return sj.make_scenario(trace=trace, cluster=cluster, effects=effects, **options)


@pytest.mark.parametrize(
    ("nodes", "ends", "used_after"),
    [
        (1, [1300, 900, 1350], 0),  # a resumes when b ends, with its 600 s of progress
        (2, [4600, 4500, 4550], 4 * (400 + 300 + 50)),  # no GPU is left, so all wait for the hour
    ],
)
def test_a_job_on_a_lost_node_waits_and_keeps_its_progress(nodes, ends, used_after):
    results = sj.compare(two_nodes(down=NodeDown(nodes)), ["fifo"])
    assert results.jobs["end_time"].tolist() == ends
    row = results.replicas.iloc[0]
    assert (row["hit"], row["used_while_down"], row["used_after"]) == (4 * nodes, 0, used_after)
    assert "used_after" in str(results) and "hit" in set(results.summary["metric"])


class Throttle(sj.Effect):
    """Halves all speeds in every other period of a random length, and paces no decision."""

    period: float = 300.0
    jitter: float = 0.0

    def init(self, seen, key):
        return jnp.float32(self.period), False

    def next_event(self, memory, seen):
        return memory[0]

    def on_event(self, memory, seen, key):
        return memory[0] + self.period + self.jitter * jax.random.uniform(key), ~memory[1]

    def speed_factor(self, memory, seen):
        return jnp.where(memory[1], 0.5, 1.0)

    def metrics(self, memory):
        return {"next": memory[0]}


def test_a_speed_factor_holds_from_one_event_to_the_next():
    ends = sj.compare(two_nodes(slow=Throttle()), ["fifo"]).jobs["end_time"]
    assert ends.tolist() == [1300, 1200, 1250]  # each 600 s do 450 s of work


def test_every_policy_meets_the_same_events_and_each_replica_its_own():
    late = pd.concat([TRACE, TRACE[:1].assign(job_id="z", submit_time=50_000, duration=0.5)])
    scenario = two_nodes(late, slow=Throttle(jitter=100.0))
    found = sj.compare(scenario, ["fifo", "srtf"], replicas=4).replicas
    fifo, srtf = (found.query("policy == @name")["next"].tolist() for name in ("fifo", "srtf"))
    assert fifo == srtf and len(set(fifo)) == 4


def test_a_users_own_rounds_give_the_schedule_of_the_built_in_ones():
    class EveryMinute(sj.Effect):
        paces_decisions = True

        def init(self, seen, key):
            return 0

        def next_event(self, memory, seen):
            return 60.0 * memory

        def on_event(self, memory, seen, key):
            return memory + 1

    trace = TRACE.assign(submit_time=[0, 10, 5000])
    own = sj.compare(two_nodes(trace, rounds=EveryMinute()), ["fifo"])
    assert own.jobs["end_time"].tolist() == [1000, 960, 5090]


_AT_HOME = [("asrpt", "pipeline"), ("optimus", "servers"), ("tiresias", "rounds")]
# The contract runs every policy under the built-in failures.


@matrix.cases([("srtf", "pollux"), *_AT_HOME], quick=())
def test_each_kind_of_job_runs_around_nodes_that_are_down(name, case):
    scenario = matrix.scenario(case, load=2.0)
    half = NodeDown(scenario.cluster.nodes // 2)
    scenario = dataclasses.replace(scenario, effects={"down": half})
    results = Comparison(scenario, {name: sj.make_policy(name)}, replicas=8).run()
    replicas, jobs = results.replicas, results.jobs
    assert not replicas["used_while_down"].any()
    assert replicas["hit"].any() and replicas["used_after"].any()
    assert (jobs["end_time"] > jobs["start_time"]).all() and (jobs["gpu_time"] > 0).all()


@pytest.mark.slow
def test_effects_depend_on_neither_batching_nor_the_window():
    scenario = sj.make_scenario(workload={"jobs": 32}, load=3, effects={"down": NodeDown(8)})
    serial = Comparison(scenario, ["srtf"], replicas=4).run().replicas
    narrow = Comparison(scenario, ["srtf"], replicas=4).run(first_window=8).replicas
    pd.testing.assert_frame_equal(serial, narrow)
    sim, policy = sj.make_sim(scenario, window=32), sj.make_policy("srtf", scenario)
    found = jax.jit(jax.vmap(lambda key: sim.rollout(policy, key)))(sj.replica_key(0, np.arange(4)))
    for metric in ("mean_jct", "hit", "used_after", "decisions"):
        np.testing.assert_allclose(found[metric], serial[metric], rtol=1e-5)


def test_an_environment_shows_the_gpus_that_are_left():
    env = sj.make_env(two_nodes(TRACE[:2], down=NodeDown()), window=4)
    episode, seen = jax.jit(env.reset)(jax.random.key(0))
    seen = jax.jit(env.step)(episode, seen.age).observation
    assert (seen.now, seen.cluster.num_gpus, seen.gpus.sum()) == (600, 4, 4)


def changed(**methods):
    return type("Mistaken", (Throttle,), methods)()


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        (Throttle, "must be an instance of Effect"),
        (changed(on_event=lambda _, memory, *rest: (1, memory[1])), "on_event must return a mem"),
        (changed(available=lambda *_: jnp.ones(3, bool)), r"available must return the shape \(2,"),
        (changed(metrics=lambda *_: {"makespan": 1}), "column makespan already"),
        (Throttle(period=0.0), "still due after 100,000 calls"),
        (Throttle(period=np.nan), "next_event is NaN"),
        (changed(speed_factor=lambda *_: -1.0), "speed of job number 0 negative"),
    ],
)
def test_a_mistake_in_an_effect_is_named(effect, message):
    with pytest.raises(sj.InputError, match=message):
        sj.compare(two_nodes(slow=effect), ["fifo"])


def test_a_run_records_an_effects_fields_and_code():
    def config(effect):
        return Comparison(two_nodes(slow=effect), ["fifo"]).config["effects"]["slow"]

    assert config(Throttle()) == config(Throttle()) and config(Throttle(7.0))["period"] == 7
    factors = [changed(speed_factor=lambda *_: 0.5), changed(speed_factor=lambda *_: 0.25)]
    assert config(factors[0]) != config(factors[1])


@pytest.mark.slow
def test_a_sweep_takes_an_effect_by_target(command, tmp_path):
    TRACE.to_csv("jobs.csv", index=False)
    cluster = ["trace=jobs.csv", "cluster.nodes=2", "cluster.gpus_per_node=4", "physics=ideal"]
    effect = [f"effects.down._target_={ROOT}/tests/node_down.py:NodeDown", "effects.down.nodes=1,2"]
    status, _, error = command("simulate", "-m", "policy=fifo", *cluster, *effect, "out=sweep")
    assert status == 0, error
    runs = sj.load_runs("sweep").set_index("effects.down.nodes")
    assert runs["makespan"].to_dict() == {1: 1350, 2: 4600} and runs["hit"].tolist() == [4, 8]
    assert command("report", "runs=sweep")[0] == 0
    assert "used_after" in (tmp_path / "sweep/report.html").read_text()
    run = json.loads(next(tmp_path.glob("sweep/*/run.json")).read_text())
    assert "effects.down" in run["user_files"]
