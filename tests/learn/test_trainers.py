import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_task import START, ToyTask

import sched_jax
from sched_jax import InputError
from sched_jax.errors import TrainingError
from sched_jax.learn import resuming, run
from sched_jax.learn.evolve import Evolution
from sched_jax.learn.task import decayed
from sched_jax.methods.dars.terms import ppo
from sched_jax.methods.dars.terms.clone import clone
from sched_jax.methods.dars.terms.critics import ActorCritic

OPTIMISED = True
TRAINERS = {
    "evolve": Evolution(ToyTask(), rate=0.1, sigma=0.1, episodes=32),
    "ppo": ppo.Ppo(ToyTask(), rate=0.01, episodes=64),
    "sac": ActorCritic(ToyTask(), rate=0.01, temperature=0.18, episodes=64, updates=32),
    "actor_critic": ActorCritic(ToyTask(diffusing=True), rate=0.01, episodes=64, updates=32),
}


def mean_action(task, params):
    """In the state 1, where the best is 2."""
    keys = jax.random.split(jax.random.key(0), 1000)
    return jax.vmap(lambda key: task.explore(params, jnp.ones((1, 1)), key))(keys).mean()


@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainer_finds_the_known_answer(name):
    trainer, iterations = TRAINERS[name], 200
    learner = trainer.start(START, jax.random.key(0))
    for i in range(iterations):
        learner = trainer.iterate(learner, jax.random.key(i), i / iterations)
    assert mean_action(trainer.task, learner.params) == pytest.approx(2, abs=0.15)
    if name == "sac":  # -spread² + temperature * log(spread) is highest at √(temperature / 2)
        assert jnp.exp(learner.params["log_spread"][0]) == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize("diffusing", [False, True])
def test_cloning_copies_the_teacher_and_only_its_usable_steps(diffusing):
    task = ToyTask(diffusing)
    shown = task.collect(START, jax.random.key(0), 64)
    usable = shown.usable & (jnp.arange(shown.usable.shape[1]) % 2 == 0)
    action = jnp.where(usable[..., None, None], 2, -50) * shown.state
    teacher = shown.replace(action=action, usable=usable)
    params = clone(task, START, teacher, jax.random.key(1), updates=2000, diffusion=diffusing)
    assert mean_action(task, params) == pytest.approx(2, abs=0.1)


def test_the_rate_falls_along_a_cosine_to_a_twentieth():
    rates = [decayed(2.0, done) for done in (0, 1 / 3, 0.5, 1)]
    np.testing.assert_allclose(rates, [2, 1.525, 1.05, 0.1], rtol=1e-6)


def test_nothing_that_learns_or_fits_is_compiled_without_the_guard_for_sums():
    """test_closed_loop.py has a sum that comes out wrong without it."""
    root = Path(sched_jax.__file__).parent
    files = [
        path
        for name in ("learn", "methods/dars", "fitting", "papers")
        for path in (root / name).rglob("*.py")
    ]
    assert len(files) > 10
    assert [path.name for path in files if re.search(r"\bjit\b", path.read_text())] == []


def test_advantages_by_hand():
    found = ppo._advantages(jnp.array([1.0, 2]), jnp.array([3.0, 4]), jnp.array([True, False]))
    np.testing.assert_allclose(found, [1 + 0.95 * 4 - 3 + 0.95 * 0.9 * -2, -2], rtol=1e-5)


@dataclasses.dataclass
class Unlucky:
    """A trainer that is killed, or turns to NaN, part of the way through."""

    inner: object
    at: float
    nan: bool = False
    episodes = property(lambda self: self.inner.episodes)

    def start(self, params, key):
        return self.inner.start(params, key)

    def iterate(self, learner, key, done):
        if done >= self.at and not self.nan:
            raise KeyboardInterrupt
        learner = self.inner.iterate(learner, key, done)
        return jax.tree.map(lambda x: x * np.nan, learner) if done >= self.at else learner


def train(trainer, folder, published, loss=lambda gain: abs(gain - 2)):
    config = {"seed": 3}
    going = run.Run(
        trainer,
        iterations=12,
        validations=4,
        seed=3,
        config=config,
        folder=folder,
        validate=lambda params: {"loss": loss(float(params["gain"][0]))},
        publish=lambda best, curve: published.append(float(best["gain"][0])),
    )
    curve = going.train(START, lambda key: START, resume=resuming.must_resume(folder, config))
    return [(row["episodes"], row["loss"]) for row in curve], resuming.read_resume(folder)[1]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, monkeypatch):
    whole, broken = [], []
    unbroken = train(TRAINERS[name], tmp_path / "whole", whole)
    for at, seconds in ((0.3, 30), (0.6, 0)):  # from the last validation; from between two
        monkeypatch.setattr(run, "_SECONDS_BETWEEN_SAVES", seconds)
        with pytest.raises(KeyboardInterrupt):
            train(Unlucky(TRAINERS[name], at), tmp_path / "broken", broken)
    assert resuming.read_resume(tmp_path / "broken")[0]["progress"]["iterations"] == 8
    np.testing.assert_equal(train(TRAINERS[name], tmp_path / "broken", broken), unbroken)
    assert broken[-1] == whole[-1] != whole[0]


def test_the_best_by_validation_is_published_not_the_last(tmp_path):
    published = []
    curve, _ = train(TRAINERS["evolve"], tmp_path, published, loss=lambda gain: abs(gain - 0.3))
    assert abs(published[-1] - 0.3) == min(loss for _, loss in curve) < curve[-1][1]


def test_nan_stops_a_run_and_keeps_the_last_good_state(tmp_path):
    published = []
    with pytest.raises(TrainingError, match="NaN in iteration 5"):
        train(Unlucky(TRAINERS["evolve"], 0.3, nan=True), tmp_path, published)
    header, arrays = resuming.read_resume(tmp_path)
    assert header["progress"]["iterations"] == 3 and published[-1] > 0
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_another_run_is_not_resumed(tmp_path):
    train(TRAINERS["evolve"], tmp_path, [])
    with pytest.raises(InputError, match="other settings for seed"):
        resuming.must_resume(tmp_path, {"seed": 4})
