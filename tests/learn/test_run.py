"""A run's loop, on a task with a known answer: the best gain is 2."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import sched_jax as sj
from sched_jax.errors import TrainingError
from sched_jax.learn import resume, run
from sched_jax.learn.driver import Course, Driver
from sched_jax.learn.episodes import Totals
from sched_jax.learn.goals import Goals
from sched_jax.learn.optimiser import TrainState, decayed
from sched_jax.learn.recipe import Recipe
from sched_jax.learn.trainer import Trainer


class Gain(sj.Policy):
    params: object


class Bowl:
    """Stands in for `Episodes`. Replicas differ far more than the gain's effect does."""

    vectorised = False

    def run(self, plans, recorder=None):
        jct = np.float32((1 + plans.replica % 100) * (1 + (plans.policy.params - 2) ** 2))
        ones = np.ones_like(jct)
        return Totals(jct, ones, ones, ones, ones > 0, 0 * ones, ones, ones)


START = np.float32(0)
RECIPE = {"method": "evolve", "episodes": 12 * 32, "batch": 32, "rate": 0.4, "validations": 4}
TRAINER = Trainer(SimpleNamespace(window=1), Gain(START), Recipe.of(RECIPE), Goals(), seed=0)
DRIVER = Driver([Course(TRAINER, Bowl(), Gain(START))])


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(run, "write_curve", lambda *_: None)


def unlucky(at, *, nan=False):
    """Gives a driver that is killed, or turns to NaN, part of the way through."""

    def iterate(state, key, done):
        if done >= at and not nan:
            raise KeyboardInterrupt
        state = DRIVER.iterate(state, key, done)
        return jax.tree.map(lambda x: x * np.nan, state) if done >= at else state

    driver = copy.copy(DRIVER)
    driver.iterate = iterate
    return driver


def train(folder, driver=DRIVER):
    """Gives the gains that were published, the curve, and the arrays of the resume file."""
    nothing, config, published = lambda _: None, {"seed": 3}, []
    args = run.TrainArgs("toy", None, None, {}, {}, folder, 3, 8, False, *[nothing] * 3)
    going = run.Run(args, config, resume.must_resume(folder, config))
    going.train(driver, START, lambda _, best, about: published.append(float(best)))
    header, arrays = resume.read_resume(folder)
    return published, pd.DataFrame(header["progress"]["curve"]).drop(columns="seconds"), arrays


def test_evolve_finds_the_known_answer(tmp_path):
    published, curve, _ = train(tmp_path)
    assert published[-1] == pytest.approx(2, abs=0.15)
    assert list(curve["episodes"]) == [0, 96, 192, 288, 384]
    assert curve["mean_jct"][0] == 0 and curve["mean_jct"].min() == pytest.approx(-0.8, abs=0.01)


def test_the_rate_falls_along_a_cosine_to_a_twentieth():
    rates = [decayed(2.0, done) for done in (0, 1 / 3, 0.5, 1)]
    np.testing.assert_allclose(rates, [2, 1.525, 1.05, 0.1], rtol=1e-6)


def test_without_an_optimiser_a_step_is_plain():
    assert TrainState(np.float32(1), None).descend(np.float32(4), 0.5).params == -1
    assert TrainState.of(np.float32(1)).descend(np.float32(4), 0.5).params == pytest.approx(
        0.5, 1e-4
    )


def test_nothing_that_learns_or_fits_is_compiled_without_the_guard_for_sums():
    """test_ensemble.py has a sum that comes out wrong without it."""
    root = Path(__file__).parents[2]
    folders = ("sched_jax/learn", "sched_jax/methods", "experiments/fitting", "experiments/papers")
    files = [list((root / name).rglob("*.py")) for name in folders]
    assert all(files)
    assert [p.name for each in files for p in each if re.search(r"\bjit\b", p.read_text())] == []


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    whole = train(tmp_path / "whole")
    for at, seconds in ((0.3, 30), (0.6, 0)):  # from the last validation; from between two
        monkeypatch.setattr(run, "_SECONDS_BETWEEN_SAVES", seconds)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", unlucky(at))
    assert resume.read_resume(tmp_path / "broken")[0]["progress"]["iterations"] == 8
    published, curve, arrays = train(tmp_path / "broken")
    np.testing.assert_equal(arrays, whole[2])
    assert published[-1] == whole[0][-1] and curve.equals(whole[1])


def scored_by(loss):
    return lambda *_: lambda params: {"loss": loss(float(params))}


def test_the_best_by_validation_is_published_not_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "validator", scored_by(lambda gain: abs(gain - 1)))
    published, curve, _ = train(tmp_path)
    assert abs(published[-1] - 1) == curve["loss"].min() < curve["loss"].iloc[-1]


def test_nan_stops_a_run_and_keeps_the_last_good_state(tmp_path):
    with pytest.raises(TrainingError, match="NaN in iteration 5; the last good checkpoint"):
        train(tmp_path, unlucky(0.3, nan=True))
    header, arrays = resume.read_resume(tmp_path)
    assert header["progress"]["iterations"] == 3 and arrays["1"] > 0
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_another_run_is_not_resumed(tmp_path):
    train(tmp_path)
    with pytest.raises(sj.InputError, match="other settings for seed"):
        resume.must_resume(tmp_path, {"seed": 4})


def test_another_release_s_optimiser_and_losses_are_not_relied_on(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "validator", scored_by(lambda gain: -9 - gain))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, unlucky(0.3))
    before = resume.read_resume(tmp_path)[1]["1"]
    monkeypatch.setattr(resume, "versions", lambda: {"sched_jax_digest": "later"})
    monkeypatch.setattr(run, "validator", scored_by(lambda gain: -gain))
    monkeypatch.setattr(Trainer, "init", lambda _, params, *__: TrainState.of(params, np.ones(2)))
    published, curve, arrays = train(tmp_path)
    assert len(curve) == 5 and published[0] == before < published[-1] and "0/extras" in arrays
