"""Fits a trace, or a generator's settings, to one cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..cluster.cluster import Cluster
from ..errors import InputError, check_choice
from ..ops.rows import gather
from ..ops.split import Split
from .catalog import Model, shipped_mix, to_profiles
from .generate import DURATIONS, Generator
from .jobs import MAX_SECONDS, TARGET_PER_DURATION, Jobs, Request
from .profile import Profile
from .replay import Replay
from .spec import WorkloadSpec
from .trace import Trace

Source = Generator | Replay


@dataclass(frozen=True)
class Workload:
    source: Source
    profiles: Profile
    num_sizes: int  # GPU counts in the widest elastic range
    offered_load: float  # NaN if all jobs arrive at once
    notes: list[str]


@jax.jit
def _run_times(profiles: Profile, cluster: Cluster, request: Request) -> jax.Array:
    return gather(profiles, request.model).ideal_run_time(cluster, request.batch_size, request.gpus)


def _complete(
    rows: pd.DataFrame, models: Mapping[str, Model], default_model: str, cluster: Cluster
) -> tuple[Jobs, Profile]:
    """Fills in what the rows leave open. A job without a duration takes its model's, and is
    elastic as far as its model allows; a job with one is rigid unless it says otherwise."""
    check_choice("workload.model", default_model, models)

    def column(key: str) -> np.ndarray:
        return np.asarray(rows.get(key, np.full(len(rows), np.nan)), np.float64)

    def given_or(key: str, default: np.ndarray | float) -> np.ndarray:
        return np.where(np.isnan(column(key)), default, column(key))

    def codes(key: str) -> jax.Array:
        values = rows.get(key, np.zeros(len(rows)))
        return jnp.asarray(pd.factorize(values)[0].astype(np.int32))

    model = pd.Index(list(models)).get_indexer(rows["model"].replace("", default_model))

    def of_model(key: str) -> np.ndarray:
        return np.asarray(np.take([getattr(values, key) for values in models.values()], model))

    gpus, by_model = column("num_gpus"), np.isnan(column("duration"))
    batch = given_or("batch_size", gpus * of_model("typical_local_batch"))
    useful = np.maximum(
        gpus, np.minimum(batch // of_model("min_local_batch"), of_model("max_gpus"))
    )
    most = np.minimum(given_or("max_gpus", np.where(by_model, useful, gpus)), cluster.num_gpus)
    request = Request(
        gpus=jnp.asarray(gpus.astype(np.int32)),
        min_gpus=jnp.asarray(given_or("min_gpus", np.where(by_model, 1, gpus)).astype(np.int32)),
        max_gpus=jnp.asarray(most.astype(np.int32)),
        model=jnp.asarray(model.astype(np.int32)),
        batch_size=jnp.asarray(batch.astype(np.float32)),
        priority=jnp.asarray(given_or("priority", 1).astype(np.float32)),
        target=jnp.asarray(np.ones(len(rows), np.float32)),
        user=codes("user"),
        group=codes("group"),
    )
    profiles = to_profiles(models, cluster.gpu_types)
    duration = column("duration")
    if by_model.any():
        duration = given_or("duration", np.asarray(_run_times(profiles, cluster, request)))
    target = given_or("target", TARGET_PER_DURATION * duration)
    jobs = Jobs(
        submit=Split.from_float64(given_or("submit_time", 0)),
        duration=jnp.asarray(duration.astype(np.float32)),
        request=request.replace(target=jnp.asarray(target.astype(np.float32))),
        origin=jnp.asarray(np.arange(len(rows), dtype=np.int32)),
    )
    return jobs, profiles


def _gpu_seconds(jobs: Jobs) -> np.ndarray:
    return np.asarray(np.asarray(jobs.duration, np.float64) * np.asarray(jobs.request.gpus))


def _num_sizes(request: Request) -> int:
    return int((np.asarray(request.max_gpus) - np.asarray(request.min_gpus)).max()) + 1


def _check_span(seconds: float, load: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(
            f"load={load:g} spreads the jobs over {seconds:.3g} s, past the limit of "
            f"{MAX_SECONDS:g} s; raise the load or use fewer jobs"
        )


def generated(
    spec: WorkloadSpec, models: Mapping[str, Model], cluster: Cluster, load: float
) -> Workload:
    notes = []
    if spec.sizes in DURATIONS:
        kinds = pd.DataFrame(spec.shares_by_gpus(), columns=["num_gpus", "share"])
        kinds = kinds.assign(model="", duration=spec.mean_duration)
        if kinds["num_gpus"].max() > cluster.num_gpus:
            raise InputError(
                f"workload.gpus asks for jobs of {kinds['num_gpus'].max()} GPUs, "
                f"but the cluster has {cluster.num_gpus}"
            )
    else:
        kinds = pd.DataFrame(shipped_mix()).rename(columns={"gpus": "num_gpus"})
        if kinds["num_gpus"].max() > cluster.num_gpus:
            notes.append(f"Generated jobs request at most the cluster's {cluster.num_gpus} GPUs.")
            kinds["num_gpus"] = kinds["num_gpus"].clip(upper=cluster.num_gpus)
    jobs, profiles = _complete(kinds, models, spec.model, cluster)
    shares = (kinds["share"] / kinds["share"].sum()).to_numpy()
    mean_gap = float(shares @ _gpu_seconds(jobs)) / (load * cluster.num_gpus)
    _check_span(mean_gap * spec.jobs, load)
    generator = Generator(
        kinds=jobs,
        shares=jnp.asarray(shares.astype(np.float32)),
        mean_gap=mean_gap,
        daily_swing=float(spec.daily_swing),
        burst_size=float(spec.burst_size),
        sigma=float(spec.sigma),
        pareto_shape=float(spec.pareto_shape),
        num_jobs=spec.jobs,
        arrivals=spec.arrivals,
        durations=spec.sizes if spec.sizes in DURATIONS else None,
    )
    return Workload(generator, profiles, _num_sizes(jobs.request), load, notes)


def replayed(
    trace: Trace,
    spec: WorkloadSpec,
    models: Mapping[str, Model],
    cluster: Cluster,
    load: float | None,
    resample: bool,
) -> Workload:
    rows = trace.jobs
    trace.reject(
        (rows["num_gpus"] > cluster.num_gpus).to_numpy(),
        f"needs {{num_gpus}} GPUs, but the cluster has {cluster.num_gpus} and the largest job "
        f"{rows['num_gpus'].max()}; raise cluster.nodes or cluster.gpus_per_node",
    )
    unknown = ~rows["model"].isin(["", *models]).to_numpy()
    trace.reject(
        unknown & rows["duration"].isna().to_numpy(),
        f"has the unknown model {{model!r}}; choose from: {', '.join(models)}",
    )
    notes = []
    if trace.skipped:
        counts = (f"{count:,} with {reason}" for reason, count in trace.skipped.items())
        notes.append(f"Skipped rows: {', '.join(counts)}.")
    if trace.ignored_columns:
        notes.append(f"Ignored columns: {', '.join(trace.ignored_columns)}.")
    if unknown.any():
        names = ", ".join(rows["model"][unknown].unique()[:5])
        notes.append(f"Jobs of unknown models ({names}) run like {spec.model}: {unknown.sum():,}.")
        rows = rows.assign(model=rows["model"].mask(unknown, ""))
    jobs, profiles = _complete(rows, models, spec.model, cluster)

    submit = rows["submit_time"].to_numpy()
    busy_seconds = float(_gpu_seconds(jobs).sum()) / cluster.num_gpus
    if load is not None:
        if not submit[-1]:
            raise InputError(f"{trace.path}: all jobs arrive at once, so load= cannot rescale it")
        _check_span(busy_seconds / load, load)
        submit = submit * (busy_seconds / load / submit[-1])
    gaps = np.append(submit[-1] / max(len(submit) - 1, 1), np.diff(submit))
    replay = Replay(
        jobs=jobs.replace(submit=Split.from_float64(submit)),
        gaps=jnp.asarray(gaps.astype(np.float32)),
        block=min(spec.block or math.isqrt(len(rows)), len(rows)) if resample else None,
    )
    offered = load or (busy_seconds / submit[-1] if submit[-1] else math.nan)
    return Workload(replay, profiles, _num_sizes(jobs.request), float(offered), notes)
