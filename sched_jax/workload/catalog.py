"""The fitted models that ship with the package, and the mix of jobs that train them."""

import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ..errors import InputError, check_number
from .profile import Profile

FORMAT_VERSION = 1
# The key in the file of profiles for each type of GPU on which slowdowns were measured.
SLOWDOWN_TABLES = {"v100": "slowdowns", "p100": "slowdowns_p100", "k80": "slowdowns_k80"}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A `Profile` on the host, with what is needed to make jobs of it."""

    compute_fixed: float
    compute_per_sample: float
    solo_factor: float
    gradient_bytes: float
    latency_per_gpu: float
    latency_per_node: float
    overlap: float
    min_local_batch: float
    max_local_batch: float
    min_batch: float
    max_batch: float
    least_steps: float
    noise_scale: float
    min_gpus: int = 1  # the fewest whose memory holds its state
    max_gpus: int
    has_length: bool = True  # whether its steps to convergence are known
    gpu_speed: Mapping[str, float]  # by GPU type

    @property
    def typical_local_batch(self) -> float:
        return float(round((self.min_local_batch * self.max_local_batch) ** 0.5))


@functools.cache
def shipped() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("profiles.json").read_bytes()))


def shipped_models() -> dict[str, Model]:
    return {name: Model(**values) for name, values in shipped()["models"].items()}


def shipped_mix() -> list[dict[str, Any]]:
    """Returns the Pollux mix's kinds of job, with `model`, `gpus`, `batch_size` and `share`."""
    return list(shipped()["mix"])


def excess_slowdowns(names: Sequence[str], gpu: str = "v100") -> Float[Array, "models models"]:
    """Returns each model's slowdown beside each other model, minus 1, or 0 if it is unknown."""
    known = shipped()[SLOWDOWN_TABLES[gpu]]
    table = [[known.get(own, {}).get(other, 1) - 1 for other in names] for own in names]
    excess: Array = jax.device_put(np.array(table, np.float32))
    return excess


def pair_speeds(names: Sequence[str], gpu: str) -> Float[np.ndarray, "models models"]:
    """Returns each model's speed on one GPU with each other model, over its speed alone.

    It is 0 for a pair that did not run, and for a model or a type of GPU that was not measured.
    """
    known = shipped()["pair_speeds"].get(gpu, {})
    table = [[known.get(own, {}).get(other, 0) for other in names] for own in names]
    return np.array(table, np.float32)


def checked_models(content: Mapping[str, Any], source: str) -> dict[str, Model]:
    """Checks and returns the models in a user's file of profiles."""
    models = {}
    for name, values in content["models"].items():
        try:
            models[name] = Model(**values)
            numbers = {**values, **models[name].gpu_speed}
        except TypeError as error:
            raise InputError(f"{source}: model {name} lacks a key or has an unknown one") from error
        for key in numbers.keys() - {"gpu_speed", "has_length"}:
            low = 0 if key.startswith(("latency", "gradient", "compute_fixed", "noise")) else 1e-12
            check_number(f"{source}: {name}.{key}", numbers[key], low, 1e15)
    return models


def with_assumed_speeds(
    model: Model, models: Mapping[str, Model], gpu_types: Sequence[str]
) -> Model:
    """Gives a model a speed on each of `gpu_types` that it was not measured on.

    Its speed ratio between two types is the geometric mean over the models measured on both. A type
    that no such ratio reaches is taken to be as fast as the model's fastest.
    """
    speeds, measured = dict(model.gpu_speed), [other.gpu_speed for other in models.values()]
    while set(gpu_types) - set(speeds):
        ratios: dict[tuple[str, str], list[float]] = {}
        for other in measured:
            for known, new in itertools.product(other, other):
                if known in speeds and new not in speeds:
                    ratios.setdefault((known, new), []).append(other[new] / other[known])
        if not ratios:
            break
        known, new = max(ratios, key=lambda pair: len(ratios[pair]))
        speeds[new] = speeds[known] * statistics.geometric_mean(ratios[known, new])
    here = [speeds[kind] for kind in gpu_types if kind in speeds]
    fastest = max(here or model.gpu_speed.values(), default=1.0)
    return dataclasses.replace(model, gpu_speed=dict.fromkeys(gpu_types, fastest) | speeds)


def to_profiles(models: Mapping[str, Model], gpu_types: Sequence[str]) -> Profile:
    for name, model in models.items():
        for gpu_type in gpu_types:
            if gpu_type not in model.gpu_speed:
                raise InputError(
                    f"cluster.gpu_type: model {name} has no speed on {gpu_type!r}; "
                    f"it has: {', '.join(model.gpu_speed)}"
                )
    columns: dict[str, list[Any]] = {
        field.name: [getattr(model, field.name) for model in models.values()]
        for field in dataclasses.fields(Profile)
    }
    columns["gpu_speed"] = [[speed[kind] for kind in gpu_types] for speed in columns["gpu_speed"]]
    return Profile(**{key: jax.device_put(np.array(v, np.float32)) for key, v in columns.items()})
