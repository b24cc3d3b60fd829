"""Training DARS on small replicas, and the commands around it."""

import numpy as np
import pandas as pd
import pytest
from paths import STORED

import sched_jax as sj
from sched_jax.learn.resume import read_resume

OPTIMISED = True  # as users train
KEYS = ["policy=dars", "workload.jobs=16", "cluster.nodes=8", "replicas=32", "train.window=16"]


@pytest.mark.slow
def test_by_default_it_learns_the_allocation_from_random_weights(command, tmp_path):
    keys = [*KEYS, "train.episodes=384", "train.rate=0.02", "train.validations=3"]
    status, out, err = command("train", *keys, "out=t")
    assert status == 0 and "checkpoint.safetensors" in out and "384 of 384 episodes" in err, err
    curve = pd.read_csv(tmp_path / "t/curve.csv")
    assert list(curve["episodes"]) == [0, 128, 256, 384]
    assert curve["mean_jct"][0] > 0.5 and curve["mean_jct"].iloc[-1] < 0.15
    assert (tmp_path / "t/curve.png").read_bytes().startswith(b"\x89PNG")
    path = tmp_path / "t/checkpoint.safetensors"
    assert sj.make_policy("dars", checkpoint=path).space == "allocation"

    again = ["train", *keys, f"policy.checkpoint={path}", "train.episodes=0", "out=again"]
    assert command(*again)[0] == 0
    assert pd.read_csv(tmp_path / "again/curve.csv")["loss"][0] == curve["loss"].min()


@pytest.mark.slow
def test_the_space_of_terms_goes_on_from_stored_weights_by_evolve(command, tmp_path):
    start = STORED / "dars_v1/checkpoint.safetensors"
    keys = [*KEYS, f"policy.checkpoint={start}", "train.episodes=256", "train.validations=2"]
    status, _, err = command("train", *keys, "out=t")
    assert status == 0 and "256 of 256 episodes" in err, err
    header, arrays = read_resume(tmp_path / "t")
    assert header["config"]["train"]["method"] == "evolve"
    stored = sj.make_policy("dars", checkpoint=start).layers["head"]["kernel"]
    assert 0 < np.abs(arrays["0/params/params/head/kernel"] - stored).max() < 0.02  # two steps
    assert abs(header["progress"]["curve"][0]["mean_jct"]) < 0.1
    assert sj.make_policy("dars", checkpoint=tmp_path / "t/checkpoint.safetensors").space == "terms"


def test_cfg_job_shows_the_space_that_would_be_trained(command):
    assert "space: allocation" in command("train", "policy=dars", "--cfg", "job")[1]
    assert (
        "space: terms" in command("train", "policy=dars", "policy.sampler=ddpm", "--cfg", "job")[1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train policy=dars train.metod=ppo", "did you mean 'method'"),
        ("train policy=dars train.method=dqn", "unknown train.method"),
        ("train policy=dars train.method=inference", "unknown train.method"),
        ("train policy=dars train.samples=8", "unknown train key"),
        ("train policy=dars train.loads=[2,1]", "train.loads must be [LOW,HIGH]"),
        ("train policy=dars train.method=ppo policy.sampler=ddim", "choose from: evolve"),
        ("train policy=dars train.batch=65536", "GB to record"),
        ("train policy=fifo train.episodes=5", "only to dars, least_interference"),
        ("train policies=[dars,fifo]", "give it alone"),
        ("simulate policy=dars policy.steps=0", "dars.steps must be between 1 and 100"),
        ("simulate policy=dars policy.bandwidth_weight=2", "between 0 and 1"),
        ("simulate policy=dars policy.objective=speed", "unknown objective"),
        ("simulate policy=dars policy.params=3", "unknown knob"),
        ("simulate policy=dars policy.space=terms cluster.nodes=2000", "at most 1,024 nodes"),
        ("simulate policy=dars scenario=parameter_server", "parameter servers"),
        ("leaderboard study=allocation controls=nowhere", "holds no checkpoint.safetensors"),
        ("leaderboard study=allocation scenario=pollux_paper", "needs one of the scenarios"),
        ("figures figure=nothing", "unknown figure"),
    ],
)
def test_bad_input(command, tmp_path, arguments, message):
    status, _, err = command(*arguments.split())
    assert status == 1 and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())
