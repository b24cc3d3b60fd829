"""A-SRPT (Luo et al., arXiv 2501.05563): its five baselines, its predictors and its mappers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sched_jax.errors import InputError
from sched_jax.io.traces import read_trace
from sched_jax.registry import at_home_in, make_policy
from sched_jax.report import markdown
from sched_jax.report.charts import Chart, Panel
from sched_jax.report.stats import against
from sched_jax.report.table import change, mean_of
from sched_jax.scenario.building import make_scenario
from sched_jax.scenario.simulator import build
from sched_jax.sim.runner import Runner
from sched_jax.workload.prediction import PREDICTORS, UNSEEN_RULES, Predictor, identify

from .asrpt_delay import delay_section
from .asrpt_mapping import NICS, asrpt_mapping, mapping_section
from .claims import Claim, Paper, falls, within
from .experiment import Outside, Setup, figure
from .points import Point, mean, relative, samples

HELIOS = "helios/helios_venus_2vc_sept.csv"
_BASELINES = at_home_in("pipeline")[2:]
_QUICK_JOBS = 250  # which fit the first window, so that no second one is compiled
_NOTE = "In llm, with 250 jobs, or 800 from 128 replicas on. Bars are 95% intervals over replicas."
_KNOBS = ("paper's", "tuned")
_PANELS = _PAPERS, _TUNED = [f"With the {knobs} knobs" for knobs in _KNOBS]
_LARGE = {"cluster": {"nodes": 250}, "workload": {"jobs": 7500}}
_FEWER_WHEN_LARGE = 16
_STUDIED = ("llm", "pipeline")
_JOBS = {"llm": (200, 800, 2400), "pipeline": (200, 800, 3200)}
_NIC_GBPS = {"llm": (50, 200, 800), "pipeline": (1, 10, 50)}
_PREDICTORS = ("forest", "mean", "median")
_HISTORY_SHARE = 0.8  # as in the paper
_ERROR = Panel("", "mean absolute error (s)", "dots", level=0)


def _sweeps(scenario: str) -> dict[str, dict[str, dict[str, Any]]]:
    """Gives the changes to a scenario that the study tries, by section and by row."""
    speeds = _NIC_GBPS[scenario]
    return {
        "Job count": {
            **{f"{jobs:,}": {"workload": {"jobs": jobs}} for jobs in _JOBS[scenario]},
            **({"7,500, on 250 nodes": _LARGE} if scenario == "pipeline" else {}),
        },
        "Share of one-GPU jobs": {
            f"{x:.0%}": {"workload": {"one_gpu_share": x}} for x in (0, 0.4, 0.8)
        },
        "NIC speed": {
            **{f"{speed} Gb/s": {"cluster": {"nic_gbps": speed}} for speed in speeds},
            f"{speeds[1]} Gb/s, fixed shares": {"physics": {"fixed_nic_share": True}},
        },
        "Predictor": {
            **{f"`{name}`": {"estimator": {"predictor": name}} for name in PREDICTORS},
            "`forest`, `unseen=user`": {"estimator": {"unseen": "user"}},
        },
    }


def _totals(
    setup: Setup, changes: dict[str, Any], knobs: str, preset: str, names: Sequence[str]
) -> tuple[list[Any], pd.DataFrame]:
    """Gives total JCTs in hours: of each named policy, and then of the best baseline."""
    scenario = make_scenario(preset, **changes)
    tuned_for = scenario if knobs == "tuned" else None
    policies = {name: make_policy(name, tuned_for) for name in names}
    runs = setup.run(preset, policies, **changes).values()
    each = [rows.assign(total=rows["mean_jct"] * scenario.workload.jobs / 3600) for rows in runs]
    return each, min(each[-len(_BASELINES) :], key=lambda rows: rows["total"].mean())


def _predicted(path: Path, predictors: Sequence[Predictor]) -> tuple[int, np.ndarray, list[Any]]:
    """Splits a trace by time. Gives its length, the later durations, and their predictions."""
    rows = identify(read_trace(path).jobs)
    first = int(_HISTORY_SHARE * len(rows))
    return (
        len(rows),
        rows["duration"].to_numpy()[first:],
        [p.replay(rows, first) for p in predictors],
    )


def study(setup: Setup, scenario: str, controls: Path | None) -> list[str]:
    if scenario not in _STUDIED or controls:
        raise InputError("study=asrpt needs scenario=pipeline or llm, and takes no controls")
    on_helios = []
    if setup.data:
        trace = setup.in_data(HELIOS)
        on_helios = [
            *(prediction_section(trace) if scenario == "pipeline" else []),
            *delay_section(trace),
        ]

    def cells(changes: dict[str, Any], knobs: str) -> list[str]:
        own = setup.divided(_FEWER_WHEN_LARGE) if changes is _LARGE else setup
        each, best = _totals(own, changes, knobs, scenario, at_home_in("pipeline"))
        return [*(mean_of(rows, "total") for rows in each), change(against(best, each[0], "total"))]

    header = [
        *(f"`{name}`" for name in at_home_in("pipeline")),
        "`asrpt` against the best baseline",
    ]
    parts = [
        "Total JCT in hours. Each setting is run with the paper's knobs, as we recall them, "
        "and with those tuned on the\ndefault scenario. Arrivals are spaced to keep the "
        "load."
    ]
    if scenario == "pipeline":
        parts[0] += f" The large cluster has a {_FEWER_WHEN_LARGE}th of the replicas."
    for title, settings in _sweeps(scenario).items():
        rows = [[at, knobs, *cells(settings[at], knobs)] for knobs in _KNOBS for at in settings]
        parts += [f"## {title}", markdown.table(["", "knobs", *header], rows, 2)]
    if scenario == "pipeline":
        parts += mapping_section(setup.seed)
    return [*parts, *on_helios]


def prediction_section(path: Path) -> list[str]:
    predictors = [
        Predictor(name, unseen, every)
        for every in (None, 86_400.0)
        for unseen in UNSEEN_RULES
        for name in _PREDICTORS
    ]
    count, true, (by_mean, *predictions) = _predicted(path, [Predictor("mean"), *predictors])
    rows = []
    for predictor, predicted in zip(predictors, predictions, strict=True):
        errors = samples(abs(predicted - true)).assign(policy="")
        is_close = (predicted <= 2 * true) & (true <= 2 * predicted)
        cells = [f"`{predictor.name}`", f"`{predictor.unseen}`"]
        cells += ["daily" if predictor.refit_every else "none", mean_of(errors, "value")]
        rows.append([*cells, f"{errors['value'].median():,.0f}", f"{is_close.mean():.0%}"])
    header = ["predictor", "unseen", "refits", "mean error (s)", "median error (s)", "within 2x"]
    return [
        "## Prediction on a real trace",
        f"Absolute errors on the last {len(true):,} of {count:,} jobs of Helios's Venus cluster "
        f"(Hu et al., SC 2021), of which {np.mean(by_mean == 0):.0%}\nare of groups that the "
        f"history lacks. Their durations have a mean of {true.mean():,.0f} s and a median of "
        f"{np.median(true):,.0f} s, which are also\nthe errors of always predicting 0. Intervals "
        "treat jobs as independent.",
        markdown.table(header, rows, 3),
    ]


def _sweep(setup: Setup, settings: Mapping[float, dict[str, Any]]) -> Iterator[Point]:
    names = ["asrpt", *_BASELINES]
    for x, changes in settings.items():
        changes = changes | {"workload": _jobs(setup) | changes.get("workload", {})}
        for panel, knobs in zip(_PANELS, _KNOBS, strict=True):
            each, best = _totals(setup.scaled(0.25), changes, knobs, "llm", names)
            for name, rows in zip(names, each, strict=True):
                yield mean((panel, name, x), rows, "total", versus=("the best baseline", best))


def _jobs(setup: Setup) -> dict[str, int]:
    return {"jobs": _QUICK_JOBS} if setup.is_quick else {}


def _chart(x: str, log: str) -> Chart:
    return Chart(dict.fromkeys(_PANELS, Panel(x, "total JCT (h)", log=log)))


@figure("A-SRPT against job count", _chart("jobs", "xy"), "In llm. Bars are 95% intervals.")
def asrpt_jobs(setup: Setup) -> Iterator[Point]:
    counts = (_QUICK_JOBS, 800) if setup.is_quick else (100, _QUICK_JOBS, 800, 2400)
    return _sweep(setup, {jobs: {"workload": {"jobs": jobs}} for jobs in counts})


@figure("A-SRPT against the job mix", _chart("one-GPU jobs (%)", "y"), _NOTE)
def asrpt_share(setup: Setup) -> Iterator[Point]:
    return _sweep(setup, {x: {"workload": {"one_gpu_share": x / 100}} for x in (0, 40, 75)})


@figure("A-SRPT against NIC speed", _chart("NIC speed (Gb/s)", "xy"), _NOTE)
def asrpt_nic(setup: Setup) -> Iterator[Point]:
    return _sweep(setup, {speed: {"cluster": {"nic_gbps": speed}} for speed in _NIC_GBPS["llm"]})


@figure(
    "A-SRPT: predicting the durations of generated jobs",
    Chart(
        {
            "Error": _ERROR,
            "Its cost": Panel("", "JCT against perfect prediction (%)", "dots", level=0),
        }
    ),
    _NOTE,
)
def asrpt_prediction(setup: Setup) -> Iterator[Point]:
    changes: dict[str, Any] = {"workload": _jobs(setup)}
    setup, policy = setup.scaled(0.5), {"asrpt": make_policy("asrpt")}
    perfect = setup.run("llm", policy, estimator={"predictor": "oracle"}, **changes)["asrpt"]
    for name in _PREDICTORS:
        changes["estimator"] = {"predictor": name}
        world, workload = build(make_scenario("llm", **changes))
        replicas = np.arange(setup.replicas, dtype=np.int32)
        jobs = Runner(world, workload.source, setup.seed, vectorised=False).draw(replicas)
        errors = np.abs(np.asarray(jobs.predicted) - np.asarray(jobs.duration)).mean(axis=1)
        yield mean(("Error", "", name), samples(errors), "value")
        rows = setup.run("llm", policy, **changes)["asrpt"]
        yield relative(("Its cost", "", name), rows, ("perfect prediction", perfect))


@figure(
    "A-SRPT: predicting durations in Helios's Venus cluster",
    Chart({"": _ERROR}),
    "The trace is by Hu et al., SC 2021. Bars are 95% intervals over jobs.",
    Outside(HELIOS, "tests/validation_traces of github.com/felivalencia3/mini-compute-simulator"),
)
def asrpt_real_prediction(setup: Setup) -> Iterator[Point]:
    _, true, predictions = _predicted(setup.in_data(HELIOS), [*map(Predictor, _PREDICTORS)])
    by_name = zip([*_PREDICTORS, "always 0"], [*predictions, 0], strict=True)
    errors = {name: samples(abs(predicted - true)) for name, predicted in by_name}
    for name, own in errors.items():
        yield mean(("", "", name), own, "value", versus=("median", errors["median"]))


FIGURES = [asrpt_jobs, asrpt_share, asrpt_nic, asrpt_prediction, asrpt_real_prediction]
FIGURES += [asrpt_mapping]
PAPER = Paper(
    "A-SRPT",
    "every formula and constant, and the jobs.",
    [
        Claim(
            "Total JCT is below the best baseline's", asrpt_jobs, falls((_PAPERS, "asrpt", "800"))
        ),
        Claim("Also with no one-GPU jobs", asrpt_share, falls((_PAPERS, "asrpt", "0"))),
        Claim("Also on a slow network", asrpt_nic, falls((_PAPERS, "asrpt", "50"))),
        Claim(
            "Also with every policy tuned (our test)", asrpt_jobs, falls((_TUNED, "asrpt", "800"))
        ),
        Claim(
            "On a real trace the forest errs less than the median",
            asrpt_real_prediction,
            falls(("", "", "forest")),
        ),
        Claim(
            "Heavy-Edge is near the optimum (our margin: 10%)",
            asrpt_mapping,
            within((NICS["fixed share"], "", "heavy_edge"), 0.1),
        ),
    ],
)
