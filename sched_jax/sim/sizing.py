"""Chooses a window that holds a workload, for the functions that cannot widen theirs."""

import heapq
from typing import cast

import jax
import numpy as np

from ..backend.compiler import Compiler
from ..cluster.cluster import Cluster
from ..workload.jobs import Jobs
from ..workload.sources import Source, gpus_of
from . import programs
from .state import World

MAX_WINDOW = 65_536
_ALL_UP_TO = 2048  # jobs, for which no policy at any load can fill the window
_MARGIN, _SAMPLES = 4, 3


def default_window(world: World, source: Source) -> int:
    jobs = most = source.num_jobs
    if jobs > _ALL_UP_TO:
        replicas = np.arange(_SAMPLES, dtype=np.int32)
        drawn = jax.device_get(Compiler().call(programs.draw, source, np.uint32(0), replicas))
        peak = max(_peak(_rows(drawn, row), world.cluster) for row in range(_SAMPLES))
        most = min(max(_MARGIN * peak, _ALL_UP_TO), jobs, MAX_WINDOW)
    return -(-most // 32) * 32


def _rows(jobs: Jobs, rows: int | np.ndarray) -> Jobs:
    return cast(Jobs, jax.tree.map(lambda column: column[rows], jobs))


def _peak(jobs: Jobs, cluster: Cluster) -> int:
    """Jobs queue for the whole cluster, and those of each set of nodes also for that set."""
    whole, nodes = _peak_in_order(jobs, cluster.num_gpus), jobs.request.nodes
    if nodes is None:
        return whole
    capacity = np.asarray(cluster.node_sets) @ np.asarray(cluster.has_gpu).sum(axis=1)
    home = np.asarray(nodes.sets)[:, 0]
    by_set = (_peak_in_order(_rows(jobs, home == own), capacity[own]) for own in np.unique(home))
    return max(whole, sum(by_set))


def _peak_in_order(jobs: Jobs, free: float) -> int:
    """Counts the most jobs that are present at once if they start in order of arrival."""
    submit, start, ends = jobs.submit.to_float64(), 0.0, []
    running: list[tuple[float, float]] = []
    columns = (submit, jobs.duration, gpus_of(jobs))
    for arrival, duration, gpus in zip(*(column.tolist() for column in columns), strict=True):
        start = max(start, arrival)
        while free < gpus and running:
            end, released = heapq.heappop(running)
            start, free = max(start, end), free + released
        heapq.heappush(running, (start + duration, gpus))
        ends.append(start + duration)
        free -= gpus
    return int((np.arange(1, len(submit) + 1) - np.searchsorted(np.sort(ends), submit)).max())
