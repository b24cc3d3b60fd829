"""The `train.` keys of DARS, with their defaults and checks."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, as_tuple, check_choice, check_count, check_number
from ...learn.critics import ActorCritic
from ...learn.evolve import Evolution
from ...learn.ppo import Ppo
from ...learn.task import Task, Trainer

METHODS: dict[str, Any] = {
    "evolve": Evolution,
    "actor_critic": ActorCritic,
    "ppo": Ppo,
    "sac": ActorCritic,
}
GAUSSIAN_METHODS = ("ppo", "sac")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str = "evolve"
    episodes: int = 8192
    clone_updates: int = 1500
    rate: float | None = None  # None: the method's own
    spread: float = Evolution.sigma  # of the noise on parameters; `spread` is the public key
    temperature: float = 0.01
    utility_share: float = 0.3
    loads: tuple[float, float] = (0.7, 1.5)
    window: int = 96
    validations: int = 10

    @staticmethod
    def of(changes: Mapping[str, Any]) -> "Recipe":
        for key in changes:
            check_choice("train key", key, [field.name for field in dataclasses.fields(Recipe)])
        given = Recipe(**changes)
        check_choice("train.method", given.method, METHODS)
        loads = [check_number("train.loads", load, 0.01, 100) for load in as_tuple(given.loads)]
        if len(loads) not in (1, 2) or loads[0] > loads[-1]:
            raise InputError(f"train.loads must be [LOW,HIGH], not {loads}")
        rate = METHODS[given.method].rate if given.rate is None else given.rate
        return Recipe(
            method=given.method,
            episodes=check_count("train.episodes", given.episodes, 0, 10**9),
            clone_updates=check_count("train.clone_updates", given.clone_updates, 0, 10**7),
            rate=check_number("train.rate", rate, 0),
            spread=check_number("train.spread", given.spread, 1e-6, 10),
            temperature=check_number("train.temperature", given.temperature, 0),
            utility_share=check_number("train.utility_share", given.utility_share, 0, 1),
            loads=(loads[0], loads[-1]),
            window=check_count("train.window", given.window, 1, 4096),
            validations=check_count("train.validations", given.validations, 1, 1000),
        )

    def trainer(self, task: Task) -> Trainer:
        options = {"evolve": {"sigma": self.spread}, "sac": {"temperature": self.temperature}}
        trainer: Trainer = METHODS[self.method](task, self.rate, **options.get(self.method, {}))
        return trainer
