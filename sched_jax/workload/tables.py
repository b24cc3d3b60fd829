"""Builds the table of jobs from a data frame, filling in what its rows leave out."""

from collections.abc import Mapping
from typing import cast

import jax
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool

from ..backend.compiler import guarded_jit
from ..backend.rows import gather
from ..backend.split import Split
from ..cluster.cluster import Cluster
from ..errors import InputError, check_choice
from .catalog import Model, shipped, to_profiles
from .jobs import TARGET_PER_DURATION, Jobs, Request
from .profile import Profile
from .servers import ServerProfile, ServerRequest
from .spec import WorkloadSpec
from .step_time import OwnProfile

_TASK_MEMORY_GB = 8  # assumed, for a worker and for a parameter server
_MAX_WORKERS = 12  # as far as the parameter-server measurements go for every model


def _ints(values: object) -> Array:
    return cast(Array, jax.device_put(np.asarray(values).astype(np.int32)))


def _floats(values: object) -> Array:
    return cast(Array, jax.device_put(np.asarray(values, np.float32)))


def _given_or(rows: pd.DataFrame, key: str, default: np.ndarray | float) -> np.ndarray:
    given = np.asarray(rows.get(key, np.full(len(rows), np.nan)), np.float64)
    return np.where(np.isnan(given), default, given)


def timed_by_model(rows: pd.DataFrame) -> Bool[np.ndarray, " rows"]:
    """Marks the rows that give no duration, which their model's profile then supplies."""
    return np.asarray(np.isnan(_given_or(rows, "duration", np.nan)))


def rigid_jobs(rows: pd.DataFrame, model: np.ndarray) -> Jobs:
    """Makes rigid jobs from the columns that all kinds of job have in common."""
    duration, gpus = _given_or(rows, "duration", np.nan), _ints(rows["num_gpus"])
    user, group = (pd.factorize(rows.get(key, np.zeros(len(rows))))[0] for key in ("user", "group"))
    request = Request(
        gpus=gpus,
        min_gpus=gpus,
        max_gpus=gpus,
        model=_ints(model),
        batch_size=_floats(_given_or(rows, "batch_size", 1)),
        adaptive=jax.device_put(np.zeros(len(rows), bool)),
        priority=_floats(_given_or(rows, "priority", 1)),
        target=_floats(_given_or(rows, "target", TARGET_PER_DURATION * duration)),
        user=_ints(user),
        group=_ints(group),
    )
    for key in {"time_limit", "deadline"} & set(rows):
        request = request.replace(**{key: _floats(_given_or(rows, key, np.inf))})
    return Jobs(
        submit=Split.from_float64(_given_or(rows, "submit_time", 0)),
        duration=_floats(duration),
        request=request,
        origin=_ints(np.arange(len(rows))),
        has_target=jax.device_put(_given_or(rows, "target", 0) > 0),
        predicted=_floats(rows["predicted"]) if "predicted" in rows else None,
    )


@guarded_jit
def _run_times(
    profiles: Profile, cluster: Cluster, model: Array, batch: Array, gpus: Array
) -> Array:
    return gather(profiles, model).ideal_run_time(cluster, batch, gpus)


def ring_jobs(
    rows: pd.DataFrame, models: Mapping[str, Model], spec: WorkloadSpec, cluster: Cluster
) -> tuple[Jobs, Profile, tuple[str, ...]]:
    """Makes ring all-reduce jobs from rows, and returns them with their profiles and names.

    A job without a duration takes its model's, and is as elastic as its model allows. A job with a
    duration is rigid unless it gives a range of GPUs.
    """
    check_choice("workload.model", spec.model, models)
    names = rows["model"].replace("", spec.model)
    used = set(names.unique())
    models = {
        name: model
        for name, model in models.items()
        if name in used or set(cluster.gpu_types) <= set(model.gpu_speed)
    }
    profiles, model = (
        to_profiles(models, cluster.gpu_types),
        pd.Index(list(models)).get_indexer(names),
    )
    if spec.step_time is not None:
        profiles = OwnProfile.of(profiles, spec.step_time, tuple(models))

    def of_model(key: str) -> np.ndarray:
        return np.asarray(np.take([getattr(values, key) for values in models.values()], model))

    gpus, by_model = rows["num_gpus"].to_numpy(), timed_by_model(rows)
    adaptive = by_model | (_given_or(rows, "adaptive", 0) > 0)
    batch = _given_or(rows, "batch_size", gpus * of_model("typical_local_batch"))
    if by_model.any() or spec.step_time is not None:
        times = _run_times(profiles, cluster, _ints(model), _floats(batch), _ints(gpus))
        for row in np.flatnonzero(~(np.isfinite(times) & (np.asarray(times) > 0)))[:1]:
            raise InputError(
                f"the step time of {names.iloc[row]} on {gpus[row]} GPUs is not a number above 0; "
                "check workload.step_time or workload.profiles"
            )
        rows = rows.assign(duration=_given_or(rows, "duration", np.asarray(times)))
    fed = np.maximum(batch, of_model("max_batch")) // of_model("min_local_batch")
    most = np.where(adaptive, np.maximum(np.minimum(fed, of_model("max_gpus")), gpus), gpus)
    fewest = np.where(adaptive, np.minimum(of_model("min_gpus"), gpus), gpus)
    jobs = rigid_jobs(rows.assign(batch_size=batch), model)
    request = jobs.request.replace(
        min_gpus=_ints(_given_or(rows, "min_gpus", fewest)),
        max_gpus=_ints(np.minimum(_given_or(rows, "max_gpus", most), cluster.num_gpus)),
        adaptive=jax.device_put(adaptive),
    )
    return jobs.replace(request=request), profiles, tuple(models)


def server_jobs(rows: pd.DataFrame, cluster: Cluster) -> tuple[Jobs, ServerProfile]:
    models = pd.DataFrame(shipped()["server_models"]).T
    jobs, ones = rigid_jobs(rows, models.index.get_indexer(rows["model"])), np.ones(len(rows))

    def needs(role: str) -> Array:
        cpus = models.loc[rows["model"], f"{role}_cpus"]
        return _floats(np.stack([cpus, _TASK_MEMORY_GB * ones], axis=1))

    synchronous = jax.device_put(rows["synchronous"].to_numpy(bool))
    request = jobs.request.replace(
        min_gpus=_ints(ones),
        max_gpus=_ints(min(_MAX_WORKERS, cluster.num_gpus) * ones),
        servers=ServerRequest(jobs.request.gpus, synchronous, needs("worker"), needs("server")),
    )
    tables = [models[key].tolist() for key in ("costs", "default_imbalance", "balanced_imbalance")]
    speeds = np.ones((len(models), len(cluster.gpu_types)))
    return jobs.replace(request=request), ServerProfile(*map(_floats, [*tables, speeds]))
