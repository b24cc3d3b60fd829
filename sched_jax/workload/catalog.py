"""The fitted models that ship with the package, and the mix of jobs that train them."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from .profile import Profile

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Model:
    """A `Profile` on the host, with what is needed to make jobs of it."""

    compute_fixed: float
    compute_per_sample: float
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
    max_gpus: int
    gpu_speed: Mapping[str, float]  # by GPU type

    @property
    def typical_local_batch(self) -> float:
        return float(round((self.min_local_batch * self.max_local_batch) ** 0.5))


@functools.cache
def _shipped() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("profiles.json").read_text()))


def shipped_models() -> dict[str, Model]:
    return {name: Model(**values) for name, values in _shipped()["models"].items()}


def shipped_mix() -> list[dict[str, Any]]:
    """Kinds of job, each with its `model`, `gpus`, `batch_size` and `share`."""
    return list(_shipped()["mix"])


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
    return Profile(**{key: jnp.asarray(np.array(v, np.float32)) for key, v in columns.items()})
