"""Runs an iteration of training from the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from ..backend.compiler import guarded_jit
from ..policies.weights import Params
from ..sim.interface import Policy
from .episodes import Episodes
from .optimiser import TrainState
from .trainer import Trainer, totals_of
from .unfinished import check_faults


class Course(NamedTuple):
    """The training in one scenario, or in several that share their compiled programs."""

    trainer: Trainer
    episodes: Episodes
    teacher: Policy  # which validation compares with
    name: str = ""
    scenarios: int = 1


@dataclass
class Driver:
    """Trains one network in some courses: whole on one accelerator, or else in parts.

    In an iteration each course plays a batch, and the network learns from all of them together.
    """

    courses: Sequence[Course]

    def __post_init__(self) -> None:
        trainers = [course.trainer for course in self.courses]
        self._parts = [(guarded_jit(each.plan), guarded_jit(each.lesson)) for each in trainers]
        self._update = guarded_jit(self.trainer.update)
        self._step = guarded_jit(self.trainer.step_with_totals)

    @property
    def trainer(self) -> Trainer:
        return self.courses[0].trainer

    @property
    def batch(self) -> int:
        return self.trainer.recipe.batch * len(self.courses)

    @property
    def shares(self) -> list[float]:
        """Each scenario counts equally."""
        total = sum(course.scenarios for course in self.courses)
        return [course.scenarios / total for course in self.courses]

    def init(self, params: Params, key: PRNGKeyArray) -> TrainState:
        return self.trainer.init(params, key, [course.trainer for course in self.courses[1:]])

    def iterate(self, state: TrainState, key: PRNGKeyArray, done: float) -> TrainState:
        """Runs one iteration. `done` is the share of the run that lies behind."""
        first, lessons = self.courses[0].episodes, []
        if first.vectorised and jax.device_count() == len(self.courses) == 1 and not first.variants:
            state, totals = self._step(state, key, done)
            check_faults(totals)
            return state
        for course, (plan, lesson_of) in zip(self.courses, self._parts, strict=True):
            played = course.episodes.run(plan(state, key), course.trainer.recorder)
            check_faults(totals_of(played))
            state, lesson = lesson_of(state, played, key)
            lessons.append(lesson)
        learnt: TrainState = self._update(state, lessons, self.shares, key, done)
        return learnt
