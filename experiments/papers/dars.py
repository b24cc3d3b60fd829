"""DARS with `space=terms`, against the heuristics, at other loads and sizes, and its controls."""

from pathlib import Path
from typing import Any

import pandas as pd

from sched_jax.errors import InputError
from sched_jax.registry import make_policy
from sched_jax.report import markdown
from sched_jax.report.stats import against
from sched_jax.report.table import change, mean_of
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.knobs import TUNED
from sched_jax.sim.interface import Policy

from . import pollux
from .dars_allocation import COSTS, best_of, on_workloads
from .dars_controls import controls_section, find_controls
from .experiment import Setup

Runs = dict[Any, pd.DataFrame]

_RIVALS = ("waterfill", "sia")  # first and second among the heuristics in both scenarios


def _terms(setup: Setup, scenario: str, **knobs: Any) -> Policy:
    return setup.networks.policy("dars", scenario, space="terms", **knobs)


def _dars(setup: Setup, scenario: str, **knobs: Any) -> pd.DataFrame:
    return setup.run(scenario, {"dars": _terms(setup, scenario, **knobs)})["dars"]


def _utility_waterfill(**knobs: Any) -> Policy:
    return make_policy("waterfill", "genai", checkpoint=TUNED / "genai_utility.json", **knobs)


def _frontiers(setup: Setup) -> tuple[Runs, Runs]:
    """Runs DARS at each bandwidth weight, and `waterfill` at each traffic penalty."""
    weights, penalties = (0, 0.1, 0.5, 1), (0.03, 0.1, 0.3, 1, 3)
    ours = {w: _dars(setup, "genai", objective="utility", bandwidth_weight=w) for w in weights}
    rules = {x: _utility_waterfill(placer="topology", traffic_penalty=x) for x in penalties}
    return ours, setup.run("genai", rules)


def study(setup: Setup, scenario: str, controls: Path | None) -> list[str]:
    if scenario not in ("pollux", "genai"):
        raise InputError("study=dars needs scenario=pollux or genai")
    workloads = pollux.workloads(setup) if setup.data and scenario == "pollux" else []
    groups = find_controls(controls, scenario, "terms") if controls else {}
    return [
        *_conditions_section(setup, scenario, workloads),
        *(_frontier_section(setup) if scenario == "genai" else []),
        *(controls_section(setup, scenario, groups) if groups else []),
        *_sampling_section(setup, scenario),
    ]


def _conditions_section(setup: Setup, scenario: str, workloads: list[Path]) -> list[str]:
    preset = make_scenario(scenario)
    assert preset.load is not None
    shifts: dict[str, dict[str, Any]] = {
        "as trained": {},
        **{f"{factor} times the load": {"load": factor * preset.load} for factor in (0.7, 1.2)},
        "twice the nodes": {"cluster": {"nodes": 2 * preset.cluster.nodes}},
    }
    conditions, rows = {}, []
    for label, changes in shifts.items():
        rival = best_of(setup.divided(16).run(scenario, _RIVALS, **changes))
        both = {"dars": _terms(setup, scenario), rival: make_policy(rival, scenario)}
        conditions[label] = setup.run(scenario, both, **changes)
    if workloads:
        conditions |= on_workloads(setup, _terms(setup, scenario))
    for label, runs in conditions.items():
        dars, best = runs.pop("dars"), best_of(runs)
        rows.append(
            [label, best, mean_of(runs[best]), mean_of(dars), change(against(runs[best], dars))]
        )
    gain = change(against(setup.run(scenario, ["optimus"])["optimus"], _dars(setup, scenario)))
    return [
        "## Mean JCT",
        f"Against `optimus`: {gain}. Below, nothing is retrained or retuned. The heuristic is the "
        f"better of `{'` and `'.join(_RIVALS)}` on a sixteenth of the replicas"
        + ("; on the Pollux workloads, the best of all elastic ones." if workloads else "."),
        markdown.table(["", "heuristic", "its JCT (s)", "dars (s)", "change"], rows, 2),
    ]


def _frontier_section(setup: Setup) -> list[str]:
    ours, penalised = _frontiers(setup)
    theirs = setup.run("genai", {"as tuned": _utility_waterfill()})
    theirs |= {f"`traffic_penalty={penalty}`": rows for penalty, rows in penalised.items()}
    best = max(theirs, key=lambda label: theirs[label]["utility"].mean())
    metrics, titles = ("utility", "cross_rack_bytes"), ["utility", "cross-rack TB", "cross-node TB"]

    def means(rows: pd.DataFrame) -> list[str]:
        node_bytes = f"{rows['cross_node_bytes'].mean() / 1e12:,.0f}"
        return [*(mean_of(rows, metric) for metric in metrics), node_bytes]

    def beats(dars: pd.DataFrame, rival: pd.DataFrame) -> bool:
        utility, sent = (against(rival, dars, metric) for metric in metrics)
        return bool(utility["ci_low"] > 0 and sent["ci_high"] < 0)

    rival_rows = [
        [label, *means(rows), ", ".join(str(w) for w in ours if beats(ours[w], rows)) or "none"]
        for label, rows in theirs.items()
    ]
    our_rows = [
        [str(w), *means(rows), *(change(against(theirs[best], rows, m)) for m in metrics)]
        for w, rows in ours.items()
    ]
    return [
        "## Utility against traffic",
        "`waterfill` tuned for utility, and then with `placer=topology` and each penalty. The "
        "last column lists the weights at which `dars` has both more utility and fewer bytes "
        "across racks, by the whole paired intervals.",
        markdown.table(["`waterfill`", *titles, "beaten at"], rival_rows),
        f"`dars` with `objective=utility`, against the row of best utility above ({best}).",
        markdown.table(["`bandwidth_weight`", *titles, "utility", "cross-rack"], our_rows),
    ]


def _sampling_section(setup: Setup, scenario: str) -> list[str]:
    variants: list[tuple[str, Any]] = [("steps", 1), ("topology", False)]
    if scenario == "pollux":  # where a run costs little
        variants += [("steps", 10), ("sampler", "ddpm")]
    rows = []
    for knob, value in variants:
        both = _dars(setup, scenario), _dars(setup, scenario, **{knob: value})
        changes = (change(against(*both, metric)) for metric in COSTS.values())
        rows.append([f"`{knob}={markdown.knob(value)}`", *changes])
    return [
        "## The shipped network, run in other ways",
        "Against its own settings, without retraining.",
        markdown.table(["", "mean JCT", "bytes across racks"], rows),
    ]
