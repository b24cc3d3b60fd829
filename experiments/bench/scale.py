"""How time and memory grow with replicas, jobs, nodes and cores."""

import statistics
from collections.abc import Collection
from typing import Any

import pandas as pd

from sched_jax.backend.compiler import reusing_traces
from sched_jax.backend.devices import usable_cores
from sched_jax.report.table import grid
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.building import make_scenario

from .timing import in_new_process, time_comparison

_FACTORS = (1, 3, 10)
_JOBS, _NODES = 160, 16
_MANY_REPLICAS = 256  # times the benchmark's
_PAPER_NODES, _PAPER_JOBS = 250, 7_500  # of A-SRPT
_DARS_NODES, _DARS_JOBS = 208, 416  # ten times as many nodes are past 2,048


@reusing_traces()
def scaling(replicas: int, policies: Collection[str]) -> pd.DataFrame:
    """Times runs of growing size. The cost is that of a whole run, or of an event as nodes grow.

    If any of `policies` has rows here, only those rows are timed.
    """

    def pollux(jobs: int = 1, nodes: int = 1) -> dict[str, Any]:
        return {"workload": {"jobs": jobs * _JOBS}, "cluster": {"nodes": nodes * _NODES}}

    ends = (_FACTORS[0], _FACTORS[-1])
    cases = [
        *(("replicas", "optimus", x, pollux(), x * replicas) for x in _FACTORS),
        *(("jobs", "optimus", x, pollux(x), replicas) for x in _FACTORS),
        *(("jobs", "asrpt", x, _pipeline(x), 1) for x in ends),
        *(("nodes", "optimus", x, pollux(x, x), replicas) for x in _FACTORS),
        *(("nodes", "srtf", x, pollux(x, x), replicas) for x in ends),
        *(("nodes", "dars", x, _contended(x), 1) for x in ends),
    ]
    chosen, rows = [case for case in cases if case[1] in policies], []
    for grown, policy, factor, scenario, count in chosen or cases:
        timing = time_comparison(Comparison(make_scenario(**scenario), [policy], replicas=count))
        cost = timing.seconds_per_decision if grown == "nodes" else timing.seconds * count
        rows.append({"grown": grown, "policy": policy, "factor": factor, "seconds": cost})
    table = pd.DataFrame(rows)
    first = table.groupby(["grown", "policy"])["seconds"].transform("first")
    return table.assign(ratio=table["seconds"] / first)


def _contended(factor: int) -> dict[str, Any]:
    return {
        "name": "contended",
        "workload": {"jobs": factor * _DARS_JOBS},
        "cluster": {"nodes": factor * _DARS_NODES},
    }


def _pipeline(factor: int) -> dict[str, Any]:
    size = {"workload": {"jobs": factor * _PAPER_JOBS}, "cluster": {"nodes": _PAPER_NODES}}
    return {"name": "pipeline", **size}


def scaling_lines(table: pd.DataFrame) -> list[str]:
    rows = [
        [
            f"{grown}, {policy}" + ", for an event" * (grown == "nodes"),
            *(f"{own['seconds'].iloc[at]:.3g}" for at in (0, -1)),
            f"{own['ratio'].iloc[-1]:.1f}x",
        ]
        for (grown, policy), own in table.groupby(["grown", "policy"], sort=False)
    ]
    return [grid([f"{_FACTORS[-1]} times the", "s before", "s after", "cost"], rows)]


def measure_cores(replicas: int) -> list[str]:
    run, cores = Comparison("pollux", ["optimus"], replicas=4 * replicas), usable_cores()

    def gain() -> float:
        one, every = (run.run(cores=count).run["run_seconds"] for count in (1, cores))
        return float(one / every)

    with reusing_traces():
        median = statistics.median(gain() for _ in range(3))
    return [
        f"{cores} cores run {run.replicas:,} replicas of optimus {median:.2f} times as fast as one."
    ]


def measure_memory(replicas: int) -> list[str]:
    count, factor = _MANY_REPLICAS * replicas, _FACTORS[-1]
    cases = {
        f"{count:,} replicas of srtf, with all their jobs": ({}, "srtf", count),
        f"One replica of asrpt with {factor * _PAPER_JOBS:,} jobs": (_pipeline(factor), "asrpt", 1),
    }
    lines = []
    for label, case in cases.items():
        seconds, peak = in_new_process(_run, *case)
        lines.append(f"{label}: {peak:.2f} GB, {seconds:,.0f} s.")
    return lines


def _run(scenario: dict[str, Any], policy: str, replicas: int) -> float:
    comparison = Comparison(make_scenario(**scenario), [policy], replicas=replicas)
    return float(comparison.run().run["run_seconds"])
