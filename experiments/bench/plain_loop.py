"""The baseline for speed on rigid jobs: a plain event loop over a pool of GPUs.

It gives the expected end times on every FIFO, SJF, SRTF and SRSF case of the reference schedules.
"""

import math
from collections.abc import Callable

Job = tuple[float, int, float]  # submit time, GPUs, duration

# policy: (priority from row, GPUs and time left; preemptive; blocking)
RULES: dict[str, tuple[Callable[[int, int, float], float], bool, bool]] = {
    "fifo": (lambda row, gpus, left: row, False, True),
    "fifo_skip": (lambda row, gpus, left: row, False, False),
    "sjf": (lambda row, gpus, left: left, False, True),
    "sjf_skip": (lambda row, gpus, left: left, False, False),
    "srtf": (lambda row, gpus, left: left, True, False),
    "srsf": (lambda row, gpus, left: left * gpus, True, False),
}


def end_times(jobs: list[Job], capacity: int, policy: str) -> list[float]:
    priority, preemptive, blocking = RULES[policy]
    left = [job[2] for job in jobs]
    ends = [math.nan] * len(jobs)
    running: list[int] = []
    waiting: list[int] = []
    now, arrived = 0.0, 0
    while arrived < len(jobs) or running:
        arrival = jobs[arrived][0] if arrived < len(jobs) else math.inf
        step = min([arrival - now] + [left[j] for j in running])
        now += step
        for j in running:
            left[j] -= step
            if left[j] <= 0:
                ends[j] = now
        running = [j for j in running if left[j] > 0]
        while arrived < len(jobs) and jobs[arrived][0] <= now:
            waiting.append(arrived)
            arrived += 1
        if preemptive:
            waiting, running = waiting + running, []
        free = capacity - sum(jobs[j][1] for j in running)
        queue = sorted(waiting, key=lambda j: (priority(j, jobs[j][1], left[j]), j))
        waiting = []
        for j in queue:
            if jobs[j][1] <= free and not (blocking and waiting):
                free -= jobs[j][1]
                running.append(j)
            else:
                waiting.append(j)
    return ends
