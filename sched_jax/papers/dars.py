"""DARS (Yuan et al., IEEE TMC 2025): its claims, and the experiments with `space=terms`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..errors import InputError
from ..methods.dars.allocation.picture import draw_allocations, revealing_steps
from ..methods.dars.allocation.policy import AllocationDars
from ..methods.dars.terms.denoising import denoising_steps, draw_strip
from ..methods.dars.terms.policy import Dars
from ..registry import make_policy
from ..report import markdown
from ..report.charts import Chart, Panel
from ..report.stats import against
from ..report.table import change, mean_of
from ..scenario.building import make_scenario
from ..scenario.knobs import TUNED
from ..scenario.presets import Scenario
from ..sim.interface import Policy
from . import pollux
from .claims import Claim, Paper, falls, rises
from .dars_allocation import (
    beats_ppo_and_sac,
    best_of,
    dars_allocation,
    dars_learning,
    on_workloads,
)
from .dars_controls import controls_section, find_controls
from .experiment import Setup, figure
from .points import Point, mean, relative

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Picture

Runs = dict[Any, pd.DataFrame]

_RIVALS = ("waterfill", "sia")  # first and second among the heuristics in both scenarios
_METRICS = {"Utility": ("utility", 1.0), "Bandwidth": ("cross_rack_bytes", 1e12)}
_COSTS = {"Mean JCT": "mean_jct", "Bytes across racks": "cross_rack_bytes"}
_UTILITY, _BYTES = "mean utility", "bytes across racks (TB)"
_GOAL = "In genai; dars has bandwidth_weight=0.1. Bars are 95% intervals over replicas."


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
        changes = (change(against(*both, metric)) for metric in _COSTS.values())
        rows.append([f"`{knob}={markdown.knob(value)}`", *changes])
    return [
        "## The shipped network, run in other ways",
        "Against its own settings, without retraining.",
        markdown.table(["", "mean JCT", "bytes across racks"], rows),
    ]


def _against_heuristics(setup: Setup, settings: Mapping[float, dict[str, Any]]) -> Iterator[Point]:
    dars = _terms(setup, "genai", objective="utility", bandwidth_weight=0.1)
    rules = {"waterfill": _utility_waterfill(), "optimus": make_policy("optimus", "genai")}
    for x, changes in settings.items():
        runs = setup.run("genai", {"dars": dars, **rules}, **changes)
        for panel, (metric, unit) in _METRICS.items():
            for name, rows in runs.items():
                other = "dars" if name == "optimus" else "waterfill"
                yield mean((panel, name, x), rows, metric, unit, (other, runs[other]))


def _chart(x: str) -> Chart:
    return Chart({"Utility": Panel(x, _UTILITY), "Bandwidth": Panel(x, _BYTES, log="y")})


@figure("DARS against load", _chart("offered load (share of GPUs)"), _GOAL)
def dars_load(setup: Setup) -> Iterator[Point]:
    return _against_heuristics(setup, {load: {"load": load} for load in (0.25, 0.35, 0.45, 0.55)})


@figure("DARS against cluster size", _chart("GPUs"), _GOAL)
def dars_size(setup: Setup) -> Iterator[Point]:
    return _against_heuristics(setup, {8 * n: {"cluster": {"nodes": n}} for n in (24, 32, 48)})


@figure(
    "DARS: a network trained with three steps, run with others",
    Chart(dict.fromkeys(_COSTS, Panel("denoising steps", "change from one step (%)", level=0))),
)
def dars_steps(setup: Setup) -> Iterator[Point]:
    runs = {steps: _dars(setup.scaled(4), "pollux", steps=steps) for steps in (1, 2, 3, 6)}
    for panel, metric in _COSTS.items():
        for steps, rows in runs.items():
            yield relative((panel, "", steps), rows, ("one step", runs[1]), metric)


@figure(
    "DARS: utility against bandwidth",
    Chart({"": Panel(_BYTES, _UTILITY, log="x")}),
    "In genai. Bars are 95% intervals over replicas; one that leaves the plot includes 0.",
)
def dars_frontier(setup: Setup) -> Iterator[Point]:
    names = ("dars, as its bandwidth_weight rises", "waterfill, as its traffic_penalty rises")
    for series, runs in zip(names, _frontiers(setup), strict=True):
        for knob, rows in runs.items():
            sent = mean(("", series, knob), rows, *_METRICS["Bandwidth"])
            point = mean(("", series, sent["y"]), rows, "utility")
            yield point | {"x_low": sent["low"], "x_high": sent["high"], "knob": str(knob)}


@figure("DARS: one decision", draw_strip, "In pollux.")
def denoising(setup: Setup) -> list[Point]:
    dars = _terms(setup, "pollux")
    assert isinstance(dars, Dars)
    return list(denoising_steps(make_scenario("pollux"), dars, setup.seed).to_dict("records"))


def plot_denoising(policy: Policy, scenario: Scenario | str = "pollux", seed: int = 0) -> "Picture":
    """Draws one decision of a `dars` policy, step by step from noise to the allocation.

    Args:
        policy: A `dars` policy of either space. For `terms`, its sampler is `ddim` or `ddpm`.
        scenario: A preset's name, or a `Scenario` from `make_scenario`.
        seed: Sets the jobs and the noise.

    Returns:
        A Matplotlib figure.
    """
    scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
    if isinstance(policy, AllocationDars):
        return draw_allocations(revealing_steps(scenario, policy, seed))
    if not isinstance(policy, Dars) or policy.sampler == "gaussian":
        raise InputError("plot_denoising takes a dars policy, whose sampler is not gaussian")
    return draw_strip(denoising_steps(scenario, policy, seed))


FIGURES = [
    dars_learning,
    dars_load,
    dars_size,
    dars_steps,
    dars_frontier,
    denoising,
    dars_allocation,
]
PAPER = Paper(
    "DARS",
    "All but the idea and the two objectives is reconstructed: the network, the training and the "
    "scenario. The\nlearning curves are of `space=allocation`, and the rest of `space=terms`.",
    [
        Claim(
            "More utility than the best heuristic", dars_load, rises(("Utility", "dars", "0.45"))
        ),
        Claim("Fewer bytes across racks than it", dars_load, falls(("Bandwidth", "dars", "0.45"))),
        Claim("A diffusion actor does better than PPO and SAC", dars_learning, beats_ppo_and_sac),
        Claim(
            "Run with three steps, it has a lower JCT than with one",
            dars_steps,
            falls(("Mean JCT", "", "3")),
        ),
    ],
)
