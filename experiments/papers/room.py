"""Whether a scenario can tell schedulers apart, judged by its best heuristic alone."""

from collections.abc import Mapping

import pandas as pd

from sched_jax.registry import POLICIES
from sched_jax.report import markdown
from sched_jax.report.stats import against
from sched_jax.report.table import change, mean_of
from sched_jax.scenario.presets import SCENARIOS

from .experiment import Setup

_LONGER = (1, 4, 16)  # times the jobs of a replica


def room_section(setup: Setup, scenario: str, runs: Mapping[str, pd.DataFrame]) -> list[str]:
    heuristics = (name for name in runs if POLICIES[name].tunable)
    best = min(heuristics, key=lambda name: runs[name]["mean_jct"].mean())
    rows = []
    for factor in _LONGER:
        jobs, fewer = factor * SCENARIOS[scenario].workload.jobs, setup.divided(factor)
        own = fewer.run(scenario, [best], workload={"jobs": jobs})[best]
        own = own.assign(present=own["mean_jct"] * jobs / own["makespan"])  # by Little's law
        cells = [mean_of(own, metric) for metric in ("mean_jct", "present", "gpu_utilization")]
        rows.append([f"{jobs:,}", f"{fewer.replicas:,}", *cells])
    doubled = setup.run(scenario, [best], physics={"contention": 2})[best].assign(policy="doubled")
    header = ["jobs", "replicas", "mean JCT (s)", "jobs present", "GPU use (%)"]
    return [
        "## Room to tell schedulers apart",
        f"The best heuristic is `{best}`. Its queue is stable if longer runs level off. Jobs "
        "present are averaged from\nthe first submission to the last end.",
        markdown.table(header, rows),
        "Doubling `physics.contention` changes its mean JCT by "
        f"{change(against(runs[best], doubled, 'mean_jct'))}.",
    ]
