"""Training across clusters: settings that vary, several scenarios, and excerpts of a trace."""

import jax
import numpy as np
import pandas as pd
import pytest
from test_run import Bowl, Gain

import sched_jax as sj
from sched_jax.learn import run
from sched_jax.learn.episodes import EpisodePlan, Episodes, shortened, stacked


def test_an_episode_runs_at_the_settings_that_it_drew():
    vary, srtf = {"cluster.nic_gbps": (1, 20), "load": (1, 3)}, sj.make_policy("srtf")
    scenario = sj.make_scenario(workload={"jobs": 32})
    trainer = sj.make_trainer(Gain(np.float32(0)), scenario, vary=vary)
    plans = trainer.draw(jax.random.key(0), 2, 2)[0].replace(policy=stacked(srtf, 4))
    drawn = pd.DataFrame(jax.device_get(plans.settings))
    assert drawn.duplicated().tolist() == [False, True] * 2 and drawn["load"].between(1, 3).all()
    found = Episodes(trainer.sim).run(plans).mean_jct
    for row, (nic, load) in drawn[::2].iterrows():
        own = sj.make_scenario(workload={"jobs": 32}, cluster={"nic_gbps": nic}, load=load)
        plan = EpisodePlan.of(
            stacked(srtf, 1), trainer.seed, np.array(plans.replica[row : row + 1])
        )
        assert Episodes(sj.make_sim(own)).run(plan).mean_jct == pytest.approx(found[row], rel=1e-4)


def test_an_episode_of_a_long_trace_is_an_excerpt(trace_file):
    path = trace_file([(job, job**2, 1, 10 + job) for job in range(300)])
    source = sj.make_sim(sj.make_scenario(trace=path, resample=False)).source
    assert [shortened(source, jobs).num_jobs for jobs in (0, 20, 999)] == [256, 20, 300]
    keys = jax.random.split(jax.random.key(0), 8)
    jobs = jax.jit(jax.vmap(shortened(source, 20).draw, (0, None)))(keys, 1)
    rows = np.asarray(jobs.duration) - 10
    assert (np.diff(rows) == 1).all() and len(set(rows[:, 0])) > 4
    np.testing.assert_array_equal(jobs.submit.high, rows**2 - rows[:, :1] ** 2)


@pytest.fixture
def bowls(monkeypatch):
    """In place of a simulation, the best gain in a cluster is an eighth of its nodes."""

    def played(episodes, plans, recorder=None):
        gain = getattr(plans.policy, "params", np.zeros(len(plans.replica)))
        error = gain - episodes.sim.cluster.num_nodes / 8
        return Bowl().run(plans.replace(policy=Gain(2 + error / 10)))

    monkeypatch.setattr(Episodes, "run", played)
    monkeypatch.setattr("sched_jax.learn.train._digest_of_decisions", lambda _: "")
    monkeypatch.setattr(run, "write_curve", lambda *_: None)


def test_one_policy_learns_from_all_scenarios_and_each_counts_equally(bowls, tmp_path):
    small = [sj.make_scenario(cluster={"nic_gbps": gbps}) for gbps in (2, 5, 9)]
    large, rows = (sj.make_scenario(cluster={"nodes": 32}), {"episode_jobs": 16}), []
    recipe = {"episodes": 32 * 32, "batch": 16, "rate": 0.3, "validations": 1}
    options = {"recipe": recipe, "replicas": 4, "callback": rows.append}
    trained = sj.train(Gain(np.float32(0)), [*small, large], tmp_path, **options)
    assert trained.params == pytest.approx((3 * 2 + 4) / 4, abs=0.1)
    last = rows[-1]
    mean = 0.75 * last["mean_jct/pollux"] + 0.25 * last["mean_jct/pollux_1"]
    assert last["episodes"] == 32 * 32 and last["mean_jct"] == pytest.approx(mean, abs=1e-4)
    with pytest.raises(sj.InputError, match="other settings for mixture"):
        sj.train(Gain(np.float32(0)), small, tmp_path, **options)


def test_the_command_takes_scenarios_and_ranges(command, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "sched_jax.experiments.commands.train.train", lambda *a, **k: calls.append((a, k))
    )
    entries = "scenarios=[genai,{scenario:pollux,cluster:{nodes:8},train:{window:32}}]"
    status, _, err = command(
        "train", "policy=dars", entries, "load=0.3", "vary.cluster.nic_gbps=[2,20]"
    )
    assert status == 0, err
    (((_, mixture, _), options),) = calls
    found = [(own.name, own.cluster.nodes, own.load, keys) for own, keys in mixture]
    assert found == [("genai", 32, 0.3, {}), ("pollux", 8, 0.3, {"window": 32})]
    assert options["vary"] == {"cluster.nic_gbps": [2, 20]}
    status, _, err = command("train", "policy=dars", "scenario=[genai,pollux]")
    assert status and "scenarios=[A,B]" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("name", "scenario", "vary", "message"),
    [
        ("dars", [], None, "1 to 1,024 scenarios"),
        ("dars", [3], None, "scenarios or their names"),
        ("dars", [("pollux", {"rate": 1})], None, "train key for one scenario"),
        ("dars", "pollux", {"cluster.nodes": (1, 2)}, "setting to vary"),
        ("dars", "pollux", {"load": (2, 1)}, r"must be \[low, high\]"),
        ("meta", "interference", {"load": (1, 2)}, "trains across tasks"),
    ],
)
def test_what_cannot_be_trained_is_refused(name, scenario, vary, message, tmp_path):
    with pytest.raises(sj.InputError, match=message):
        sj.train(name, scenario, tmp_path, vary=vary)
