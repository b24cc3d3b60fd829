"""The meta-learning scheduler (IEEE TCC 11(4)) against the baselines and its controls."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ..errors import InputError
from ..methods.meta.recipe import Recipe
from ..report import markdown
from ..report.charts import Chart, Panel
from ..report.stats import against
from ..report.table import change, mean_of
from .claims import Claim, Paper, falls
from .experiment import Setup, figure
from .meta_runs import BASELINES, BUDGETS, HELD_OUT, Placers, pooled
from .networks import SHIFTED, STEADY, Controls
from .points import Point, mean, relative, samples

_SETTINGS = {"Steady": False, "After a shift": True}
_MODES = ("directed", "random")
_JCT, _STARTS = "mean JCT against bin_pack (%)", "The meta-learned start against it"


def study(setup: Setup, scenario: str, controls: Path | None) -> list[str]:
    if scenario != "interference" or not controls:
        raise InputError("study=meta needs scenario=interference and controls=DIR")
    placers = Placers(setup.divided(len(STEADY)), Controls.under(controls))
    return [
        "## Unseen tasks",
        f"Test tasks {STEADY[0]} to {STEADY[-1]}, with {placers.setup.replicas} replicas of each "
        f"and {Recipe.samples} real samples from each for every learned placer.\nIntervals are "
        "over replicas, for the mean of the training seeds; they leave out the variation "
        "between seeds.",
        _baselines_table(placers, shifted=False),
        "## After a shift",
        f"The tasks shift to {SHIFTED[0]} to {SHIFTED[-1]}. Each learned placer gets "
        f"{Recipe.samples} new samples, and each network {Recipe.steps} steps.",
        _baselines_table(placers, shifted=True),
        "## Starts",
        f"After the shift and {Recipe.steps} steps from each start.",
        _starts_table(placers),
        "## Strength of interference",
        "`meta` is adapted at each `physics.interference`, from the start learned at 1.",
        _strengths_table(placers),
        "## Exploration",
        "The meta-learned network, without steps, on the ensemble that each way of exploring "
        f"gives. The error is the\nroot mean square, in log speed, on {HELD_OUT} further "
        "samples, whose own noise is 3%.",
        _exploration_table(placers),
    ]


def _baselines_table(placers: Placers, *, shifted: bool) -> str:
    others = placers.compared(shifted=shifted)
    ours, oracle = others.pop("`meta`"), others["`oracle_greedy`"][0]
    rows = [["`meta`", mean_of(pooled(ours)), "", "", ""]]
    for label, by_seed in others.items():
        theirs = pooled(by_seed)
        pairs = (f"{against(*pair)['change']:+.1%}" for pair in zip(by_seed, ours, strict=True))
        cells = [mean_of(theirs), change(against(theirs, pooled(ours))), ", ".join(pairs)]
        rows.append([label, *cells, f"{against(theirs, oracle)['change']:+.1%}"])
    header = ["", "mean JCT (s)", "`meta` against it", "by seed", "the oracle against it"]
    return markdown.table(header, rows)


def _starts_table(placers: Placers) -> str:
    pack, rows = placers.fixed("bin_pack", SHIFTED), []
    ours = pooled(placers.from_start(Recipe.method, SHIFTED))
    for method in dict.fromkeys([Recipe.method, *sorted(placers.controls.starts), "random"]):
        runs = placers.from_start(method, SHIFTED)
        by_seed = ", ".join(f"{against(pack, run)['change']:+.1%}" for run in runs)
        paired = "" if method == Recipe.method else change(against(pooled(runs), ours))
        rows.append([f"`{method}`", mean_of(pooled(runs)), by_seed, paired])
    titles = ["mean JCT (s)", "against `bin_pack`, by seed", f"`{Recipe.method}` against it"]
    return markdown.table(["start", *titles], rows)


def _share_of_gain(baseline: pd.DataFrame, oracle: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Gives the share of the oracle's gain that `rows` reach, with its paired interval."""
    if against(baseline, oracle)["change_high"] >= 0:
        return "it gains nothing"
    gains = [r.assign(mean_jct=baseline["mean_jct"] - r["mean_jct"]) for r in (oracle, rows)]
    mid, low, high = 1 + against(*gains)[["change", "change_low", "change_high"]]
    return f"{mid:.0%} [{low:.0%}, {high:.0%}]"


def _strengths_table(placers: Placers) -> str:
    rows = []
    for strength in (0.25, 0.5, 1.0, 2.0):
        ours = pooled(placers.from_start(Recipe.method, STEADY, strength))
        oracle = placers.fixed("oracle_greedy", STEADY, strength)
        for name in BASELINES:
            base = placers.fixed(name, STEADY, strength)
            changes = (change(against(base, rows)) for rows in (oracle, ours))
            rows.append(
                [f"{strength:g}", f"`{name}`", *changes, _share_of_gain(base, oracle, ours)]
            )
    header = ["strength", "against", "the oracle", "`meta`", "share of the oracle's gain"]
    return markdown.table(header, rows, 2)


def _exploration_table(placers: Placers) -> str:
    (runs, errors), rows = placers.explored(), []
    for budget in BUDGETS:
        cells = [f"{errors[mode, budget].mean():.1%}" for mode in _MODES]
        cells += [mean_of(runs[mode, budget]) for mode in _MODES]
        twice = runs.get(("random", 2 * budget))
        gain = "" if twice is None else change(against(twice, runs["directed", budget]))
        rows.append([str(budget), *cells, gain])
    titles = [f"{what}, {mode}" for what in ("error", "JCT (s)") for mode in _MODES]
    return markdown.table(
        ["real samples", *titles, "directed against random with twice as many"], rows
    )


@figure(
    "Meta-learning: mean JCT against each other placer",
    Chart(dict.fromkeys(_SETTINGS, Panel("", "meta against it (%)", "dots", level=0))),
)
def meta_baselines(setup: Setup) -> Iterator[Point]:
    placers = Placers(setup.scaled(4), setup.networks.controls())
    for panel, shifted in _SETTINGS.items():
        others = placers.compared(shifted=shifted)
        ours = pooled(others.pop("`meta`"))
        for label, by_seed in others.items():
            name = label.replace("`", "")
            yield relative((panel, "", name), ours, (name, pooled(by_seed)))


@figure(
    "Meta-learning: what real samples buy",
    Chart(
        {
            "JCT": Panel("real samples", _JCT, log="x"),
            "Model error": Panel("real samples", "RMS error in speed (%)", log="x"),
        }
    ),
    "Bars are 95% intervals: over replicas for JCT, over tasks and seeds for the error.",
)
def meta_samples(setup: Setup) -> Iterator[Point]:
    placers = Placers(setup, setup.networks.controls())
    (runs, errors), pack = placers.explored(), placers.fixed("bin_pack", STEADY)
    for (mode, budget), rows in runs.items():
        series, versus = (
            f"{mode} exploration",
            ("random exploration", samples(errors["random", budget])),
        )
        yield relative(("JCT", series, budget), rows, ("bin_pack", pack))
        yield mean(
            ("Model error", series, budget), samples(errors[mode, budget]), "value", 0.01, versus
        )


@figure(
    "Meta-learning: adaptation after a shift",
    Chart(
        {
            "Against bin_pack": Panel("adaptation steps", _JCT),
            _STARTS: Panel("adaptation steps", "change in mean JCT (%)", level=0),
        }
    ),
)
def meta_adaptation(setup: Setup) -> Iterator[Point]:
    placers = Placers(setup.scaled(4), setup.networks.controls())
    pack = placers.fixed("bin_pack", placers.controls.shifted)
    curves = {method: placers.steps_from(method) for method in ("reptile", "pooled", "random")}
    for method, steps in curves.items():
        for step, rows in enumerate(steps):
            yield relative(("Against bin_pack", f"{method} start", step), rows, ("bin_pack", pack))
            if method != "reptile":
                at = (_STARTS, f"{method} start", step)
                yield relative(at, curves["reptile"][step], (method, rows))


_PUBLISHED = {
    "Steady": ("Mean JCT is", 0.1229, "12.29 to 16.24% against its baselines"),
    "After a shift": ("After a shift it is", 0.1576, "15.76 to 22.13% against its baselines"),
}
FIGURES = [meta_baselines, meta_samples, meta_adaptation]
PAPER = Paper(
    "Meta-learning",
    "All but the closed loop and its directed exploration is reconstructed, the baselines "
    "included. With\n`budget=quick` these rest on one task and one training seed; the study of "
    "`leaderboard study=meta` has eight and three.",
    [
        *(
            Claim(f"{when} below `{name}`", meta_baselines, falls((panel, "", name), size), text)
            for panel, (when, size, text) in _PUBLISHED.items()
            for name in ("load_balance", "tetris", "harmony")
        ),
        Claim(
            "Directed exploration errs less on 64 samples",
            meta_samples,
            falls(("Model error", "directed exploration", "64")),
        ),
        Claim(
            "Its start adapts better than a random one",
            meta_adaptation,
            falls((_STARTS, "random start", "5")),
        ),
        Claim(
            "And better than a pooled one", meta_adaptation, falls((_STARTS, "pooled start", "5"))
        ),
    ],
)
