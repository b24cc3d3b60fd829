"""A user's own metric, workload generator, placer and reward."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from paths import ROOT

import sched_jax as sj
from sched_jax.registry import POLICIES
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.knobs import knobs_of
from sched_jax.sim.core import draw_jobs
from sched_jax.sim.metrics import METRIC_NAMES

PAGE = ROOT / "docs" / "extending.md"
FEW = sj.make_scenario(workload={"jobs": 32})
TRACE = pd.DataFrame(
    {
        "job_id": list("abcd"),
        "submit_time": [0, 1, 2, 400],
        "num_gpus": [64, 64, 1, 2],
        "duration": [100, 10, 5, 5],
        "user": ["ann", "=bo", "ann", ""],
        "model": ["bert", "", "unheard_of", "bert"],
        "target": [50, None, None, None],
    }
)
IDEAL = sj.make_scenario(trace=TRACE, physics="ideal", resample=False)


def mean_jct(jobs):
    return (jobs["end_time"] - jobs["submit_time"]).mean()


def generator(**changes):
    """Four jobs, out of order, of which the longest is random."""

    def jobs(key):
        columns = {
            "submit_time": jnp.array([400, 100, 101, 102]),
            "num_gpus": jnp.array([2, 64, 64, 1]),
            "duration": jnp.array([5, 100, 10, 5]) + jnp.arange(4) // 3 * jax.random.uniform(key),
        }
        own = {name: x(key) if callable(x) else x for name, x in changes.items()}
        return {name: column for name, column in (columns | own).items() if column is not None}

    return jobs


def generated(load=None, **changes):
    return sj.make_scenario(
        workload={"generator": generator(**changes)}, physics="ideal", load=load
    )


class Last(sj.Placer):
    sign: float = 1.0

    def score(self, seen, need):
        return self.sign * jnp.arange(len(need.free))


@pytest.mark.slow
def test_each_example_of_the_manual_is_short_and_shows_in_a_result():
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), {"FEW": FEW}
    assert all(block.count("\n") < 25 for block in blocks)
    exec("\n".join(blocks).replace('"pollux"', "FEW"), names)
    late = names["results"].replicas.groupby("policy")["late"].mean()
    assert 0 < late["srtf"] < late["fifo"] < 100
    assert set(names["searched"].jobs["user"]) == set("0123456789")
    sent = names["placed"].replicas.groupby("policy")["cross_rack_bytes"].mean()
    assert sent["same rack"] < sent["emptiest"]
    assert names["reward"] < 0
    ring, tree = (sj.compare(one, ["srtf"], replicas=64) for one in (FEW, names["with_tree"]))
    assert tree.replicas["mean_jct"].mean() != ring.replicas["mean_jct"].mean()
    assert sj.compare(names["failing"], ["srtf"], replicas=64).replicas["jobs_hit"].sum() > 0


def test_jobs_have_their_user_model_target_and_gpu_time():
    jobs = sj.compare(IDEAL, ["srtf"]).jobs
    assert jobs["user"].tolist() == ["ann", "=bo", "ann", ""]
    assert jobs["model"].tolist() == ["bert", "imagenet", "unheard_of", "bert"]
    assert jobs["target"].tolist() == [50, 20, 10, 10]
    np.testing.assert_allclose(jobs["gpu_time"], [6400, 640, 5, 10], rtol=1e-5)
    resampled = sj.compare(
        sj.make_scenario(trace=TRACE, physics="ideal"), ["srtf"], replicas=3
    ).jobs
    users = resampled["trace_job_id"].astype(str).map(TRACE.set_index("job_id")["user"])
    assert resampled["user"].tolist() == users.tolist()


def test_a_metric_covers_every_replica_and_reaches_every_table(tmp_path):
    metrics = {"=own <jct>": mean_jct, "number": lambda jobs: jobs["replica"][0]}
    results = sj.compare(FEW, ["fifo", "srtf"], replicas=40, job_replicas=1, metrics=metrics)
    rows = results.replicas
    assert list(rows) == ["policy", "replica", *METRIC_NAMES, *metrics]
    np.testing.assert_allclose(rows["=own <jct>"], rows["mean_jct"])
    np.testing.assert_array_equal(rows["number"], rows["replica"])
    results.save(tmp_path)
    assert "=own <jct>" in repr(sj.load_results(tmp_path)) and "number" in sj.load_runs(tmp_path)
    assert "=own &lt;jct&gt;</th>" in (tmp_path / "report.html").read_text()
    assert "& number" in (tmp_path / "leaderboard.tex").read_text()
    for name in ("summary.csv", "paired.csv"):
        assert ",'=own <jct>," in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([mean_jct], "must map names to functions"),
        ({"makespan": mean_jct}, "have a column makespan already"),
        ({"physics.pause": mean_jct}, "text without a dot"),
        ({"own": 3}, "must be a function"),
        ({"own": lambda jobs: jobs["duration"]}, "must return one number, not Series"),
        ({"own": lambda jobs: jobs["jct"]}, "own failed on replica 0 of policy srtf.*KeyError"),
    ],
)
def test_a_bad_metric_is_refused(metrics, message):
    with pytest.raises(sj.InputError, match=message):
        sj.compare(IDEAL, ["srtf"], metrics=metrics)


def test_a_generator_makes_each_replicas_jobs():
    mix = {"models": ["bert", "ncf"], "model": jnp.array([1, 0, 0, 0]), "user": jnp.arange(4)}
    jobs = sj.compare(generated(**mix), ["fifo"], replicas=2).jobs
    first, second = (rows for _, rows in jobs.groupby("replica"))
    assert first["submit_time"].tolist() == [0, 1, 2, 300]
    assert first["user"].tolist() == list("1230") and first["model"].tolist()[2:] == ["bert", "ncf"]
    np.testing.assert_allclose(first["end_time"], [100, 110, 110 + first["duration"][2], 305])
    assert first["duration"].iloc[2] != second["duration"].iloc[2]


def test_load_stretches_a_generators_submit_times_and_its_jobs_may_be_elastic():
    draw, key = jax.jit(draw_jobs), jax.random.key(0)
    sims = [sj.make_sim(generated(load, min_gpus=1, max_gpus=999)) for load in (0.25, None)]
    for sim in (sims[0], sims[1].with_settings({"load": 0.25})):
        jobs = draw(sim.source, key)
        work = jobs.duration @ jobs.request.gpus
        assert work / jobs.submit.high[-1] / 64 == pytest.approx(0.25, rel=1e-6)
        assert (jobs.request.max_gpus == 64).all() and sim.world.num_sizes == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"duration": None}, "must also return duration"),
        ({"durations": 1}, "did you mean 'duration'"),
        ({"duration": np.ones(3)}, r"duration has the shape \(3,\)"),
        ({"duration": lambda key: float(jax.random.uniform(key))}, "must work under jax.jit"),
        ({"model": 1}, "indices into a list"),
        ({"model": "bret"}, "did you mean 'bert'"),
        ({"duration": np.nan}, "a duration that is not between"),
        ({"num_gpus": 65}, "a num_gpus that is not"),
        ({"load": 0.5, "submit_time": np.zeros(4)}, "submit times that are all equal"),
    ],
)
def test_a_bad_generator_is_refused_before_the_run(changes, message):
    with pytest.raises(sj.InputError, match=message):
        Comparison(generated(**changes), ["fifo"])


@pytest.mark.slow
def test_a_rare_bad_job_is_refused_in_its_replica():
    bad = draw_jobs(sj.make_sim(generated()).source, sj.replica_key(0, 5)).duration[2]
    rare = generated(priority=lambda key: jnp.where(5 + jax.random.uniform(key) == bad, -1, 1))
    with pytest.raises(sj.InputError, match=r"a priority below 0.*\(replica 5\)"):
        sj.compare(rare, ["fifo"], replicas=6)
    rollout = jax.jit(sj.Sim.rollout)
    sim, policy = sj.make_sim(rare, window=4), sj.make_policy("fifo")
    assert [bool(rollout(sim, policy, sj.replica_key(0, i))["finished"]) for i in (4, 5)] == [1, 0]


def test_a_generator_goes_with_no_other_source_of_jobs():
    with pytest.raises(sj.InputError, match=r"workload\.jobs cannot go with workload\.generator"):
        sj.make_scenario(workload={"generator": generator(), "jobs": 5})
    with pytest.raises(sj.InputError, match="cannot go with trace="):
        sj.make_scenario(workload={"generator": generator()}, trace=TRACE)


def test_a_placer_chooses_the_nodes():
    class OneByOne(sj.Placer):
        def score(self, seen, need):
            return jnp.where(jnp.arange(3) == 0, jnp.nan, -need.taken)

        def gpus_from(self, seen, need, node):
            return 0

    class Flat(sj.Placer):
        def score(self, seen, need):
            return 1.0

    scenario = sj.make_scenario(cluster={"nodes": 3, "gpus_per_node": 4})
    seen = sj.make_observation([{"num_gpus": 6, "remaining": 60}], scenario)

    def by_node(placer):
        decision = sj.decide(sj.make_policy("srtf", placer=placer), seen)
        return (decision.gpu_job == 0).sum(axis=1).tolist()

    assert [by_node(p) for p in (Last(), Last(-1.0), OneByOne())] == [
        [0, 2, 4],
        [4, 2, 0],
        [0, 3, 3],
    ]
    with pytest.raises(sj.PolicyError, match="one score a node"):
        by_node(Flat())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimus", "gavel", "pollux", "tetris", "waterfill"])
def test_other_policies_use_the_placer_too(name):
    seen = sj.make_observation([{"num_gpus": 4, "remaining": 60}])
    assert (sj.decide(sj.make_policy(name, placer=Last()), seen).gpu_job[-1] == 0).all()


def test_only_the_policies_that_the_manual_names_take_no_placer():
    without = {name for name in POLICIES if "placer" not in knobs_of(POLICIES[name].default)}
    named = re.search(r"take one\.(.*) do not,", PAGE.read_text(), re.DOTALL)[1]
    assert without == set(re.findall(r"`(\w+)`", named))


def test_a_reward_is_given_what_happened_in_each_step():
    def reward(before, after, totals):
        parts = [totals[key] for key in ("job_seconds", "gpu_seconds", "jobs_ended", "starts")]
        parts += [totals["seconds"], after.now - before.now, 1]
        return jnp.array(parts)[before.request.priority[0].astype(int)]

    def total(part):
        """The first job's priority chooses the part, so that all share one program."""
        scenario = sj.make_scenario(
            trace=TRACE.assign(priority=part), physics="ideal", resample=False
        )
        return run(sj.make_env(scenario, window=4, reward=reward))

    @jax.jit
    def run(env):
        def step(carry, _):
            after = env.step(carry[0], carry[1].remaining)
            return after[:2], after.reward

        return jax.lax.scan(step, env.reset(jax.random.key(0)), length=20)[1].sum()

    # By shortest remaining time: c runs from 2 to 7, b ends at 16, a at 115 and d at 405.
    expected = [115 + 15 + 5 + 5, 6400 + 640 + 5 + 10, 4, 6, 405, 405, 7]
    np.testing.assert_allclose([total(part) for part in range(7)], expected, rtol=1e-5)


def test_the_vector_environment_takes_a_reward():
    envs = sj.make_vector_env(
        IDEAL, num_envs=2, window=4, reward=lambda *step: step[2]["gpu_seconds"]
    )
    envs.reset(seed=0)
    assert envs.step(np.zeros((2, 4)))[1].tolist() == [64, 64]
    by_slot = sj.make_env(IDEAL, window=4, reward=lambda before, after, totals: after.age)
    with pytest.raises(sj.InputError, match="reward must return one number"):
        jax.eval_shape(
            lambda key: by_slot.step(by_slot.reset(key)[0], jnp.zeros(4)), jax.random.key(0)
        )


def test_each_part_belongs_to_the_runs_identity():
    def config(code="1", **parts):
        names = {"sj": sj, "jnp": jnp}
        exec(
            f"def metric(jobs): return {code}\n"
            f"def jobs(key): return dict(submit_time=jnp.arange(4), num_gpus=1, duration={code})\n"
            f"class Own(sj.Placer):\n def score(self, seen, need): return {code} * need.free",
            names,
        )
        scenario = sj.make_scenario(workload={"generator": names["jobs"]})
        policies = {"own": sj.make_policy("srtf", placer=parts.get("placer", names["Own"]()))}
        return Comparison(scenario, policies, metrics={"own": names["metric"]}).config

    first, edited = config(), config("2")
    assert first == config()
    assert {key for key in first if first[key] != edited[key]} == {
        "metrics",
        "generator_digest",
        "policies",
    }
    assert config(placer=Last(1.0)) != config(placer=Last(2.0))
