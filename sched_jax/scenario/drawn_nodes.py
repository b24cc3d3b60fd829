"""Limits generated jobs to some of a cluster's nodes, as the `workload.` keys ask."""

import dataclasses

import jax
import numpy as np

from ..cluster.cluster import Cluster
from ..cluster.layout import Layout
from ..errors import InputError
from ..workload.generate import Generator
from ..workload.sources import Workload
from ..workload.spec import NODE_SHARES, WorkloadSpec
from ..workload.terms import NodeTerms
from .node_sets import distinct_parts, gpus_per_node, pooled_notes


def with_drawn_nodes(
    cluster: Cluster, layout: Layout | None, workload: Workload, spec: WorkloadSpec
) -> tuple[Cluster, Workload]:
    """Gives the generator its law of `Request.nodes`, and the cluster its `node_sets`."""
    shares, source = [getattr(spec, key) for key in NODE_SHARES], workload.source
    if not spec.partition_share:
        workload.notes.extend(pooled_notes(cluster, layout))
    if not any(shares):
        return cluster, workload
    if workload.seats:
        raise InputError(f"workload.{', '.join(NODE_SHARES)} do not apply to parameter servers")
    types = [np.asarray(cluster.gpu_type) == kind for kind in range(len(cluster.gpu_types))]
    partitions = distinct_parts(cluster, [] if layout is None else layout.partitions.values())
    parts = (partitions or distinct_parts(cluster, types)) if spec.partition_share else []
    if spec.partition_share and not parts:
        raise InputError("workload.partition_share needs partitions or GPU types that differ")
    size = np.asarray(cluster.has_gpu).sum(axis=1)
    sets, largest = np.array([np.ones_like(size, bool), *parts]), workload.table.request.gpus.max()
    counts, most = np.zeros((2, len(sets), int(largest) + 1), np.int32)
    for row, own in enumerate(sets * size):
        held = np.cumsum(np.sort(own)[::-1])
        for gpus in np.unique(workload.table.request.gpus).tolist():
            counts[row, gpus] = count = min(int(np.searchsorted(held, gpus)) + 1, len(held))
            most[row, gpus] = gpus_per_node(own[None], gpus, count)
    law = (np.array(shares, np.float32), (sets @ size).astype(np.int32), counts, most)
    assert isinstance(source, Generator)
    source = source.replace(terms=source.terms.replace(nodes=NodeTerms(*jax.device_put(law))))
    return cluster.with_node_sets(sets), dataclasses.replace(workload, source=source)
