"""Works out on which of a cluster's nodes each job of a trace may run, and on how many."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterable

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from ..cluster.cluster import Cluster
from ..cluster.features import Nodes, is_of_type, meeting, short_type
from ..cluster.layout import Layout, NodeLabels
from ..errors import InputError
from ..workload.jobs import Jobs, NodeRequest
from ..workload.replay import Replay
from ..workload.sources import Workload, gpus_of
from ..workload.trace import ANY_PARTITION, Trace
from .levels import check_domains, level_requests

MAX_CHOICES = 32  # of one job: its partitions, times the alternatives of its constraint
MAX_NODE_SETS = 1024
_MOST_NAMED = 5
_KEYS = ("partition", "gpu_type", "constraint")
_UNKNOWN = {
    "partition": "Partitions that the cluster does not have",
    "gpu_type": "GPU types that the cluster does not have",
    "feature": "Features that no node has",
    "constraint": "Constraints that count nodes or cannot be read",
}


class _Finder:
    """Finds the nodes that names stand for, and gathers the names that stand for none."""

    def __init__(self, cluster: Cluster, layout: Layout | None) -> None:
        self.partitions = {} if layout is None else layout.partitions
        self.labels = NodeLabels() if layout is None else layout.labels
        self.all = np.ones(cluster.num_nodes, bool)
        self.in_use = np.asarray(cluster.has_gpu).any(axis=1)
        kinds = np.asarray(cluster.gpu_type)
        self.types = {name: kinds == at for at, name in enumerate(cluster.gpu_types)}
        self.unknown = defaultdict[str, dict[str, None]](dict)

    def choices(self, partitions: str, types: str, constraint: str) -> list[tuple[int, Nodes]]:
        """Gives each set of nodes that could hold a job, with the number of its partition."""
        of_type, meets = self._of_types(types), self._meeting(constraint)
        return [
            (number, own & of_type & nodes)
            for number, own in self._in_partitions(partitions)
            for nodes in meets
        ]

    def _in_partitions(self, listed: str) -> list[tuple[int, Nodes]]:
        names, numbers = list(self.partitions), list[int]()
        for name in _split(listed):
            # sacct ends a name that it has cut short with a plus sign.
            found = [own for own in names if name[-1] == "+" and own.startswith(name[:-1])]
            found = [name] if name in names else found
            numbers += map(names.index, found)
            if not found and name != ANY_PARTITION:
                self.unknown["partition"][name] = None
        return [(at, self.partitions[names[at]]) for at in numbers] or [(-1, self.all)]

    def _of_type(self, name: str) -> list[Nodes]:
        """Looks among the site's own names first, which tell more types apart than ours do."""
        for known in (self.labels.gpu_names, self.types):
            if same := [own for kind, own in known.items() if short_type(kind) == short_type(name)]:
                return same
        return [own for kind, own in self.types.items() if is_of_type(name, kind)]

    def _of_types(self, listed: str) -> Nodes:
        found = {name: self._of_type(name) for name in _split(listed)}
        self.unknown["gpu_type"] |= {name: None for name, own in found.items() if not own}
        return _union([nodes for own in found.values() for nodes in own] or [self.all])

    def _meeting(self, constraint: str) -> list[Nodes]:
        def having(name: str, if_unknown: Nodes) -> Nodes:
            if name.lower() in self.labels.features:
                return self.labels.features[name.lower()]
            if of_type := self._of_type(name):
                return _union(of_type)
            self.unknown["feature"][name] = None
            return if_unknown

        if not constraint:
            return [self.all]
        try:
            # An unknown feature is passed over, whether it is an alternative or a further demand.
            strictly, loosely = (
                meeting(constraint, functools.partial(having, if_unknown=nodes))
                for nodes in (~self.all, self.all)
            )
        except ValueError:
            self.unknown["constraint"][constraint] = None
            return [self.all]
        return [nodes for nodes in strictly if nodes.any()] or loosely

    @property
    def notes(self) -> list[str]:
        return [
            f"{title} do not limit where jobs run: {_some(self.unknown[key])}."
            for key, title in _UNKNOWN.items()
            if self.unknown[key]
        ]


def _union(sets: list[Nodes]) -> Nodes:
    return np.asarray(np.any(sets, axis=0))


def _split(listed: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, re.split("[,|]", listed)))))


def _some(names: Iterable[str]) -> str:
    listed = [name[:60] for name in names]
    return ", ".join(listed[:_MOST_NAMED] + ["and others"] * (len(listed) > _MOST_NAMED))


def gpus_per_node(sizes: Int[np.ndarray, "choices nodes"], gpus: int, count: int) -> int:
    """Gives the largest part in the most even split of a job over `count` nodes, or else 0."""
    largest = np.sort(sizes, axis=1)[:, -count:]
    largest = largest[(largest > 0).sum(axis=1) == count]
    parts = range(-(-gpus // count), largest.max(initial=0) + 1)
    return next((n for n in parts if (np.minimum(largest, n).sum(axis=1) >= gpus).any()), 0)


def with_node_sets(
    cluster: Cluster, layout: Layout | None, workload: Workload, trace: Trace
) -> tuple[Cluster, Workload]:
    """Gives each job its `partition` and its `nodes`, and the cluster its `node_sets`."""
    source, finder = workload.source, _Finder(cluster, layout)
    assert isinstance(source, Replay)
    if (trace.gpus == 0).any():  # nodes without GPUs then matter too
        finder.in_use = finder.all
    rows = trace.jobs.assign(partition=_partitions(trace, finder))[workload.first_row :]
    trace = dataclasses.replace(trace, jobs=rows.reset_index(drop=True))
    kind, partition, sets, table = _tables(trace, finder)
    sizes = table[sets] * np.asarray(cluster.has_gpu).sum(axis=1)  # by kind, choice and node
    room = sizes.sum(axis=2).max(axis=1)[kind]
    room = np.where(trace.gpus == 0, table[sets].any(axis=(1, 2))[kind], room)
    dataclasses.replace(trace, jobs=trace.jobs.assign(room=room)).reject(
        trace.jobs["num_gpus"].clip(lower=1).to_numpy() > room,
        "needs {num_gpus} GPUs, but the nodes of its partition, GPU type and constraint have "
        "{room}; add nodes, skip such jobs with read.max_gpus or read.vc, or lift a limit as in "
        "read.ignore=[partition]",
    )
    request, notes = source.jobs.request, finder.notes
    request = request.replace(max_gpus=jax.device_put(np.minimum(request.max_gpus, np.int32(room))))
    is_rigid = np.asarray(request.min_gpus) == np.asarray(request.max_gpus)
    count, part = _node_counts(trace, kind, sizes, is_rigid, notes)
    exclusive = _exclusive(trace, finder, partition[kind, 0])
    if finder.labels.has_cpus:
        cpus = ((sizes > 0) * np.asarray(cluster.cpus)).max(axis=(1, 2))
        # A job that had all the CPUs of its nodes left none for another.
        exclusive |= trace.numbers("cpus") == trace.numbers("num_nodes") * cpus[kind]
    exclusive &= ("exclusive" not in trace.ignored_limits) & (trace.gpus >= 1)
    if len(finder.partitions) > 1 and (partition >= 0).any():
        request = request.replace(partition=jax.device_put(partition[kind]))
    if sets.any():
        notes += _load_notes(source.jobs, partition[kind, 0], finder, cluster)
    elif (partition < 0).all() and "partition" not in trace.ignored_limits:
        notes += pooled_notes(cluster, layout)
    levels = level_requests(trace, cluster, finder.labels, is_rigid & (count == 0), notes)
    if sets.any() or count.any() or exclusive.any() or levels is not None:
        nodes = NodeRequest(*jax.device_put((sets[kind], count, part, exclusive, levels)))
        request = request.replace(nodes=nodes)
        cluster = cluster.with_node_sets(table)
        if levels is not None:
            check_domains(trace, cluster, nodes)
    return cluster, dataclasses.replace(
        workload,
        source=source.replace(jobs=source.jobs.replace(request=request)),
        notes=[*workload.notes, *notes],
        names=workload.names._replace(partitions=tuple(finder.partitions)),
    )


def distinct_parts(cluster: Cluster, sets: Iterable[Nodes]) -> list[Nodes]:
    """Keeps the sets that have some of a cluster's GPUs, but not all."""
    size = np.asarray(cluster.has_gpu).sum(axis=1)
    return [own for own in sets if 0 < size[own].sum() < size.sum()]


def pooled_notes(cluster: Cluster, layout: Layout | None) -> list[str]:
    if layout is None or not distinct_parts(cluster, layout.partitions.values()):
        return []
    return ["The partitions have different GPU nodes, but no job names one, so each may use all."]


def _load_notes(
    jobs: Jobs, partition: Int[np.ndarray, " jobs"], finder: _Finder, cluster: Cluster
) -> list[str]:
    """Gives the partitions' loads, since one may be overloaded while the cluster is not."""
    submit, size = jobs.submit.to_float64(), np.asarray(cluster.has_gpu).sum(axis=1)
    work = np.minimum(jobs.duration, submit[-1] - submit) * gpus_of(jobs)
    loads = [
        (work[partition == at].sum() / gpus / submit[-1], name, gpus)
        for at, (name, nodes) in enumerate(finder.partitions.items())
        if submit[-1] and (gpus := size[nodes].sum()) and (partition == at).any()
    ]
    listed = [f"{name} {load:.2f} of {gpus:,} GPUs" for load, name, gpus in sorted(loads)[::-1]]
    return [f"The load of the partitions while jobs arrive: {_some(listed)}."] * bool(listed)


def _partitions(trace: Trace, finder: _Finder) -> pd.Series:
    """Sends a job without a partition to the default one, unless no job has any."""
    # A virtual cluster is a partition only if the cluster's files have partitions.
    key = "vc" if finder.partitions and "partition" not in trace.jobs else "partition"
    given = trace.text(key) if "partition" not in trace.ignored_limits else trace.text("")
    return given.replace("", finder.labels.default_partition) if (given != "").any() else given


def _tables(
    trace: Trace, finder: _Finder
) -> tuple[
    Int[np.ndarray, " jobs"],
    Int[np.ndarray, "kinds choices"],
    Int[np.ndarray, "kinds choices"],
    Bool[np.ndarray, "sets nodes"],
]:
    """Gives each job's kind, each kind's partitions and sets, and each set's nodes."""
    groups = pd.DataFrame({key: trace.text(key) for key in _KEYS}).groupby([*_KEYS], sort=False)
    kind, numbers, listed = groups.ngroup().to_numpy(), {finder.all.tobytes(): 0}, []
    for at, names in enumerate(groups.head(1).itertuples(index=False)):
        own = []
        for partition, nodes in finder.choices(*names):
            is_all = nodes[finder.in_use].all()
            nodes = finder.all if is_all else nodes & finder.in_use
            own.append((partition, numbers.setdefault(nodes.tobytes(), len(numbers))))
        if len(numbers) > MAX_NODE_SETS:
            raise InputError(
                f"{trace.path}: its jobs name more than the limit of {MAX_NODE_SETS:,} sets of "
                "nodes; leave some out, as with read.ignore=[constraint]"
            )
        listed.append(list(dict.fromkeys(own)))
        if len(listed[-1]) > MAX_CHOICES:
            trace.reject(kind == at, f"has over {MAX_CHOICES} choices of partition and constraint")
    width = max(map(len, listed))
    pairs = np.array([own + own[-1:] * (width - len(own)) for own in listed], np.int32)
    table = np.array([np.frombuffer(nodes, bool) for nodes in numbers])
    return kind, pairs[..., 0], pairs[..., 1], table


def _node_counts(
    trace: Trace,
    kind: Int[np.ndarray, " jobs"],
    sizes: Int[np.ndarray, "kinds choices nodes"],
    is_rigid: Bool[np.ndarray, " jobs"],
    notes: list[str],
) -> tuple[Int[np.ndarray, " jobs"], Int[np.ndarray, " jobs"]]:
    """Gives each job's count of nodes, or 0 if any will do, and its most GPUs on one."""
    gpus = trace.jobs["num_gpus"].to_numpy()
    # Nodes on which a job has no GPU are not simulated.
    count = np.minimum(np.nan_to_num(trace.numbers("num_nodes")), gpus).astype(int)
    has_count, part = (count > 0) & (gpus > 1), np.zeros(len(gpus), int)
    shapes, index = np.unique(
        np.stack([kind, gpus, count], axis=1)[has_count & is_rigid], axis=0, return_inverse=True
    )
    parts = [gpus_per_node(sizes[own], *shape) for own, *shape in shapes.tolist()]
    part[has_count & is_rigid] = np.array(parts, int)[index]
    for lost, reason in (
        (has_count & ~is_rigid, "give a range of GPUs"),
        (has_count & is_rigid & (part == 0), "do not fit on their own number of these nodes"),
    ):
        if lost.any():
            notes.append(
                f"{lost.sum():,} jobs, such as {trace.jobs['job_id'][lost].iloc[0]}, {reason}, "
                "so they run on any number of nodes."
            )
    count, part = count * (part > 0), np.where(part > 0, part, sizes.max())
    return count.astype(np.int32), part.astype(np.int32)


def _exclusive(
    trace: Trace, finder: _Finder, partition: Int[np.ndarray, " jobs"]
) -> Bool[np.ndarray, " jobs"]:
    """Marks the jobs that ask to have their nodes to themselves, or whose partition does."""
    by_partition = [name in finder.labels.exclusive for name in finder.partitions]
    by_partition.append("" in finder.labels.exclusive)
    return np.asarray((trace.numbers("exclusive") > 0) | np.array(by_partition)[partition])
