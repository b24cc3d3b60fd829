"""DARS with `space=allocation`, against the best heuristics, its other space and its controls."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from sched_jax.errors import InputError
from sched_jax.policies.base import Elastic
from sched_jax.registry import POLICIES, make_policy
from sched_jax.report import markdown
from sched_jax.report.stats import against
from sched_jax.report.table import change, mean_of
from sched_jax.scenario.building import make_scenario
from sched_jax.sim.interface import Policy

from . import pollux
from .dars_controls import controls_section, find_controls
from .experiment import Setup

Runs = dict[Any, pd.DataFrame]

# The leading heuristics in each scenario.
_RIVALS = {
    "pollux": ("waterfill", "forecaster", "sia"),
    "genai": ("waterfill", "forecaster"),
    "contended": ("forecaster",),
}
_WEIGHTS = (0.1,)
_SAMPLES = 4
COSTS = {"Mean JCT": "mean_jct", "Bytes across racks": "cross_rack_bytes"}


def allocating(setup: Setup, scenario: str, **knobs: Any) -> Policy:
    return setup.networks.policy("dars", scenario, space="allocation", **knobs)


def study(setup: Setup, scenario: str, controls: Path | None) -> list[str]:
    if scenario not in _RIVALS:
        raise InputError(f"study=allocation needs one of the scenarios {', '.join(_RIVALS)}")
    trained = find_controls(controls, scenario) if controls else {}
    return [
        *_conditions_section(setup, scenario),
        *(_traffic_section(setup, scenario) if scenario == "contended" else []),
        *(_controls_section(setup, scenario, trained) if trained else []),
    ]


def best_of(runs: Runs) -> str:
    return str(min(runs, key=lambda name: runs[name]["mean_jct"].mean()))


def _against_the_best(setup: Setup, scenario: str, **changes: Any) -> Runs:
    rivals = _RIVALS[scenario]
    rival = best_of(setup.divided(16).run(scenario, rivals, **changes)) if rivals[1:] else rivals[0]
    policies = {"dars": allocating(setup, scenario), rival: make_policy(rival, scenario)}
    return setup.run(scenario, policies, **changes)


def _conditions_section(setup: Setup, scenario: str) -> list[str]:
    larger = {"nodes": 2 * make_scenario(scenario).cluster.nodes}
    few = setup.divided(32) if scenario == "contended" else setup  # where a replica costs seconds
    conditions = {
        "as trained": _against_the_best(setup, scenario),
        "twice the nodes": _against_the_best(few, scenario, cluster=larger),
    }
    if setup.data and scenario == "pollux":
        conditions |= on_workloads(setup, allocating(setup, scenario))
    home, rows = conditions["as trained"]["dars"], []
    for label, runs in conditions.items():
        dars, best = runs.pop("dars"), best_of(runs)
        means = [mean_of(runs[best]), mean_of(dars), change(against(runs[best], dars))]
        rows.append([label, best, f"{len(dars):,}", *means])
    lines = [
        "## Mean JCT",
        "Nothing is retrained or retuned. The heuristic is the best of "
        f"`{'`, `'.join(_RIVALS[scenario])}`, chosen on a sixteenth of the replicas"
        + ("; on the Pollux workloads, the best of all elastic ones." if rows[2:] else "."),
        markdown.table(["", "heuristic", "replicas", "its JCT (s)", "dars (s)", "change"], rows, 2),
    ]
    if scenario == "contended":  # for which `terms` has no network
        return lines
    terms = {"terms": setup.networks.policy("dars", scenario, space="terms")}
    gap = change(against(setup.run(scenario, terms)["terms"], home))
    return [*lines, f"Against `space=terms`, as trained: {gap}."]


def on_workloads(setup: Setup, dars: Policy) -> dict[str, Runs]:
    """Runs DARS and every elastic heuristic on the Pollux workloads."""
    workloads = pollux.workloads(setup)
    each = replace(setup, replicas=max(setup.replicas // len(workloads), 1))
    elastic = (name for name in POLICIES if isinstance(POLICIES[name].default, Elastic))
    policies = {"dars": dars} | {n: make_policy(n, "pollux") for n in elastic}
    runs = [each.run("pollux", policies, trace=path) for path in workloads]
    joined = {name: pd.concat([run[name] for run in runs], ignore_index=True) for name in policies}
    resampled = {name: rows.assign(replica=rows.index) for name, rows in joined.items()}
    as_they_are = {name: resampled[name][joined[name]["replica"] == 0] for name in policies}
    return {
        f"the {len(workloads)} Pollux workloads as they are": as_they_are,
        "the same, resampled": resampled,
    }


def _traffic_section(setup: Setup, scenario: str) -> list[str]:
    (name,) = _RIVALS[scenario]
    rival, metrics = setup.run(scenario, [name])[name], ("utility", "cross_rack_bytes", "mean_jct")
    goals = {("jct", 0.0): allocating(setup, scenario)} | {
        ("utility", w): allocating(setup, scenario, objective="utility", bandwidth_weight=w)
        for w in _WEIGHTS
    }
    rows = [
        [f"`{objective}`", f"{weight:g}", *(change(against(rival, run, m)) for m in metrics)]
        for (objective, weight), run in setup.run(scenario, goals).items()
    ]
    titles = ["`objective`", "`bandwidth_weight`", "utility", "bytes across racks", "mean JCT"]
    return [
        "## Utility against traffic",
        f"One network under several goals, against `{name}`, whose utility is "
        f"{mean_of(rival, 'utility')} at {mean_of(rival, 'cross_rack_bytes')} TB across racks.",
        markdown.table(titles, rows),
    ]


def _controls_section(setup: Setup, scenario: str, trained: dict[str, list[Any]]) -> list[str]:
    groups, several = dict(trained), f"`samples={_SAMPLES}`"
    for label in [label for label in trained if "`ppo`" in label and "topology" not in label]:
        groups[f"{label}, {several}"] = [dars.replace(samples=_SAMPLES) for dars in trained[label]]
    usual = next(iter(groups.values()))[0]
    uniform = jax.tree.map(lambda weights: 0 * weights, usual.params)
    groups[f"random search, {several}"] = [usual.replace(params=uniform, samples=_SAMPLES)]
    return [
        *controls_section(setup, scenario, groups),
        "One sample calls the network equally often with any number of steps, so each row with "
        "several samples has a larger budget than the first row.",
    ]
