"""Fits a trace, a generator's settings or a user's function to one cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ..backend.compiler import Compiler
from ..backend.split import Split
from ..cluster.cluster import Cluster
from ..errors import InputError, check_choice
from . import recurring
from .catalog import Model, with_assumed_speeds
from .custom import MAX_SIZES, Custom, outline
from .generate import DURATIONS, Generator
from .jobs import MAX_SECONDS, Jobs, Request
from .language_models import GPU_TYPE, language_models
from .mixes import RECURRING, WITH_TARGETS, kinds_of
from .pacing import Pacing, exact
from .pipeline import Pipeline
from .prediction import Predictor, identify
from .profile import Profile
from .replay import Replay
from .resources import MILLI, Resources
from .servers import MAX_SERVERS, ServerProfile, ServerRequest
from .spec import WorkloadSpec
from .tables import rigid_jobs, ring_jobs, server_jobs, timed_by_model
from .terms import JobTerms
from .trace import Trace

Source = Generator | Replay | Custom
_SAMPLED_JOBS = 8192  # of a user's function, from which its load is estimated
# The law of the factor on a mix's durations.
_LAWS = {"pollux": None, **dict.fromkeys(RECURRING, "recurring")}


class Names(NamedTuple):
    """What the indices in the jobs' `Request`s stand for. A job that has none of a kind has ''."""

    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()  # from the trace's column `account`, or else `tenant`
    qos: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()  # in the order of the cluster's `Layout.partitions`


@dataclass(frozen=True)
class Workload:
    source: Source
    profiles: Profile | ServerProfile | Pipeline
    num_sizes: int  # GPU counts in the widest elastic range
    offered_load: float  # NaN if all jobs arrive at once
    notes: list[str]
    models: tuple[str, ...] = ()  # the names of the profiles, unless jobs have servers
    seats: int = 0  # for parameter servers, on a node
    first_row: int = 0  # of a trace; those before it are only history
    tenants: tuple[str, ...] = ()  # their names
    names: Names = field(default_factory=Names)
    drawn_users: tuple[int, ...] = ()  # those in a sample from `workload.generator`
    # The offered load without the work that would fall after the last submission.
    load_in_span: float = field(kw_only=True)
    # Whether a row of `table` has its duration from its model's profile on this cluster.
    timed_by_model: Bool[np.ndarray, " rows"] = field(kw_only=True)

    @property
    def table(self) -> Jobs:
        """The trace's jobs, or the kinds that jobs are drawn from."""
        return table_of(self.source)


def table_of(source: Source) -> Jobs:
    return source.jobs if isinstance(source, Replay) else source.kinds


def gpus_of(jobs: Jobs) -> np.ndarray:
    """Gives each job's requested GPUs on the host, with a share of one as a fraction."""
    request = jax.device_get(jobs.request)
    return np.asarray(request.in_gpus(request.gpus))


def _gpu_seconds(jobs: Jobs) -> np.ndarray:
    return np.asarray(np.asarray(jobs.duration, np.float64) * gpus_of(jobs))


def _load_in_span(jobs: Jobs, submit: Float[np.ndarray, " jobs"], cluster: Cluster) -> float:
    """The share of the cluster that jobs would use up to the last submission, if none waited."""
    if not submit[-1]:
        return math.nan
    seconds = np.minimum(np.asarray(jobs.duration, np.float64), submit[-1] - submit)
    return float((seconds * gpus_of(jobs)).sum() / submit[-1] / cluster.num_gpus)


def _num_sizes(request: Request) -> int:
    return int((np.asarray(request.max_gpus) - np.asarray(request.min_gpus)).max()) + 1


def _seats(request: ServerRequest, cluster: Cluster) -> int:
    """As many as the largest node could fill; refuses a cluster that no job would fit."""
    resources = np.stack([cluster.cpus, cluster.memory_gb], axis=1)
    worker, server = np.asarray(request.worker_needs), np.asarray(request.server_needs)
    gpus = np.asarray(cluster.has_gpu).sum(axis=1, keepdims=True)
    spare = resources - gpus * worker.max(axis=0)
    if (spare < 0).any() or not (spare >= server.max(axis=0)).all(axis=1).any():
        raise InputError(
            "cluster.cpus_per_node and cluster.memory_gb must hold a worker for each GPU "
            f"({worker[:, 0].max():g} CPUs, {worker[:, 1].max():g} GB) and at least one server"
        )
    return int(min((resources // server.min(axis=0)).min(axis=1).max(), 4 * MAX_SERVERS))


def check_span(seconds: float, load: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(
            f"load={load:g} spreads the jobs over {seconds:.3g} s, past the limit of "
            f"{MAX_SECONDS:g} s; raise the load or use fewer jobs"
        )


def _with_default_on_all_types(
    models: Mapping[str, Model], name: str, rows: pd.DataFrame, cluster: Cluster, notes: list[str]
) -> Mapping[str, Model]:
    """Lets jobs that are known only by their duration run on types that their model lacks.

    A duration is never computed from an assumed speed: such a job is refused later.
    """
    if name not in models or set(cluster.gpu_types) <= set(models[name].gpu_speed):
        return models
    if (
        not (rows["model"] == "").any()
        or timed_by_model(rows[rows["model"].isin(["", name])]).any()
    ):
        return models
    model = with_assumed_speeds(models[name], models, cluster.gpu_types)
    lacked = ", ".join(kind for kind in cluster.gpu_types if kind not in models[name].gpu_speed)
    note = f"{name} was not measured on {lacked}, so a speed is assumed"
    if len(cluster.gpu_types) == 1:
        notes.append(f"{note}. It sets only how much the network slows a job.")
    else:
        speeds = {kind: model.gpu_speed[kind] for kind in cluster.gpu_types}
        listed = ", ".join(f"{kind} {x / max(speeds.values()):.2g}" for kind, x in speeds.items())
        notes.append(f"{note}. Durations hold on the fastest type; relative speeds: {listed}.")
    return {**models, name: model}


def _kinds(spec: WorkloadSpec, cluster: Cluster, notes: list[str]) -> pd.DataFrame:
    if spec.sizes in DURATIONS:
        kinds = pd.DataFrame(spec.shares_by_gpus(), columns=["num_gpus", "share"])
        if kinds["num_gpus"].max() > cluster.num_gpus:
            raise InputError(
                f"workload.gpus asks for jobs of {kinds['num_gpus'].max()} GPUs, "
                f"but the cluster has {cluster.num_gpus}"
            )
        return kinds.assign(model="", duration=spec.mean_duration)
    kinds = kinds_of(spec.sizes, spec.task, spec.mean_duration)
    if kinds["num_gpus"].max() > cluster.num_gpus:
        notes.append(f"Generated jobs request at most the cluster's {cluster.num_gpus} GPUs.")
    counts = kinds.filter(["num_gpus", "min_gpus"]).clip(upper=cluster.num_gpus)
    return kinds.assign(**counts)


def _recurring_kinds(
    spec: WorkloadSpec, profiles: Pipeline, predictor: Predictor | None
) -> pd.DataFrame:
    kinds = recurring.groups(profiles, spec.one_gpu_share, spec.mean_duration, spec.sigma)
    if predictor is None or predictor.name == "oracle":
        return kinds
    count = recurring.DEFAULT_HISTORY if spec.history is None else spec.history
    return kinds.assign(predicted=predictor.predict(recurring.draw_history(kinds, count), kinds))


def generated(
    spec: WorkloadSpec,
    models: Mapping[str, Model],
    cluster: Cluster,
    load: float,
    predictor: Predictor | None = None,
    fixed_nic_share: bool = False,
) -> Workload:
    notes: list[str] = []
    profiles: Profile | ServerProfile | Pipeline
    names: tuple[str, ...] = ()
    if spec.sizes == "llm" and cluster.gpu_types != (GPU_TYPE,):
        notes.append(f"Language-model jobs run on every type of GPU as they do on {GPU_TYPE}.")
    if spec.sizes in RECURRING:
        staged = language_models if spec.sizes == "llm" else recurring.pipelines
        profiles, names = staged(cluster, fixed_nic_share)
        kinds = _recurring_kinds(spec, profiles, predictor)
        jobs = rigid_jobs(kinds, kinds["model"].to_numpy())
    elif spec.sizes == "parameter_server":
        jobs, profiles = server_jobs(kinds := _kinds(spec, cluster, notes), cluster)
    else:
        kinds = _kinds(spec, cluster, notes)
        models = _with_default_on_all_types(models, spec.model, kinds, cluster, notes)
        if spec.sizes == "contended":  # its small models were measured only on V100
            models = {**models} | {
                name: with_assumed_speeds(models[name], models, cluster.gpu_types)
                for name in kinds["model"]
            }
        jobs, profiles, names = ring_jobs(kinds, models, spec, cluster)
    shares = (kinds["share"] / kinds["share"].sum()).to_numpy()
    mean_gap = float(shares @ _gpu_seconds(jobs)) / (load * cluster.num_gpus)
    check_span(mean_gap * spec.jobs, load)
    law = spec.sizes if spec.sizes in DURATIONS else _LAWS.get(spec.sizes, "lognormal")
    generator = Generator(
        kinds=jobs,
        shares=jax.device_put(shares.astype(np.float32)),
        mean_gap=mean_gap,
        daily_swing=float(spec.daily_swing),
        burst_size=float(spec.burst_size),
        sigma=float(spec.sigma),
        pareto_shape=float(spec.pareto_shape),
        pacing=Pacing(
            exact(load),
            jax.device_put(timed_by_model(kinds)),
            exact(shares),
            exact(kinds["iterations"].to_numpy()) if "iterations" in kinds else None,
        ),
        num_jobs=spec.jobs,
        arrivals=spec.arrivals,
        durations=law,
        converge=spec.sizes in (*WITH_TARGETS, "parameter_server"),
        deadlines=spec.sizes in WITH_TARGETS,
        terms=JobTerms(
            None,
            float(spec.deadline_share) or None,
            spec.limit_accuracy and float(spec.limit_accuracy),
        ),
    )
    servers = jobs.request.servers
    return Workload(
        generator,
        profiles,
        _num_sizes(jobs.request) if servers is None else 1,
        load,
        notes,
        names,
        seats=0 if servers is None else _seats(servers, cluster),
        load_in_span=load,
        timed_by_model=timed_by_model(kinds),
    )


def custom(
    spec: WorkloadSpec, models: Mapping[str, Model], cluster: Cluster, load: float | None
) -> Workload:
    """Makes the workload of `spec.generator`. Its load and largest job are those of a sample."""
    assert spec.generator is not None
    count, names, is_elastic = outline(spec.generator)
    for name in names:
        check_choice("model of workload.generator", name, models)
    notes: list[str] = []
    kinds = pd.DataFrame({"model": list(names or [""]), "num_gpus": 1, "duration": 1.0})
    models = _with_default_on_all_types(models, spec.model, kinds, cluster, notes)
    table, profiles, names = ring_jobs(kinds, models, spec, cluster)
    pacing = Pacing(exact(load or math.nan), jax.device_put(timed_by_model(kinds)))
    source = Custom(table, pacing, cluster.num_gpus, spec.generator, count)
    sample = jax.device_get(Compiler().call(_sample, source))
    source.check(sample)
    submit = sample.submit.to_float64()
    capacity = submit[:, -1].sum() * cluster.num_gpus or math.nan
    in_span = np.minimum(sample.duration, submit[:, -1:] - submit) * sample.request.gpus
    largest = {
        key: np.full(len(kinds), getattr(sample.request, key).max()) for key in ("gpus", "min_gpus")
    }
    return Workload(
        source.replace(kinds=table.replace(request=table.request.replace(**largest))),
        profiles,
        min(cluster.num_gpus, MAX_SIZES) if is_elastic else 1,
        float(load or _gpu_seconds(sample).sum() / capacity),
        notes,
        names,
        drawn_users=tuple(np.unique(sample.request.user).tolist()),
        load_in_span=float(in_span.sum() / capacity),
        timed_by_model=timed_by_model(kinds),
    )


def _sample(source: Custom) -> Jobs:
    keys = jax.random.split(jax.random.key(0), min(-(-_SAMPLED_JOBS // source.num_jobs), 64))
    return jax.vmap(source.draw, (0, None))(keys, jax.numpy.int32(0))


def _with_owners(jobs: Jobs, rows: pd.DataFrame) -> tuple[Jobs, Names]:
    """Numbers the accounts and QOS in order of their first job, as the users already are."""
    request, names = jobs.request, {"users": tuple(rows["user"].unique())}
    account = "account" if "account" in rows else "tenant"
    for column, key, plural in ((account, "account", "accounts"), ("qos", "qos", "qos")):
        if column in rows:
            numbers, own = pd.factorize(rows[column])
            request = request.replace(**{key: jax.device_put(numbers.astype(np.int32))})
            names[plural] = tuple(own)
    return jobs.replace(request=request), Names(**names)


def _with_shares(jobs: Jobs, rows: pd.DataFrame) -> Jobs:
    """Marks the small jobs, which are rigid. CPUs and memory follow once the nodes are known."""
    if "gpu_share" not in rows or (share := rows["gpu_share"].to_numpy()).min() == 1:
        return jobs
    # Rounding down lets three thirds fit on one GPU.
    milli = np.maximum(share * MILLI + 1e-6, share > 0).astype(np.int32)
    none, most = np.zeros_like(milli), np.where(share < 1, 1, jobs.request.max_gpus)
    request = jobs.request.replace(
        max_gpus=jax.device_put(most.astype(np.int32)),
        resources=Resources(*jax.device_put((milli, none, none))),
    )
    return jobs.replace(request=request)


def replayed(
    trace: Trace,
    spec: WorkloadSpec,
    models: Mapping[str, Model],
    cluster: Cluster,
    load: float | None,
    resample: bool,
    predictor: Predictor | None = None,
) -> Workload:
    rows = trace.jobs.assign(num_gpus=trace.jobs["num_gpus"].clip(lower=1))
    first = (len(rows) // 2 if predictor else 0) if spec.history is None else spec.history
    if first >= len(rows):
        raise InputError(
            f"{trace.path}: workload.history={first} leaves none of its {len(rows)} jobs"
        )
    trace.reject(
        ((rows["num_gpus"] > cluster.num_gpus) & (rows.index >= first)).to_numpy(),
        f"needs {{num_gpus}} GPUs, but the cluster has {cluster.num_gpus} and the largest job "
        f"{rows['num_gpus'].max()}; raise cluster.nodes or cluster.gpus_per_node, or skip such "
        f"jobs with read.max_gpus={cluster.num_gpus}",
    )
    unknown = ~rows["model"].isin(["", *models]).to_numpy()
    trace.reject(
        unknown & rows["duration"].isna().to_numpy(),
        f"has the unknown model {{model!r}}; choose from: {', '.join(models)}",
    )
    lengthless = [name for name, model in models.items() if not model.has_length]
    trace.reject(
        (rows["model"].isin(lengthless) & rows["duration"].isna()).to_numpy(),
        "needs a duration: the profile of {model} has only step times",
    )
    notes = trace.remarks
    elsewhere = [n for n, model in models.items() if set(cluster.gpu_types) - set(model.gpu_speed)]
    unknown |= (rows["model"].isin(elsewhere) & rows["duration"].notna()).to_numpy()
    if (others := unknown & (rows["model"] != spec.model).to_numpy()).any():
        some = ", ".join(rows["model"][others].unique()[:5])
        notes.append(
            f"Jobs of models with no profile ({some}) run like {spec.model}: {others.sum():,}."
        )
    if unknown.any():
        rows = rows.assign(model=rows["model"].mask(unknown, ""))
    models = _with_default_on_all_types(models, spec.model, rows[first:], cluster, notes)
    if first:
        notes.append(f"The first {first:,} jobs are history, and not simulated (workload.history).")
    jobs, profiles, names = ring_jobs(rows[first:], models, spec, cluster)

    jobs, owners = _with_owners(_with_shares(jobs, rows[first:]), rows[first:])
    clock = rows["submit_time"].to_numpy() - rows["submit_time"].iloc[first]
    submit = clock[first:]
    busy_seconds = float(_gpu_seconds(jobs).sum()) / cluster.num_gpus
    if load is not None:
        if not submit[-1]:
            raise InputError(f"{trace.path}: all jobs arrive at once, so load= cannot rescale it")
        if not busy_seconds:
            raise InputError(f"{trace.path}: no job has a GPU, so load= cannot rescale it")
        check_span(busy_seconds / load, load)
        clock = clock * (busy_seconds / load / submit[-1])
        submit = clock[first:]
    if predictor is not None and predictor.name != "oracle":
        trace.reject(rows["duration"].isna().to_numpy(), "needs a duration, for the predictor")
        predicted = predictor.replay(identify(rows).assign(submit_time=clock), first)
        jobs = jobs.replace(predicted=jax.device_put(predicted.astype(np.float32)))
    gaps = np.append(submit[-1] / max(len(submit) - 1, 1), np.diff(submit))
    replay = Replay(
        jobs=jobs.replace(submit=Split.from_float64(submit)),
        gaps=jax.device_put(gaps.astype(np.float32)),
        pacing=Pacing(exact(load or math.nan), jax.device_put(timed_by_model(rows[first:]))),
        has_span=bool(submit[-1]),
        block=min(spec.block or math.isqrt(len(submit)), len(submit)) if resample else None,
    )
    offered = load or (busy_seconds / submit[-1] if submit[-1] else math.nan)
    return Workload(
        replay,
        profiles,
        _num_sizes(jobs.request),
        float(offered),
        notes,
        names,
        first_row=first,
        names=owners,
        load_in_span=_load_in_span(jobs, submit, cluster),
        timed_by_model=timed_by_model(rows[first:]),
    )
