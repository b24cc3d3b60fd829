"""The `train.` keys of the learned placers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import check_choice, check_count, check_flag, check_number
from ...learn import maml as meta
from ...learn.evolve import Evolution
from ...learn.task import Trainer
from .clusters import Imagined

MAX_SAMPLES = 16_384
_TASKS_AN_ITERATION = 4
_INNER_EPISODES = 16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    samples: int = 128
    explore: str = "directed"
    bonus: float = 5.0
    # Before the task is met.
    method: str = "reptile"
    episodes: int = 49_152
    tasks: int = 12
    inner_steps: int = 2
    rate: float = 0.1
    # In the task.
    adapt: bool = False
    steps: int = 5
    step_episodes: int = 128
    step_rate: float = 0.3
    spread: float = 0.25
    window: int = 64
    validations: int = 4

    @staticmethod
    def of(name: str, changes: Mapping[str, Any]) -> "Recipe":
        for key in changes:
            check_choice("train key", key, [field.name for field in dataclasses.fields(Recipe)])
        given = Recipe(**(HARMONY if name == "harmony" else {}) | dict(changes))
        check_choice("train.explore", given.explore, ("directed", "random"))
        methods = ("pooled",) if name == "harmony" else (*meta.METHODS, "pooled")
        check_choice(f"train.method of {name}", given.method, methods)
        return dataclasses.replace(
            given,
            samples=check_count("train.samples", given.samples, 1, MAX_SAMPLES),
            bonus=check_number("train.bonus", given.bonus, 1e-6, 1e3),
            episodes=check_count("train.episodes", given.episodes, 0, 10**9),
            tasks=check_count("train.tasks", given.tasks, 1, 256),
            inner_steps=check_count("train.inner_steps", given.inner_steps, 1, 32),
            rate=check_number("train.rate", given.rate, 0),
            adapt=check_flag("train.adapt", given.adapt),
            steps=check_count("train.steps", given.steps, 0, 10**6),
            step_episodes=check_count("train.step_episodes", given.step_episodes, 2, 4096),
            step_rate=check_number("train.step_rate", given.step_rate, 0),
            spread=check_number("train.spread", given.spread, 1e-6, 10),
            window=check_count("train.window", given.window, 1, 4096),
            validations=check_count("train.validations", given.validations, 1, 1000),
        )

    def trainer(self, tasks: Imagined) -> Trainer:
        if self.method == "pooled":
            return Evolution(tasks, self.rate, self.spread)
        inner = meta.Adaptation(tasks, self.step_rate, self.spread, _INNER_EPISODES)
        batch = min(_TASKS_AN_ITERATION, tasks.count)
        return meta.MetaLearning(inner, self.method, self.rate, self.inner_steps, batch)

    def adaptation(self, task: Imagined) -> Trainer:
        return meta.Adaptation(task, self.step_rate, self.spread, self.step_episodes)


HARMONY: dict[str, Any] = {"explore": "random", "bonus": 10.0, "method": "pooled"}
