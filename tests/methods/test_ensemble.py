"""The placers that fit a model of slowdowns to samples of a real cluster, on small replicas."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from paths import STORED, trained_file
from test_interference import FRAIL, HARDY, HEAVY, TYPES, beside

import sched_jax as sj
from sched_jax.learn.checkpoints import part_of, read_network_file
from sched_jax.learn.recipe import Recipe
from sched_jax.methods.meta import profiler
from sched_jax.methods.meta import samples as fitting
from sched_jax.methods.meta.checkpoints import read_placer
from sched_jax.methods.meta.node_features import Surroundings
from sched_jax.methods.meta.samples import Samples
from sched_jax.methods.meta.tasks import sim_for
from sched_jax.placement.placers import Need
from sched_jax.scenario import simulator

SMALL = {"workload": {"jobs": 32}}
KEYS = ["scenario=interference", "workload.jobs=32", "replicas=8", "train.samples=24"]


def made_up(pairs, truth, repeats=12):
    """Jobs of the first type of each pair beside random shares of the second."""
    own, other = np.repeat(np.array(pairs), repeats, axis=0).T
    share = np.random.default_rng(0).uniform(0.2, 0.8, len(own))
    samples = jax.tree.map(np.array, Samples.empty(len(own), ("a", "b", "c")))
    samples.neighbours[np.arange(len(own)), 0, other] = share
    slowdown = np.float32(1 + share * truth[own, other])
    return samples.replace(type=np.int32(own), slowdown=slowdown, taken=own >= 0)


def test_the_ensemble_disagrees_more_on_combinations_that_it_has_not_seen():
    types, key = ("a", "b", "c"), jax.random.key(0)
    truth = np.array([[0.3, 2, 1], [0.5, 0.1, 1], [1, 0.6, 1.5]])
    seen = [(0, 0), (0, 1), (1, 0), (1, 2), (2, 1), (2, 2)]
    unseen = [(0, 2), (1, 1), (2, 0)]  # of types that have each been seen with others
    samples = made_up(seen, truth)
    model = fitting.fit_ensemble(samples, key, types)
    doubts = [fitting.predict(model, made_up(p, truth)).std(axis=0) for p in (seen, unseen)]
    assert doubts[1].min() > doubts[0].max()
    for table in (model.typical_excess, fitting.fit_linear(samples, types).excess[0]):
        at = tuple(np.transpose(seen))
        np.testing.assert_allclose(np.asarray(table)[at], truth[at], atol=0.08)


def test_many_samples_are_predicted_as_a_few_are():
    """From 256 on, a plain `jax.jit` gets these wrong on a CPU under JAX 0.10.2."""
    path = trained_file("harmony", "interference")
    model, arrays = read_placer(path).model, read_network_file(path, "harmony")[1]
    samples = part_of(arrays, "samples", Samples.empty(Recipe.samples, model.types), path)
    many = jax.tree.map(lambda array: np.concatenate([array] * 4), samples)
    errors = fitting.predict(model, many).mean(axis=0) - np.log(many.slowdown)
    assert np.sqrt(np.mean(errors**2)) < 0.04


@pytest.mark.slow
def test_the_learner_never_reads_the_true_table(monkeypatch):
    """With the same samples replayed and the table made NaN, it learns the very same."""
    taken, take = [], profiler.take_samples

    def recorded(*arguments):
        taken.append(take(*arguments))
        return taken[-1]

    def learned():
        scenario = sj.make_scenario("interference", **SMALL)
        ensemble = STORED / "meta_v1/checkpoint.safetensors"
        return sj.adapt(scenario, checkpoint=ensemble, samples=24, steps=2).placer

    monkeypatch.setattr(profiler, "take_samples", recorded)
    honest, stored = learned(), read_placer(STORED / "meta_v1/checkpoint.safetensors")
    assert [samples.count for samples, _ in taken] == [24]
    assert 0 < np.abs(honest.params["head"] - stored.params["head"]).max() < 1
    table = simulator._excess
    monkeypatch.setattr(simulator, "_excess", lambda *given: 3 * table(*given))
    assert str(learned()) != str(honest)  # through the samples
    monkeypatch.setattr(simulator, "_excess", lambda *given: np.nan * table(*given))
    monkeypatch.setattr(profiler, "take_samples", lambda *_: taken[0])
    assert str(learned()) == str(honest)


@pytest.mark.slow
@pytest.mark.parametrize("explore", ["directed", "random"])
def test_samples_are_the_true_slowdowns(explore):
    scenario = sj.make_scenario("interference", **SMALL)
    sim, recipe = sim_for(scenario, sj.make_policy("meta"), 0), Recipe(samples=64, explore=explore)
    samples = profiler.profile_anew(scenario, sim, recipe, 0, jax.random.key(0))
    truth, types = sj.make_policy("oracle_greedy").placer.model, sim.world.models
    rows = np.asarray(truth.rows_of(types, np.arange(len(types))))
    excess = np.pad(np.asarray(truth.excess[0])[np.ix_(rows, rows)], (0, 1))[None]
    errors = fitting.predict(truth.replace(excess=excess), samples)[0] - np.log(samples.slowdown)
    assert np.log(samples.slowdown).std() > 0.15
    assert 0.015 < errors.std() < 0.06  # the measurement's 3%


def test_the_true_table_as_a_stand_in_gives_the_true_schedule(trace_file):
    rows = [
        (1, 0, 4, 900, HEAVY),
        (2, 5, 2, 300, FRAIL),
        (3, 9, 12, 500, HARDY),
        (4, 2000, 1, 5, HARDY),
    ]
    trace = trace_file(rows, "job_id,submit_time,num_gpus,duration,model")
    scenario, policy = sj.make_scenario("interference", trace=trace), sj.make_policy("bin_pack")
    member = jax.tree.map(lambda array: array[0], sj.make_policy("oracle_greedy").placer.model)
    sim = sj.make_sim(scenario, window=4)
    imagined = sim.replace(world=sim.world.replace(excess=None, stand_in=member))
    found = jax.jit(lambda sim: sim.rollout(policy, sj.replica_key(0, 0)))(imagined)
    real = sj.compare(scenario, {"it": policy}).replicas.iloc[0]
    for metric in ("mean_jct", "p99_jct", "makespan"):
        assert found[metric] == pytest.approx(real[metric], rel=1e-4)


@pytest.mark.slow
def test_harmony_trains_and_adapts_and_lends_its_samples(command, tmp_path):
    def placer(out):
        return str(read_placer(tmp_path / out / "checkpoint.safetensors"))

    training = ["train.episodes=512", "train.validations=2", "replicas=64"]
    status, _, err = command("train", "policy=harmony", *KEYS, *training, "out=harmony")
    assert status == 0 and "24 real samples" in err and "512 of 512 episodes" in err, err
    assert pd.read_csv(tmp_path / "harmony/curve.csv")["mean_jct"].iloc[-1] < 0

    start = "policy.checkpoint=harmony/checkpoint.safetensors"
    again = ["train", "policy=harmony", start, *KEYS, "train.steps=1", "out=shifted"]
    status, _, err = command(*again, "workload.task=5")
    assert status == 0 and "episodes" not in err and placer("shifted") != placer("harmony")
    assert "other settings" in command(*again)[2]
    assert "was finished" in command(*again, "workload.task=5")[2]
    linear = ["train", "policy=least_interference", *KEYS[:3], "train.samples=16"]
    assert "16 real" in command(*linear, "out=anew")[2]
    assert "24 real" in command(*linear, start, "out=lin")[2]
    own = sj.make_policy("srtf", placer=tmp_path / "lin/checkpoint.safetensors")
    assert str(own.placer) == placer("lin")
    with pytest.raises(sj.InputError, match="holds harmony, but not meta"):
        sj.make_policy("meta", checkpoint=tmp_path / "harmony/checkpoint.safetensors")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train policy=meta train.method=ppo", "choose from: inference"),
        ("train policy=meta train.method=reptile", "choose from: inference"),
        ("train policy=meta", "train it in scenario=interference"),
        ("train policy=harmony train.method=maml", "choose from: pooled"),
        ("train policy=meta train.samples=0", "train.samples must be between"),
        ("train policy=meta objective=utility", "only for objective=jct"),
        ("train policy=meta scenario=parameter_server", "parameter servers"),
        ("train policy=bin_pack", "nothing to tune"),
        ("simulate policy=meta policy.placer=pack", "unknown knob of meta"),
        ("simulate policy.placer=metta", "did you mean 'meta'"),
        ("simulate policy.placer=none.safetensors", "no such file"),
        ("simulate workload.task=2", "only to the jobs of scenario=interference"),
        ("leaderboard study=meta scenario=parameter_server", "without parameter servers"),
        ("train policy=harmony train.prior=pooled", "unknown train key"),
        ("leaderboard study=meta scenario=interference controls=.", "needs checkpoints of meta"),
    ],
)
def test_bad_input(command, tmp_path, arguments, message):
    status, _, err = command(*arguments.split())
    assert status == 1 and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def stored_scores():
    seen = beside(FRAIL, HEAVY, HARDY, held=[(5, 0), (0, 3)], gpus=4)
    need = Need(np.int32(2), np.int32(4), np.zeros(2, np.int32), seen.free_gpus, seen.gpu_job)
    placer = read_placer(STORED / "meta_v1/checkpoint.safetensors")
    score = jax.jit(lambda p: p.scores(seen, Surroundings.of(seen, need, p.model), need))
    return score(placer).tolist()


def test_placers_of_version_1_still_mean_the_same():
    expected = json.loads((STORED / "meta_v1/scores.json").read_text())
    np.testing.assert_allclose(stored_scores(), expected, rtol=1e-4)


def test_what_ships_had_equal_samples_of_the_default_task():
    for name in ("harmony", "least_interference"):
        header, arrays = read_network_file(trained_file(name, "interference"), name)
        assert arrays["samples/taken"].sum() == Recipe.samples
        assert header["config"]["workload"]["task"] == 0 and set(TYPES) <= set(header["types"])
