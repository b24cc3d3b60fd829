"""Training folders that earlier releases wrote."""

import shutil

import numpy as np
import pandas as pd
import pytest
from paths import STORED
from test_own_network import SOURCE
from test_trainers import TRAINERS, Unlucky, train

from sched_jax.learn import resuming
from sched_jax.learn.train import Driver

DARS = "policy=dars workload.jobs=16 cluster.nodes=8 replicas=32 train.episodes=128"
DARS += " train.clone_updates=200 train.rate=0.02 train.window=16 train.validations=1"
META = "policy=meta scenario=interference replicas=8 train.samples=16 train.method=reptile"
META += " train.episodes=256 train.tasks=2 train.validations=1"
OWN = "policy._target_=sizer.py:sizer workload.jobs=32 replicas=16 seed=1 train.episodes=48"
OWN += " train.window=32 train.validations=3 train.teacher=optimus"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("stored", "keys"), [("dars_v1", DARS), ("meta_v1", META)])
def test_a_finished_run_gives_its_checkpoint(stored, keys, command, tmp_path):
    shutil.copytree(STORED / stored, tmp_path / "old")
    status, _, err = command("train", *keys.split(), "out=old")
    assert status == 0 and "finished by another version" in err, err
    assert files_in(tmp_path / "old") == files_in(STORED / stored)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed, which was 0"),
        ("cluster.nodes=4", "cluster.nodes, which was 8"),
        ("policy.steps=2", "policies.dars.steps, which was 3"),
        ("train.window=32", "train.window, which was 16"),
        ("train.episodes=64", "train.episodes, which was 128"),
        ("failures.rate=1", "failures"),
    ],
)
def test_it_does_not_pass_for_another_run(change, named, command, tmp_path):
    shutil.copytree(STORED / "dars_v1", tmp_path / "old")
    status, _, err = command("train", *DARS.split(), change, "out=old")
    assert status == 1 and f"other settings for {named}" in err
    assert files_in(tmp_path / "old") == files_in(STORED / "dars_v1")


@pytest.mark.slow
def test_a_killed_run_goes_on_from_its_weights_and_episodes(command, tmp_path, monkeypatch):
    shutil.copytree(STORED / "own_killed_v1", tmp_path / "old")
    (tmp_path / "sizer.py").write_text(SOURCE)
    starts, stored = [], resuming.read_resume(tmp_path / "old")[1]

    def noting(self, state, key, done, iterate=Driver.iterate):
        starts.append(state.params["params"]["layers_0"]["kernel"])
        return iterate(self, state, key, done)

    monkeypatch.setattr(Driver, "iterate", noting)
    status, _, err = command("train", *OWN.split(), "out=old")
    assert status == 0 and "goes on from its weights after 16 episodes" in err, err
    assert len(starts) == 2 and (starts[0] == stored["0/params/params/layers_0/kernel"]).all()
    assert list(pd.read_csv(tmp_path / "old/curve.csv")["episodes"]) == [0, 16, 32, 48]
    status, _, err = command("train", *OWN.split(), "out=old")
    assert status == 0 and "another version" not in err and len(starts) == 2


def test_another_release_s_optimiser_and_losses_are_not_relied_on(tmp_path, monkeypatch):
    published = []
    with pytest.raises(KeyboardInterrupt):
        train(Unlucky(TRAINERS["evolve"], 0.3), tmp_path, published, lambda gain: -9 - gain)
    monkeypatch.setattr(resuming, "versions", lambda: {"sched_jax_digest": "later"})
    before = published[-1]
    curve, arrays = train(TRAINERS["ppo"], tmp_path, published, lambda gain: -gain)
    assert len(curve) == 5 and published[2] == before < published[-1]
    assert all(np.isfinite(array).all() for array in arrays.values())
