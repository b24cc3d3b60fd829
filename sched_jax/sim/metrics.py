"""From finished replicas to metrics: on the host in float64, or on the device in float32."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ..backend.rows import gather
from ..backend.split import Split
from ..cluster.cluster import Cluster
from ..workload.jobs import Jobs, Request
from ..workload.resources import MILLI
from .state import INSTANT, ROUNDING, State, World

METRIC_NAMES = (
    *("mean_jct", "median_jct", "p95_jct", "p99_jct", "mean_wait", "mean_slowdown", "makespan"),
    *("gpu_utilization", "fragmentation", "restarts", "finish_time_fairness", "utility"),
    *("cross_node_bytes", "cross_rack_bytes", "decisions"),
)


@dataclass(frozen=True)
class Outcome:
    """Some replicas under one policy."""

    metrics: dict[str, Float[np.ndarray, " replicas"]]
    jobs: dict[str, Float[np.ndarray, "replicas jobs"] | Int[np.ndarray, "replicas jobs"]]


def jct_so_far(jobs: Jobs, state: State) -> Float[Array, ""]:
    """The mean JCT on the device, in which a job that has not ended counts with its age."""
    jct = jnp.where(state.accounts.starts > 0, state.end.since(jobs.submit), 0)
    if state.accounts.killed is not None:
        jct += state.accounts.killed * jobs.duration
    ages = jnp.where(state.slots.present, state.now.since(state.slots.facts.submit), 0)
    return (jct.sum() + ages.sum()) / len(jct)


def _mean_jobs_present(
    submit: Float[np.ndarray, "replicas jobs"], end: Float[np.ndarray, "replicas jobs"]
) -> Float[np.ndarray, "replicas jobs"]:
    """For each job, the time average over its life of the number of jobs present."""
    times = np.concatenate([submit, end], axis=1)
    order = np.argsort(times, axis=1, kind="stable")
    present = np.cumsum(np.where(order < submit.shape[1], 1, -1), axis=1)
    gaps = np.diff(np.take_along_axis(times, order, axis=1), axis=1)
    area = np.zeros_like(times)
    np.put_along_axis(area, order[:, 1:], np.cumsum(present[:, :-1] * gaps, axis=1), axis=1)
    at_submit, at_end = np.split(area, 2, axis=1)
    return np.asarray((at_end - at_submit) / np.maximum(end - submit, 1e-9))


def _mean_jobs_present_on_device(submit: Split, end: Split) -> Float[Array, " jobs"]:
    """The same in two-part floats, since a short job's share is a difference of large areas."""
    high, low = jnp.append(submit.high, end.high), jnp.append(submit.low, end.low)
    *_, order = sorted_times = lax.sort((high, low, jnp.arange(len(high))), num_keys=2)
    times = Split(*sorted_times[:2])
    present = jnp.cumsum(jnp.where(order < len(submit.high), 1, -1))
    gaps = times.since(Split(jnp.roll(times.high, 1), jnp.roll(times.low, 1)))
    slices = Split.of(jnp.roll(present, 1) * gaps)  # nobody is present after the last event
    area = lax.associative_scan(lambda a, b: a.plus(b.high).plus(b.low), slices)
    at_submit, at_end = (gather(area, part) for part in jnp.split(jnp.argsort(order), 2))
    return jnp.divide(at_end.since(at_submit), jnp.maximum(end.since(submit), 1e-9))


def _metrics(
    xp: ModuleType, jobs: Jobs, state: State, times: tuple[Any, ...], world: World, trim: float
) -> dict[str, Any]:
    """Defines each metric once, for NumPy and for JAX. Jobs lie along the last axis."""
    num_gpus = world.cluster.num_gpus
    accounts, request, (jct, waited, makespan, stranded, present) = (
        state.accounts,
        jobs.request,
        times,
    )
    left_out = int(trim * jct.shape[-1])
    kept = np.s_[..., left_out : jct.shape[-1] - left_out]

    def floats(values: Any) -> Any:
        return xp.asarray(values, jct.dtype)

    def total(values: Any) -> Any:
        return floats(values)[kept].sum(axis=-1)

    def mean(values: Any) -> Any:
        return total(values) / (jct.shape[-1] - 2 * left_out)

    duration = floats(jobs.duration)
    # A job that was killed has all its work still before it, and has earned nothing.
    was_cut: Any = xp.zeros(jct.shape, bool) if accounts.killed is None else accounts.killed
    jct = jct if accounts.killed is None else jct + was_cut * duration
    median, p95, p99 = xp.percentile(jct[kept], xp.array([50, 95, 99]), axis=-1)
    fair_time = duration * xp.maximum(1, request.in_gpus(floats(request.gpus)) * present / num_gpus)
    lateness = xp.minimum(4 * (jct / floats(request.target) - 1), 700)
    found = {
        "mean_jct": mean(jct),
        "median_jct": median,
        "p95_jct": p95,
        "p99_jct": p99,
        "mean_wait": mean(xp.where(waited < INSTANT, 0, waited)),
        "mean_slowdown": mean(jct / duration),
        "makespan": makespan,
        "gpu_utilization": floats(accounts.gpu_time).sum(axis=-1) / (num_gpus * makespan),
        "fragmentation": stranded / (num_gpus * makespan),
        "restarts": mean(floats(accounts.starts) - 1),
        "finish_time_fairness": (jct / fair_time)[kept].max(axis=-1),
        "utility": mean(~was_cut * floats(request.priority) / (1 + xp.exp(lateness))),
        "cross_node_bytes": total(accounts.node_bytes),
        "cross_rack_bytes": total(accounts.rack_bytes),
        "decisions": floats(state.decisions),
    }
    found |= zip(_upper_metrics(world.cluster), map(total, accounts.upper_bytes), strict=True)
    if (ledger := state.ledger) is not None:
        found["peak_allocation"] = floats(ledger.most_allocated) / (MILLI * num_gpus)
        found["gpu_fragments"] = floats(ledger.fragment_time.high) / (num_gpus * makespan)
    if request.time_limit is not None:
        held, limit = floats(accounts.run_time.high), floats(request.time_limit)
        found["over_limit"] = mean(was_cut | (held > limit * (1 + ROUNDING) + INSTANT))
    if request.deadline is not None:
        deadline = floats(request.deadline)
        is_late = (was_cut | (jct > deadline * (1 + ROUNDING) + INSTANT)) & (deadline < xp.inf)
        found["deadline_misses"] = total(is_late) / xp.maximum(total(deadline < xp.inf), 1)
    if request.tenant is not None:
        tenant, count = xp.asarray(request.tenant)[kept], world.num_tenants
        work, time = (_by_tenant(xp, tenant, each[kept], count) for each in (duration, jct))
        pace, active = work / xp.maximum(time, 1e-9), xp.sum(time > 0, axis=-1)
        found["jain_index"] = pace.sum(axis=-1) ** 2 / (active * xp.sum(pace**2, axis=-1))
    return found


def optional_metrics(request: Request, cluster: Cluster) -> list[str]:
    """Names the metrics that need time limits, deadlines, tenants, resources or more levels."""
    needs = {"over_limit": "time_limit", "deadline_misses": "deadline", "jain_index": "tenant"}
    needs |= dict.fromkeys(("peak_allocation", "gpu_fragments"), "resources")
    of_jobs = [name for name, column in needs.items() if getattr(request, column) is not None]
    return [*_upper_metrics(cluster), *of_jobs]


def _upper_metrics(cluster: Cluster) -> list[str]:
    names = [f"cross_level_{level}_bytes" for level in cluster.topology.upper_levels]
    return ["cross_block_bytes", *names[1:]] if names else []


def _by_tenant(xp: ModuleType, tenant: Any, values: Any, count: int) -> Any:
    if xp is jnp:
        return jnp.bincount(tenant, values, length=count)
    return np.array(
        [np.bincount(*row, minlength=count) for row in zip(tenant, values, strict=True)]
    )


def on_device(jobs: Jobs, state: State, world: World) -> dict[str, Array]:
    """Gives the metrics of one finished replica."""
    times = (
        state.end.since(jobs.submit),
        state.end.plus(-jobs.submit.high).plus(-jobs.submit.low).since(state.accounts.run_time),
        state.end.high.max(),
        state.stranded_gpu_time.high,
        _mean_jobs_present_on_device(jobs.submit, state.end),
    )
    return _metrics(jnp, jobs, state, times, world, 0)


def measure(jobs: Jobs, state: State, world: World, trim: float) -> Outcome:
    """`trim` is the share of jobs that the per-job metrics leave out at each end."""
    accounts, submit, end = state.accounts, jobs.submit.to_float64(), state.end.to_float64()
    times = (
        end - submit,
        end - submit - accounts.run_time.to_float64(),
        end.max(axis=1),
        state.stranded_gpu_time.to_float64(),
        _mean_jobs_present(submit, end),
    )
    columns = {
        "origin": np.asarray(jobs.origin),
        "num_gpus": np.asarray(jobs.request.in_gpus(jobs.request.gpus)),
        "submit_time": submit,
        "start_time": accounts.start.to_float64(),
        "end_time": end,
        "duration": np.asarray(jobs.duration, np.float64),
        "user": np.asarray(jobs.request.user),
        "model": np.asarray(jobs.request.model),
        "target": np.asarray(jobs.request.target, np.float64),
        "gpu_time": np.asarray(accounts.gpu_time, np.float64),
    }
    for name in ("time_limit", "deadline"):
        if (values := getattr(jobs.request, name)) is not None:
            columns[name] = np.where(np.isinf(values), np.nan, values).astype(np.float64)
    if accounts.killed is not None:
        columns["killed"] = np.asarray(accounts.killed)
    if jobs.request.tenant is not None:
        columns |= {"tenant": np.asarray(jobs.request.tenant), "wait": times[1].clip(min=0)}
    return Outcome(_metrics(np, jobs, state, times, world, trim), columns)
