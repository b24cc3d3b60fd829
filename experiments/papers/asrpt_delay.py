"""Why A-SRPT does badly on a real trace: how much of its JCT is spent on the virtual machine."""

import heapq
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from sched_jax.registry import make_policy
from sched_jax.report import markdown
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.building import make_scenario

_NODES, _GPUS_PER_NODE, _LOAD = 32, 8, 0.7


def virtual_ends(
    submit: Float[np.ndarray, " jobs"], sizes: Float[np.ndarray, " jobs"]
) -> Float[np.ndarray, " jobs"]:
    """Gives each job's end under preemptive SRPT on one machine. `submit` is in order."""
    ends, now = np.zeros(len(sizes)), 0.0
    waiting: list[tuple[float, int]] = []
    for job, arrival in enumerate([*submit, np.inf]):
        while waiting and now + waiting[0][0] <= arrival:
            left, shortest = heapq.heappop(waiting)
            ends[shortest] = now = now + left
        if job < len(sizes):
            if waiting:
                waiting[0] = (waiting[0][0] - (arrival - now), waiting[0][1])
            heapq.heappush(waiting, (sizes[job], job))
            now = arrival
    return ends


def _starts_in_order(jobs: pd.DataFrame, ready: Float[np.ndarray, " jobs"]) -> np.ndarray:
    """Starts jobs in the order in which they are ready. One that does not fit holds up the rest."""
    gpus, duration = jobs["num_gpus"].to_numpy(), jobs["duration"].to_numpy()
    starts, now, free = np.zeros(len(ready)), 0.0, _NODES * _GPUS_PER_NODE
    running: list[tuple[float, int]] = []
    for job in np.argsort(ready, kind="stable"):
        while free < gpus[job]:
            end, freed = heapq.heappop(running)
            now, free = max(now, end), free + freed
        starts[job] = now = max(now, ready[job])
        free -= gpus[job]
        heapq.heappush(running, (now + duration[job], gpus[job]))
    return starts


def _without_the_engine(jobs: pd.DataFrame) -> list[float]:
    """Gives the mean JCTs with no wait, with the virtual machine's, and with the queue's too."""
    submit, duration = jobs["submit_time"].to_numpy(), jobs["duration"].to_numpy()
    sizes = duration * jobs["num_gpus"].to_numpy() / (_NODES * _GPUS_PER_NODE)
    ready = virtual_ends(submit, sizes)
    starts = (submit, ready, _starts_in_order(jobs, ready))
    return [np.mean(start - submit + duration) for start in starts]


def delay_section(path: Path) -> list[str]:
    policies = {
        "`asrpt`": make_policy("asrpt"),
        "`asrpt` with `patience=0`": make_policy("asrpt", patience=0),
        "`asrpt_wc`": make_policy("asrpt_wc"),
        "`fifo`": make_policy("fifo"),
    }
    columns = []
    for physics in ("ideal", "full"):
        cluster = {"nodes": _NODES, "gpus_per_node": _GPUS_PER_NODE}
        scenario = make_scenario(trace=path, load=_LOAD, cluster=cluster, physics=physics)
        results = Comparison(scenario, policies, replicas=1).run()
        jobs = results.jobs[results.jobs["policy"] == "`fifo`"]
        means = [*_without_the_engine(jobs), *results.replicas["mean_jct"]]
        columns.append([f"{mean:,.0f}" for mean in means])
    labels = ["No wait at all", "Only the wait on the virtual machine"]
    labels += ["That wait, and then a blocking queue", *policies]
    return [
        "## The virtual machine's delay on a real trace",
        f"Mean JCT (s) in one replay of the Helios slice at `load={_LOAD}`, on {_NODES} nodes of "
        f"{_GPUS_PER_NODE} GPUs with the links of `pollux`.\nPolicies know the true durations. "
        "The first three rows are computed from the jobs alone.",
        markdown.table(
            ["", "`physics=ideal`", "`physics=full`"], list(zip(labels, *columns, strict=True))
        ),
    ]
