"""Works out in which domains of the network each job of a trace must run, and in what pieces."""

import dataclasses

import jax
import numpy as np
from jax import lax
from jaxtyping import Bool, Int

from ..cluster.cluster import Cluster
from ..cluster.domains import WHOLE_CLUSTER, level_named
from ..cluster.layout import NodeLabels
from ..errors import InputError
from ..placement.limits import Limits
from ..workload.jobs import UNSET, LevelRequest, NodeRequest
from ..workload.trace import Trace

_LEVELS = ("required_level", "preferred_level", "slice_level")
_SIZES = ("gpus_per_pod", "slice_size")


def level_requests(
    trace: Trace,
    cluster: Cluster,
    labels: NodeLabels,
    has_pods: Bool[np.ndarray, " jobs"],
    notes: list[str],
) -> LevelRequest | None:
    """Reads the trace's levels, pods and slices. Only jobs that `has_pods` marks keep theirs."""
    if trace.jobs.columns.intersection([*_LEVELS, *_SIZES]).empty:
        return None
    numbers, unknown = {"": UNSET}, []
    for name in dict.fromkeys(name for key in _LEVELS for name in trace.text(key).unique() if name):
        try:
            numbers[name] = level_named(name, labels.levels)
        except InputError:
            numbers[name] = UNSET
            unknown.append(name[:60])
    if unknown:
        some = ", ".join(unknown[:5])
        notes.append(f"Levels that the cluster does not have do not limit where jobs run: {some}.")
    required, preferred, slice_level = (trace.text(key).map(numbers).to_numpy() for key in _LEVELS)
    pod, size = (np.nan_to_num(trace.numbers(key)).clip(1, 2**15).astype(int) for key in _SIZES)
    gpus, size = trace.jobs["num_gpus"].to_numpy(), np.where(slice_level == UNSET, 1, size)
    levels = LevelRequest.of(
        np,
        gpus,
        has_pods & (np.minimum(pod, gpus) <= cluster.has_gpu.shape[1]),
        (
            np.where(required == UNSET, WHOLE_CLUSTER, required),
            np.where(required == UNSET, preferred, required),
            np.maximum(slice_level, 0),
        ),
        pod,
        size,
    )
    is_lost = levels.slice_gpus < np.minimum(pod * size, gpus)
    if (is_lost := is_lost & ~(trace.numbers("num_nodes") > 0)).any():
        notes.append(
            f"{is_lost.sum():,} jobs, such as {trace.jobs['job_id'][is_lost].iloc[0]}, are not "
            "kept in their pods or slices: they give a range of GPUs, their GPUs do not divide "
            "evenly, or no node holds a pod."
        )
    return levels


def check_domains(trace: Trace, cluster: Cluster, nodes: NodeRequest) -> None:
    room = room_when_empty(cluster, nodes)
    dataclasses.replace(trace, jobs=trace.jobs.assign(room=room)).reject(
        trace.jobs["num_gpus"].to_numpy() > room,
        "needs {num_gpus} GPUs, but its required level, pods and slices leave it {room}; add "
        "nodes, or lift a limit as in read.ignore=[required_level]",
    )


def room_when_empty(cluster: Cluster, nodes: NodeRequest) -> Int[np.ndarray, " jobs"]:
    """Gives the most GPUs that each job's limits allow it, if it has the cluster to itself."""
    nodes = jax.device_get(nodes)
    columns = np.column_stack(jax.tree.leaves(nodes))
    _, first, kind = np.unique(columns, axis=0, return_index=True, return_inverse=True)
    return np.asarray(_rooms(cluster, jax.tree.map(lambda leaf: leaf[first], nodes)))[kind]


@jax.jit
def _rooms(cluster: Cluster, kinds: NodeRequest) -> jax.Array:
    def room(request: NodeRequest) -> jax.Array:
        limits = Limits.of_request(cluster, request)
        return limits.room(limits.size).max()

    rooms: jax.Array = lax.map(room, kinds)
    return rooms
