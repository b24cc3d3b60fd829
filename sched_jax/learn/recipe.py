"""The `train.` keys, with their defaults and ranges."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, as_tuple, check_choice, check_number
from ..policies.base import knob, static_knob
from ..scenario.knobs import with_checked

MAX_SAMPLES = 16_384
PRIORS = ("learned", "pooled", "oracle")
_TIMES = ("horizon", "bootstrap", "foresight")
# The keys that each scenario of a mixture may have its own value of.
SCENARIO_KEYS = (*_TIMES, "choices", "loads", "window", "episode_jobs", "teacher", "method")
# The defaults that depend on the method.
METHODS: dict[str, dict[str, Any]] = {
    "ppo": {"rate": 0.003, "temperature": 0.0},
    "sac": {"rate": 0.001, "temperature": 0.001},
    "actor_critic": {"rate": 0.003, "temperature": 0.0},
    "clone": {"rate": 0.01, "group": 1},
    "evolve": {"rate": 0.01, "batch": 128, "group": 2},
}
# The placers' networks all learn by `evolve`, and their methods name what they learn from.
_PLACING = METHODS["evolve"] | {"rate": 0.1, "spread": 0.25, "validations": 4}
_PLACER_METHODS: dict[str, dict[str, Any]] = {
    "inference": _PLACING,
    "pooled": _PLACING | {"episodes": 49_152, "step_rate": 0.3},
    "ridge": {},
}
_SAMPLING = ("samples", "explore", "bonus", "window")
ADAPTATION_KEYS = (*_SAMPLING, "adapt", "steps", "step_episodes", "step_rate", "spread")
_POOLED = (*ADAPTATION_KEYS, "method", "episodes", "batch", "rate", "validations")
_PLACER_KEYS = {
    "inference": (*_POOLED, "tasks", "prior", "prior_updates"),
    "pooled": _POOLED,
    "ridge": _SAMPLING,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run."""

    method: str = static_knob("ppo", choices=(*METHODS, *_PLACER_METHODS))
    episodes: int = knob(2048, high=10**9)
    batch: int = knob(16, low=1, high=2**16)  # episodes in an iteration
    group: int = knob(4, low=1, high=256)  # of them, which have the same jobs
    updates: int = knob(8, low=1, high=1024)  # in an iteration, each on its own share of the data
    choices: int = knob(4, low=1, high=1000)  # of each kind, that are kept for each job
    rate: float = knob(0.0, high=1e9)
    temperature: float = knob(0.0, high=1e9)
    horizon: float = knob(1500.0, low=1, high=1e9)  # seconds, over which costs are discounted
    bootstrap: float = knob(3000.0, low=1e-3, high=1e12)  # seconds, until the critic takes over
    foresight: float = knob(60_000.0, high=1e9)  # seconds of costs that set the backlog's prices
    spread: float = knob(0.02, low=1e-6, high=10)  # of the noise on the parameters
    utility_share: float = knob(0.0, high=1)
    loads: tuple[float, float] = (1.0, 1.0)
    window: int = knob(0, low=1, high=4096)  # 0: as in `make_sim`
    episode_jobs: int = knob(0, low=2, high=10**6)  # 0: the scenario's, or an excerpt of a trace
    validations: int = knob(10, low=1, high=1000)
    teacher: str = "waterfill"  # the policy to clone, and to compare with in validation
    # From here on, the keys are only for the learned placers.
    samples: int = knob(128, low=1, high=MAX_SAMPLES)  # of jobs' speeds, in each task
    explore: str = static_knob("directed", choices=("directed", "random"))
    bonus: float = knob(5.0, low=1e-6, high=1e3)
    tasks: int = knob(54, low=1, high=256)
    prior: str = static_knob("learned", choices=PRIORS)
    prior_updates: int = knob(600, high=10**6)
    adapt: bool = knob(False)
    steps: int = knob(5, high=10**6)  # of adaptation
    step_episodes: int = knob(128, low=2, high=4096)
    step_rate: float = knob(0.1, high=1e9)

    @staticmethod
    def of(
        changes: Mapping[str, Any],
        time_scale: float = 1.0,
        methods: Sequence[str] = tuple(METHODS),
    ) -> "Recipe":
        """Checks the keys. The default times are multiplied by the workload's `time_scale`.

        `methods` are those that can train the policy, with its default first.
        """
        method = changes.get("method", methods[0])
        check_choice("train.method", method, methods)
        for key in changes:
            check_choice("train key", key, _keys_of(method))
        factor = min(max(time_scale, 2**-10), 2**14)  # within the keys' ranges
        keys = {key: factor * getattr(Recipe, key) for key in _TIMES}
        keys |= (METHODS | _PLACER_METHODS)[method] | dict(changes)
        teacher, loads = str(keys.pop("teacher", Recipe.teacher)), _loads(keys.pop("loads", 1))
        recipe = with_checked("train", Recipe(method=method, loads=loads, teacher=teacher), keys)
        if recipe.method == "evolve" and recipe.group != 2:
            raise InputError("train.method=evolve compares pairs, so train.group must be 2")
        if recipe.batch % recipe.group:
            raise InputError(
                f"train.batch={recipe.batch} must be a multiple of train.group={recipe.group}"
            )
        return recipe

    def settings(self) -> dict[str, Any]:
        """Gives the values of the keys that its method takes."""
        return {key: getattr(self, key) for key in _keys_of(self.method)}


def _keys_of(method: str) -> Sequence[str]:
    keys = [field.name for field in dataclasses.fields(Recipe)]
    return _PLACER_KEYS.get(method, keys[: keys.index("samples")])


def _loads(given: object) -> tuple[float, float]:
    loads = [check_number("train.loads", load, 0.01, 100) for load in as_tuple(given)]
    if len(loads) not in (1, 2) or loads[0] > loads[-1]:
        raise InputError(f"train.loads must be [LOW,HIGH], not {loads}")
    return loads[0], loads[-1]
