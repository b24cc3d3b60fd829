"""Training DARS on small replicas, and the commands around it."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from matrix import exhaustive

import sched_jax as sj
from sched_jax.experiments.papers.dars import study
from sched_jax.experiments.papers.experiment import Setup
from sched_jax.learn import episodes
from sched_jax.learn.evolve import Evolution
from sched_jax.learn.resuming import read_resume
from sched_jax.methods.dars.terms.projection import NUM_TERMS
from sched_jax.methods.dars.terms.task import Mix, Scheduling
from sched_jax.scenario.simulator import build
from sched_jax.sim.core import Sim

SMALL = {"workload": {"jobs": 16}, "cluster": {"nodes": 8}}
RECIPE = {"episodes": 384, "clone_updates": 200, "window": 16, "validations": 3}
KEYS = ["policy=dars", "workload.jobs=16", "cluster.nodes=8", "replicas=32"]
KEYS += [f"train.{key}={value}" for key, value in RECIPE.items()]


def small_episodes(**options):
    world, workload = build(sj.make_scenario(**SMALL))
    return episodes.Episodes(Sim(world, workload.source, 16), **options)


def test_the_totals_of_training_are_the_metrics_of_reports():
    sim, policy = sj.make_sim(sj.make_scenario(workload={"jobs": 32})), sj.make_policy("fifo")

    def both():
        start = sim.init(policy, sj.replica_key(0, 0))
        ended = jax.lax.while_loop(lambda now: ~now.done, partial(sim.step, policy), start)
        return episodes.totals(ended), sim.metrics(ended)

    totals, metrics = jax.tree.map(float, jax.jit(both)())
    for name in ("mean_jct", "utility", "cross_node_bytes", "cross_rack_bytes", "finished"):
        assert getattr(totals, name) == pytest.approx(metrics[name], rel=1e-4) != 0


@pytest.mark.slow
def test_episodes_side_by_side_end_as_those_one_after_another():
    replicas, policies = np.arange(4, dtype=np.int32), episodes.stacked(sj.make_policy("srtf"), 4)
    plans = episodes.Plan(policies, np.zeros(4, np.uint32), replicas, np.float32([1, 2, 4, 8]))
    serial, vectorised = (small_episodes(vectorised=way).play(plans) for way in (False, True))
    assert serial.finished.all() and len(set(serial.mean_jct)) == 4
    np.testing.assert_allclose(vectorised.mean_jct, serial.mean_jct, rtol=1e-5)


def test_an_episode_s_rewards_add_up_to_its_loss_and_a_pair_meets_the_same_jobs():
    dars, rule = (sj.make_policy(name, "pollux") for name in ("dars", "waterfill"))
    task = Scheduling(small_episodes(), dars, rule, Mix(0, 0.0, (1, 1)), seed=1)
    shown = task.demonstrate(4)
    assert shown.reward.sum(axis=1).mean() == pytest.approx(-16, rel=1e-4)  # a relative JCT of 1
    assert not shown.goes_on[:, -1].any()
    assert (shown.usable.sum(axis=1) >= 16).all() and shown.present[shown.usable][:, 0].all()
    twins = jax.tree.map(lambda array: np.broadcast_to(array, (4, 2, *array.shape)), dars.params)
    losses = np.array(task.paired_losses(twins, jax.random.key(0)))
    assert (losses[:, 0] == losses[:, 1]).all() and len(set(losses[:, 0])) == 4


@pytest.mark.slow
def test_train_goes_on_after_a_kill_as_if_unbroken(command, tmp_path, monkeypatch):
    status, out, err = command("train", *KEYS, "out=whole")
    assert status == 0 and "checkpoint.safetensors" in out and "384 of 384 episodes" in err
    curve = pd.read_csv(tmp_path / "whole/curve.csv")
    assert list(curve["episodes"]) == [0, 128, 256, 384]
    assert curve["loss"].iloc[-1] < curve["loss"][0] and curve["mean_jct"][0] < 0.25
    assert (tmp_path / "whole/curve.png").read_bytes().startswith(b"\x89PNG")

    def killed(self, state, key, done, iterate=Evolution.iterate):
        if done > 0.5:
            raise KeyboardInterrupt
        return iterate(self, state, key, done)

    with monkeypatch.context() as patch:
        patch.setattr(Evolution, "iterate", killed)
        assert command("train", *KEYS, "out=broken")[0] == 130
    assert "other settings for seed" in command("train", *KEYS, "seed=1", "out=broken")[2]
    status, _, err = command("train", *KEYS, "out=broken")
    assert status == 0 and "Going on" in err and "128 of 384" not in err
    np.testing.assert_equal(*(read_resume(tmp_path / name)[1] for name in ("whole", "broken")))

    start = "policy.checkpoint=whole/checkpoint.safetensors"
    assert command("train", *KEYS, start, "train.episodes=0", "out=again")[0] == 0
    assert pd.read_csv(tmp_path / "again/curve.csv")["loss"][0] == curve["loss"].min()


def test_nan_ends_the_command_and_keeps_a_checkpoint(command, tmp_path, monkeypatch):
    def spoilt(self, pairs, key):
        return np.full((len(pairs["log_spread"]), 2), np.nan)

    monkeypatch.setattr(Scheduling, "paired_losses", spoilt)
    status, _, err = command("train", *KEYS, "train.clone_updates=0", "out=t")
    assert status == 1 and "error: training reached NaN in iteration 1" in err
    assert sj.make_policy("dars", checkpoint=tmp_path / "t/checkpoint.safetensors").steps == 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["actor_critic", "ppo"])
@exhaustive
def test_a_trainer_with_critics_raises_the_term_that_is_rewarded(method, tmp_path, monkeypatch):
    """The reward is made the jobs' mean first term, or its negative, so its effect is known."""
    last_terms = {}

    def rewarding(self, *arguments, collect=Scheduling.collect):
        steps = collect(self, *arguments)
        terms = np.where(steps.present[..., None], steps.action[..., :NUM_TERMS], 0).sum(axis=2)
        terms /= np.maximum(steps.present.sum(axis=2, keepdims=True), 1)
        last_terms[sign] = terms[steps.usable].mean(axis=0)
        return steps.replace(reward=sign * terms[..., 0], goes_on=np.zeros_like(steps.goes_on))

    monkeypatch.setattr(Scheduling, "collect", rewarding)
    keys = {"method": method, "episodes": 128, "clone_updates": 0, "rate": 2e-4, "validations": 1}
    if method == "actor_critic":  # a young critic's gradient moves every term as much
        monkeypatch.setattr("sched_jax.methods.dars.terms.critics._WARM_UP", 0.75)
        keys |= {"episodes": 512}
    for sign in (1, -1):
        options = {"recipe": RECIPE | keys, "replicas": 4}
        sj.train("dars", sj.make_scenario(**SMALL), tmp_path / str(sign), **options)
    rewarded, *others = last_terms[1] - last_terms[-1]
    assert rewarded > 0.1 and rewarded > 2 * np.abs(others).mean()
    trained = sj.make_policy("dars", checkpoint=tmp_path / "1/checkpoint.safetensors")
    assert trained.sampler == ("gaussian" if method == "ppo" else "ddim")


@exhaustive
def test_a_window_that_most_episodes_overflow_is_refused(tmp_path):
    with pytest.raises(sj.InputError, match=r"more than train\.window=1 jobs"):
        sj.train("dars", sj.make_scenario(**SMALL), tmp_path, recipe={"window": 1}, replicas=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train policy=dars train.metod=ppo", "did you mean 'method'"),
        ("train policy=dars train.method=dqn", "unknown train.method"),
        ("train policy=dars train.loads=[2,1]", "train.loads must be [LOW,HIGH]"),
        ("train policy=dars train.method=ppo policy.sampler=ddim", "cannot train"),
        ("train policy=dars workload.jobs=5000", "GB to record"),
        ("train policy=fifo train.episodes=5", "only to dars, least_interference"),
        ("train policies=[dars,fifo]", "give it alone"),
        ("simulate policy=dars policy.steps=0", "dars.steps must be between 1 and 100"),
        ("simulate policy=dars policy.bandwidth_weight=2", "between 0 and 1"),
        ("simulate policy=dars policy.objective=speed", "unknown objective"),
        ("simulate policy=dars policy.weights=3", "unknown knob"),
        ("simulate policy=dars policy.space=terms cluster.nodes=2000", "at most 1,024 nodes"),
        ("simulate policy=dars scenario=parameter_server", "parameter servers"),
        ("leaderboard study=dars controls=nowhere", "holds no checkpoint.safetensors"),
        ("leaderboard study=dars scenario=pollux_paper", "needs scenario=pollux or genai"),
        ("figures figure=nothing", "unknown figure"),
    ],
)
def test_bad_input(command, tmp_path, arguments, message):
    status, _, err = command(*arguments.split())
    assert status == 1 and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_picture_runs_from_noise_to_a_decision(command, tmp_path):
    assert command("figures", "figure=denoising", "out=f")[0] == 0
    assert (tmp_path / "f/denoising.pdf").exists() and (tmp_path / "f/denoising.png").exists()
    steps = pd.read_csv(tmp_path / "f/denoising.csv")
    first, last = (steps[steps["step"] == step] for step in (0, 3))
    assert first["affinity"].std() == pytest.approx(1, abs=0.2)
    assert steps.groupby(["step", "node"])["gpus"].sum().max() == 4
    assert list(first["gpus"]) != list(last["gpus"])


def test_the_study_reads_its_runs_rightly(monkeypatch, request):
    def made_up(label, policy):
        """DARS takes a tenth off every JCT; a weight trades its utility for bytes."""
        base, cost = np.linspace(90, 110, 20), getattr(policy, "bandwidth_weight", 0)
        factor = {"dars": 0.9, "sia": 1.5, "optimus": 1.8}.get(label, 1)
        columns = {"mean_jct": factor * base, "utility": base / factor * (1 - cost / 2)}
        columns |= dict.fromkeys(("cross_rack_bytes", "cross_node_bytes"), base * (1.2 - cost))
        return pd.DataFrame({"policy": "it", "replica": range(20), **columns})

    def run(self, preset, policies, **changes):
        given = policies if isinstance(policies, dict) else dict.fromkeys(policies)
        return {label: made_up(label, policy) for label, policy in given.items()}

    monkeypatch.setattr(Setup, "run", run)
    _, conditions, frontier, _ = "\n".join(study(Setup(2, 0), "genai", None)).split("## ")
    assert "`optimus`: -50.0%" in conditions and conditions.count("| waterfill |") == 4
    assert conditions.count("-10.0% [") == 4
    assert frontier.count("| 0.1 |\n") == 6  # 0 sends as many bytes; 0.5 has less utility
    page = "\n".join(study(Setup(2, 0), "pollux", request.config.rootpath / "tests/stored"))
    assert "| `evolve`, 128 episodes, `steps=3` | -10.0% |" in page
