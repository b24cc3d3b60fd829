"""The `train.` keys of the learned placers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import InputError, check_choice
from ...learn import maml
from ...learn.evolve import Evolution
from ...learn.task import Trainer
from ...policies.base import knob, static_knob
from ...scenario.knobs import with_checked
from .clusters import Imagined

MAX_SAMPLES = 16_384
HARMONY: dict[str, Any] = {"explore": "random", "bonus": 10.0, "method": "pooled"}
INFERENCE: dict[str, Any] = {"method": "inference", "tasks": 54, "episodes": 2048}
INFERENCE |= {"step_rate": 0.1}
PRIORS = ("learned", "pooled", "oracle")
_METHODS = ("inference", *maml.METHODS, "pooled")
_TASKS_AN_ITERATION = 4
_INNER_EPISODES = 16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    samples: int = knob(128, low=1, high=MAX_SAMPLES)
    explore: str = static_knob("directed", choices=("directed", "random"))
    bonus: float = knob(5.0, low=1e-6, high=1e3)
    # Training, before the task is known.
    method: str = static_knob("reptile", choices=_METHODS)
    episodes: int = knob(49_152, high=10**9)
    tasks: int = knob(12, low=1, high=256)
    inner_steps: int = knob(2, low=1, high=32)
    rate: float = knob(0.1, high=1e9)
    prior: str = static_knob("learned", choices=PRIORS)
    prior_updates: int = knob(600, high=10**6)
    # Adaptation to the task.
    adapt: bool = knob(False)
    steps: int = knob(5, high=10**6)
    step_episodes: int = knob(128, low=2, high=4096)
    step_rate: float = knob(0.3, high=1e9)
    spread: float = knob(0.25, low=1e-6, high=10)
    window: int = knob(0, low=1, high=4096)  # 0: as in `make_sim`
    validations: int = knob(4, low=1, high=1000)

    @staticmethod
    def of(name: str, changes: Mapping[str, Any]) -> "Recipe":
        start = Recipe(**HARMONY) if name == "harmony" else Recipe()
        if name == "meta" and changes.get("method") == "inference":
            start = Recipe(**INFERENCE)
        elif key := min(changes.keys() & {"prior", "prior_updates"}, default=None):
            raise InputError(f"train.{key} goes only with meta's train.method=inference")
        methods = (start.method,) if name == "harmony" else _METHODS
        check_choice(f"train.method of {name}", changes.get("method", start.method), methods)
        return with_checked("train", start, changes)

    def trainer(self, tasks: Imagined) -> Trainer:
        if self.method == "pooled":
            return Evolution(tasks, self.rate, self.spread)
        inner = maml.Adaptation(tasks, self.step_rate, self.spread, _INNER_EPISODES)
        batch = min(_TASKS_AN_ITERATION, tasks.count)
        return maml.MetaLearning(inner, self.method, self.rate, self.inner_steps, batch)

    def adaptation(self, task: Imagined) -> Trainer:
        return maml.Adaptation(task, self.step_rate, self.spread, self.step_episodes)
