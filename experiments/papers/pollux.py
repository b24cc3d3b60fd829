"""Our results on the Pollux authors' workloads, beside those that they published."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from sched_jax.errors import InputError
from sched_jax.io.text import read_text
from sched_jax.report import markdown
from sched_jax.report.charts import Chart, Panel

from .claims import Claim, Paper, within
from .experiment import Outside, Setup, figure
from .points import Point, mean, relative, samples

_MARGINS = {"tiresias": 0.1, "optimus": 0.1, "pollux": 0.15}  # within which a policy agrees
_LOADS = {"0.5": "-0.5", "1.0": "", "1.5": "-1.5", "2.0": "-2.0"}  # and their folders' endings
_MEANS, _PAIRED = "Mean JCT", "Paired by workload"


def workloads(setup: Setup) -> list[Path]:
    if not (traces := sorted(setup.in_data("pollux").glob("workloads/workload-*.csv"))):
        raise InputError(f"{setup.in_data('pollux')}: holds no workloads/workload-N.csv")
    return traces


def _beside_published(setup: Setup) -> Any:
    """Gives each workload's mean JCT, `ours` and `theirs`, grouped by their load and the policy."""
    workloads(setup)
    folder, once, rows = setup.in_data("pollux"), replace(setup, replicas=1, seed=0), []
    for load, ending in _LOADS.items():
        summaries = {
            name: folder / f"results-jobload/{name}-{load}/summary.json" for name in _MARGINS
        }
        for trace in sorted(folder.glob(f"workloads{ending}/workload-*.csv")):
            theirs = {name: _published(path, trace.stem) for name, path in summaries.items()}
            for name, ours in once.run("pollux_paper", [*_MARGINS], trace=trace).items():
                rows.append([load, name, ours["mean_jct"].item(), theirs[name]])
    table = pd.DataFrame(rows, columns=["load", "policy", "ours", "theirs"])
    return table.groupby(["load", "policy"], sort=False)


def _published(path: Path, workload: str) -> float:
    text = read_text(path)
    try:
        return float(json.loads(text)["avgs"][workload])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: gives no mean JCT for {workload}") from error


def sections(setup: Setup) -> list[str]:
    rows = [
        [name, load, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs - 1:+.1%}"]
        for (load, name), (ours, theirs) in _beside_published(setup).mean().iterrows()
    ]
    return [
        "## Against the Pollux authors' simulator",
        "Mean JCT (s) over their eight workloads at each of their relative loads.",
        markdown.table(["policy", "load", "ours", "theirs", "difference"], rows),
    ]


@figure(
    "Against the Pollux authors' published simulations",
    Chart(
        {
            _MEANS: Panel("", "mean JCT (s)", "dots"),
            _PAIRED: Panel("", "ours against theirs (%)", "dots", level=0),
        }
    ),
    "Their results are from Qiao et al., OSDI 2021. Bars are 95% intervals over workloads.",
    Outside(
        "pollux/workloads/workload-*.csv",
        "simulator/, with its results-jobload, on the branch osdi21-artifact of "
        "github.com/petuum/adaptdl",
        ("pollux/workloads*/workload-*.csv", "pollux/results-jobload/*/summary.json"),
    ),
)
def pollux_published(setup: Setup) -> Iterator[Point]:
    paired = []
    for (load, name), rows in _beside_published(setup):
        ours, theirs, x = samples(rows["ours"]), samples(rows["theirs"]), f"{name}, load {load}"
        yield mean((_MEANS, "published", x), theirs, "value")
        yield mean((_MEANS, "ours", x), ours, "value")
        paired.append(relative((_PAIRED, "ours", x), ours, ("published", theirs), "value"))
    yield from paired


PAPER = Paper(
    "Pollux",
    "the search of `pollux`. The workloads and conventions are its authors'.",
    [
        Claim(
            f"Our `{name}` has their mean JCT (our margin: {margin:.0%})",
            pollux_published,
            within((_PAIRED, "ours", f"{name}, load 1.0"), margin),
        )
        for name, margin in _MARGINS.items()
    ],
)
