"""Chooses a window that holds a workload, for the functions that cannot widen theirs."""

import heapq

import jax
import numpy as np

from ..backend.compiler import Compiler
from ..workload.jobs import Jobs
from ..workload.sources import Source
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
        peak = max(_peak_in_order(drawn, row, world.cluster.num_gpus) for row in range(_SAMPLES))
        most = min(max(_MARGIN * peak, _ALL_UP_TO), jobs, MAX_WINDOW)
    return -(-most // 32) * 32


def _peak_in_order(jobs: Jobs, replica: int, free: int) -> int:
    """Counts the most jobs that are present at once if they start in order of arrival."""
    submit, start, ends = jobs.submit.to_float64()[replica], 0.0, []
    running: list[tuple[float, int]] = []
    columns = (submit, jobs.duration[replica], jobs.request.gpus[replica])
    for arrival, duration, gpus in zip(*(column.tolist() for column in columns), strict=True):
        start = max(start, arrival)
        while free < gpus and running:
            end, released = heapq.heappop(running)
            start, free = max(start, end), free + released
        heapq.heappush(running, (start + duration, gpus))
        ends.append(start + duration)
        free -= gpus
    return int((np.arange(1, len(submit) + 1) - np.searchsorted(np.sort(ends), submit)).max())
