"""Fits the CPUs and memory that a trace's jobs need to a cluster, and finds the typical jobs."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.compiler import Compiler
from ..cluster.cluster import Cluster
from ..placement.limits import Limits
from ..placement.seating import gpus_on_offer
from ..policies.packer import Packer
from ..sim.interface import IDLE
from ..sim.occupancy import Occupancy
from ..workload.jobs import NodeRequest, Request
from ..workload.replay import Replay
from ..workload.resources import MIB_PER_GB, MILLI, Resources, TypicalJobs, capacities
from ..workload.sources import Workload
from ..workload.trace import Trace

# A trace's column, the cluster's key, its name in notes, and our units in one of theirs.
_LIMITS = (
    ("cpus", "cpus_per_node", "CPUs", MILLI),
    ("memory_gb", "memory_gb", "memory", MIB_PER_GB),
)
_TYPICAL_SHARE = 0.95  # of the jobs, as in FGD's simulator
_MOST_SHAPES, _SHAPE_BLOCK = 512, 32

Amounts = Int[np.ndarray, "jobs 2"]  # CPUs and memory, with each GPU


def with_resources(
    cluster: Cluster, workload: Workload, trace: Trace, stated: Collection[str]
) -> tuple[Packer | None, Workload]:
    """Gives the jobs their `resources`, unless none is small and no node can run short.

    CPUs and memory limit jobs only if the cluster's keys for them are among the `stated`.
    """
    source, notes = workload.source, []
    assert isinstance(source, Replay)
    request = jax.device_get(source.jobs.request)
    amounts = np.zeros((len(request.gpus), 2), np.int64)
    for at, (column, key, name, unit) in enumerate(_LIMITS):
        total = np.nan_to_num(trace.numbers(column)[workload.first_row :])
        if key in stated:
            amounts[:, at] = np.minimum(total * unit / request.gpus + 1e-6, 2**30)
        elif total.any():
            notes.append(
                f"No job waits for {name}, since no limit is known; cluster.{key} sets it."
            )
    shares = np.zeros(len(amounts), np.int32)
    shares += MILLI if request.resources is None else np.asarray(request.resources.gpu_milli)
    needs_room = _can_run_short(cluster, request, amounts) or shares.min() == 0
    fitted = _cut_to_fit(cluster, request, shares, amounts) if needs_room else amounts
    if (is_cut := (fitted < amounts).any(axis=1)).any():
        example = trace.jobs["job_id"].to_numpy()[workload.first_row :][is_cut][0]
        notes.append(
            f"{is_cut.sum():,} jobs, such as {example}, need more CPUs or memory than their nodes "
            "have, so they take as much as fits."
        )
    workload = dataclasses.replace(workload, notes=[*workload.notes, *notes])
    if request.resources is None and not _can_run_short(cluster, request, fitted):
        return None, workload
    packer = Packer(_typical(cluster, request, shares, fitted[:, 0]), bool(shares.min() < MILLI))
    columns = np.c_[shares, fitted].T.astype(np.int32)
    request = source.jobs.request.replace(resources=Resources(*jax.device_put(list(columns))))
    source = source.replace(jobs=source.jobs.replace(request=request))
    return packer, dataclasses.replace(workload, source=source)


def _can_run_short(cluster: Cluster, request: Request, amounts: Amounts) -> bool:
    """Says whether some node's GPUs could be given to jobs that need more than it has."""
    size, capacity = np.asarray(cluster.has_gpu).sum(axis=1), np.c_[capacities(cluster, np)]
    jobs = pd.DataFrame(amounts).assign(node_set=0, gpus=size.max())
    if (nodes := request.nodes) is not None:
        alone = np.minimum(nodes.gpus_per_node, request.max_gpus)
        jobs = jobs.assign(gpus=np.where(nodes.exclusive, alone, size.max()))
        jobs = pd.concat([jobs.assign(node_set=choice) for choice in np.transpose(nodes.sets)])
    sets = np.ones((1, len(size)), bool) if nodes is None else np.asarray(cluster.node_sets)
    largest = jobs.groupby(["node_set", "gpus"], as_index=False).max().to_numpy()
    return any(
        (np.outer(np.minimum(size, gpus), most) > capacity)[sets[row]].any()
        for row, gpus, *most in largest
    )


def _fit_when_empty(
    cluster: Cluster, own: Resources, nodes: NodeRequest | None, gpus: Int[Array, " jobs"]
) -> Bool[Array, " jobs"]:
    spare = Occupancy.empty(cluster).spare(cluster, jnp.full(cluster.has_gpu.shape, IDLE))

    def fits(job: tuple[Resources, NodeRequest | None, Array]) -> Array:
        free = gpus_on_offer(cluster, spare, *job)
        if job[1] is None:
            return free.sum() >= job[2]
        return Limits.of_request(cluster, job[1]).fits(free, job[2])

    found: Array = lax.map(fits, (own, nodes, gpus))
    return found


def _cut_to_fit(
    cluster: Cluster, request: Request, shares: np.ndarray, amounts: Amounts
) -> Amounts:
    """Lowers the CPUs, and then the memory, of each job that would never start."""
    compiler = Compiler()

    def fit(jobs: np.ndarray, tried: Amounts) -> Bool[np.ndarray, " jobs"]:
        own = Resources(*np.c_[shares[jobs], tried].T.astype(np.int32))
        limits = jax.tree.map(lambda column: column[jobs], (request.nodes, request.gpus))
        return np.asarray(compiler.call(_fit_when_empty, cluster, own, *limits))

    amounts, unfit = amounts.copy(), np.flatnonzero(~fit(np.arange(len(amounts)), amounts))
    for at in range(len(_LIMITS)):
        tried, low, high = amounts[unfit] * [1, at], np.zeros_like(unfit), amounts[unfit, at]
        while (low < high).any():
            tried[:, at] = middle = (low + high + 1) // 2
            fits = fit(unfit, tried)
            low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
        amounts[unfit, at] = low
    return amounts


def _typical(
    cluster: Cluster, request: Request, shares: np.ndarray, cpus: np.ndarray
) -> TypicalJobs:
    """Takes the commonest shapes until they cover nearly all jobs. Memory is left out."""
    gpus, node_set = np.minimum(request.gpus, cluster.has_gpu.shape[1]), np.zeros_like(shares)
    if (nodes := request.nodes) is not None:
        gpus, node_set = np.minimum(gpus, nodes.gpus_per_node), np.asarray(nodes.sets)[:, 0]
    counts = pd.DataFrame(np.c_[gpus, shares, gpus * cpus, node_set]).value_counts(sort=False)
    counts = counts.sort_values(ascending=False, kind="stable")
    counts = counts[counts.cumsum() - counts < _TYPICAL_SHARE * len(gpus)].head(_MOST_SHAPES)
    padding = (0, -len(counts) % _SHAPE_BLOCK)
    columns = [np.pad(own, padding).astype(np.int32) for own in np.array([*counts.index]).T]
    weight = np.pad(counts / counts.sum(), padding).astype(np.float32)
    return TypicalJobs(*jax.device_put([*columns, weight]))
