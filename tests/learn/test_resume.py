"""Training folders that earlier releases wrote."""

import shutil

import numpy as np
import pandas as pd
import pytest
from paths import STORED
from test_own_network import SOURCE

from sched_jax.io.migrations import migrate_resume
from sched_jax.learn import resume
from sched_jax.learn.driver import Driver

DARS = "policy=dars policy.space=terms workload.jobs=16 cluster.nodes=8 replicas=32"
DARS += " train.episodes=128 train.rate=0.02 train.window=16 train.validations=1"
ALLOCATION = "policy=dars workload.jobs=16 cluster.nodes=8 replicas=32 train.window=16"
ALLOCATION += " train.episodes=32 train.rate=0.02 train.validations=1"
META = "policy=meta scenario=interference replicas=54"
OWN = "policy._target_=sizer.py:sizer workload.jobs=32 replicas=16 seed=1 train.episodes=48"
OWN += " train.window=32 train.validations=3 train.teacher=optimus"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("stored", "keys"),
    [("dars_v1", DARS), ("dars_v2", DARS), ("allocation_v3", ALLOCATION), ("meta_belief_v1", META)],
)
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
        (f"policy.checkpoint={STORED}/dars_v1/checkpoint.safetensors", "policies.dars.params"),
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
    starts, stored = [], resume.read_resume(tmp_path / "old")[1]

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


def test_the_networks_in_a_placer_s_resume_file_of_version_1_are_found():
    names = ["0/params/network/head", "0/params/findings/0/key_data", "0/optimiser/mu/head"]
    header = {"format_version": 1, "config": {"policies": {"harmony": {}}}}
    _, arrays = migrate_resume(header, dict.fromkeys([*names, "1/network/head"], np.ones(1)))
    assert list(arrays) == ["0/params/head", "0/optimiser/mu/head", "1/head"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_dars_from_before_its_conditions_gets_zeros_for_their_weights(version):
    header, arrays = resume.read_resume(STORED / "allocation_v3")
    old = {name: array for name, array in arrays.items() if "/conditions/" not in name}
    migrated = migrate_resume(header | {"format_version": version}, old)[1]
    weights = {name for name in arrays if name.startswith(("0/params", "1"))}
    assert all(migrated[name].shape == arrays[name].shape for name in weights)
    assert len(added := weights - old.keys()) == 4 and not any(migrated[x].any() for x in added)
