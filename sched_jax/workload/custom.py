"""A workload whose jobs come from a user's own function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Int, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather
from ..backend.split import Split
from ..errors import InputError, check_choice, check_count
from .jobs import MAX_JOBS, MAX_SECONDS, MIN_SECONDS, TARGET_PER_DURATION, Jobs
from .pacing import Pacing, product, stretch
from .terms import JobTerms

JobsFn = Callable[[PRNGKeyArray], Mapping[str, Any]]

MAX_SIZES = 256  # GPU counts in one job's elastic range
_REQUIRED = ("submit_time", "num_gpus", "duration")
_OPTIONAL = ("min_gpus", "max_gpus", "priority", "target", "user", "group", "model", "models")
_TERMS = ("time_limit", "deadline", "tenant")
_FAULTS = {
    "submit_time": f"a submit_time that is not a number within {MAX_SECONDS:g} s of the first",
    "duration": f"a duration that is not between {MIN_SECONDS:g} and {MAX_SECONDS:g} s",
    "num_gpus": "a num_gpus that is not a whole number from 1 to the cluster's GPUs",
    "range": "a min_gpus below 1 or above its num_gpus, or a max_gpus below its num_gpus",
    "sizes": f"more than the limit of {MAX_SIZES} sizes from min_gpus to max_gpus",
    "utility": "a priority below 0, or a target that is not positive",
    "terms": "a time_limit or deadline that is not positive, or a tenant past tenants.quotas",
    "model": "a model that is no index into models",
    "load": f"submit times that are all equal, or that load= spreads past {MAX_SECONDS:g} s",
}


def _columns(function: JobsFn, key: PRNGKeyArray) -> tuple[dict[str, Array], tuple[str, ...]]:
    """Calls the function, and returns its columns at equal length and the names of its models."""
    given = function(key)
    if not isinstance(given, Mapping):
        raise InputError(f"workload.generator must return a dict, not {type(given).__name__}")
    given = dict(given)
    for name in given:
        check_choice("column of workload.generator", name, (*_REQUIRED, *_OPTIONAL, *_TERMS))
    if missing := [name for name in _REQUIRED if name not in given]:
        raise InputError(f"workload.generator must also return {', '.join(missing)}")
    if isinstance(given.get("model"), str):
        given |= {"models": [given["model"]], "model": 0}
    if ("model" in given) != ("models" in given) or isinstance(given.get("models"), str):
        raise InputError(
            "workload.generator must return as model either one name, or indices into a list of "
            "names that it returns as models"
        )
    names = tuple(given.pop("models", ()))
    columns = {name: jnp.asarray(values) for name, values in given.items()}
    shape = columns["submit_time"].shape
    for name, values in columns.items():
        if len(shape) != 1 or values.shape not in (shape, ()):
            raise InputError(
                f"workload.generator must return one value for each job, but {name} has the "
                f"shape {values.shape} and submit_time {shape}"
            )
    return {name: jnp.broadcast_to(values, shape) for name, values in columns.items()}, names


def outline(function: JobsFn) -> tuple[int, tuple[str, ...], bool]:
    """Traces the function, and gives its number of jobs, its models and whether any is elastic."""
    if not callable(function):
        raise InputError(f"workload.generator must be a function of a random key, not {function!r}")
    names: list[str] = []

    def arrays() -> dict[str, Array]:
        columns, names[:] = _columns(function, jax.random.key(0))
        return columns

    try:
        with jax.enable_x64(False):
            columns = jax.eval_shape(arrays)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"workload.generator must work under jax.jit, but: {cause}") from error
    count = check_count("workload.generator's jobs", len(columns["duration"]), 1, MAX_JOBS)
    return count, tuple(names), "min_gpus" in columns or "max_gpus" in columns


class Custom(PyTreeNode):
    """Makes each replica's jobs from the columns that a user's function returns."""

    kinds: Jobs  # a row for each of its models
    pacing: Pacing
    num_gpus: int  # of the cluster
    function: JobsFn = struct.field(pytree_node=False)
    num_jobs: int = struct.field(pytree_node=False)
    terms: JobTerms = JobTerms()  # the function's own columns go before them

    def draw(self, key: PRNGKeyArray, replica: Int[Array, ""]) -> Jobs:
        """Draws a replica's jobs. If any is invalid, all get a negative `origin` and never fit."""
        columns, _ = _columns(self.function, key)
        columns = gather(columns, jnp.argsort(columns["submit_time"], stable=True))

        def column(name: str, default: Any = None, dtype: Any = jnp.float32) -> Array:
            return jnp.broadcast_to(columns.get(name, default), self.num_jobs).astype(dtype)

        submit, duration, gpus = column("submit_time"), column("duration"), column("num_gpus")
        fewest, most = column("min_gpus", gpus), column("max_gpus", gpus)
        kind = gather(self.kinds.request, column("model", 0, jnp.int32))
        request = kind.replace(
            gpus=gpus.astype(jnp.int32),
            min_gpus=fewest.astype(jnp.int32),
            max_gpus=jnp.minimum(most, self.num_gpus).astype(jnp.int32),
            batch_size=gpus * kind.batch_size,
            priority=column("priority", 1),
            target=column("target", TARGET_PER_DURATION * duration),
            user=column("user", 0, jnp.int32),
            group=column("group", 0, jnp.int32),
        )
        request = self.terms.drawn(request, duration, key)
        own = {name: column(name) for name in _TERMS[:2] if name in columns}
        keeps_terms = jnp.stack([duration * 0 + 1, *own.values()]).min(axis=0) > 0
        if "tenant" in columns and self.terms.tenant_shares is not None:
            own["tenant"] = column("tenant", dtype=jnp.int32)
            keeps_terms &= (own["tenant"] >= 0) & (own["tenant"] < len(self.terms.tenant_shares))
        request = request.replace(**own)
        jobs = Jobs(
            submit=Split.of(submit).plus(-submit[0]),
            duration=duration,
            request=request,
            origin=jnp.arange(self.num_jobs, dtype=jnp.int32),
            has_target=jnp.full(self.num_jobs, "target" in columns),
        )
        paced = product(jobs.submit, stretch(jobs, self.pacing.load, self.num_gpus))

        def counts(values: Array, low: Any, high: Any) -> Bool[Array, " jobs"]:
            return jnp.logical_and((values >= low) & (values <= high), values == jnp.round(values))

        holds = {
            "submit_time": jobs.submit.high <= MAX_SECONDS,
            "duration": (duration >= MIN_SECONDS) & (duration <= MAX_SECONDS),
            "num_gpus": counts(gpus, 1, self.num_gpus),
            "range": counts(fewest, 1, gpus) & counts(most, gpus, jnp.inf),
            "sizes": request.max_gpus - request.min_gpus < MAX_SIZES,
            "utility": (request.priority >= 0) & (request.target > 0),
            "terms": keeps_terms,
            "model": counts(column("model", 0), 0, len(self.kinds.duration) - 1),
            "load": paced.high <= MAX_SECONDS,
        }
        table = jnp.stack([holds[fault] for fault in _FAULTS])
        is_good, too_many = table.all(), self.num_gpus + 1
        sizes = {
            name: jnp.where(is_good, getattr(request, name), too_many)
            for name in ("gpus", "min_gpus", "max_gpus")
        }
        return jobs.replace(
            submit=jax.tree.map(lambda part: jnp.where(is_good, part, 0), paced),
            request=request.replace(**sizes),
            origin=jnp.where(is_good, jobs.origin, -1 - jnp.argmin(table.all(axis=1))),
        )

    def paced(self, kinds: Jobs, load: Split, num_gpus: int | Array) -> "Custom":
        return self.replace(pacing=self.pacing.replace(load=load))

    @staticmethod
    def check(jobs: Jobs, replicas: Int[np.ndarray, " chunk"] | None = None) -> None:
        """Refuses the first of some drawn replicas that has a job which cannot be used."""
        codes = np.asarray(jobs.origin)[:, 0]
        for at in np.flatnonzero(codes < 0):
            if replicas is None or replicas[at] >= 0:
                where = "" if replicas is None else f" (replica {replicas[at]})"
                fault = list(_FAULTS.values())[-1 - codes[at]]
                raise InputError(f"workload.generator gave a job {fault}{where}")
