"""Figures that belong to no one paper."""

from collections.abc import Iterator

from ..comparison import Comparison, runnable_policies
from ..presets import SCENARIOS
from ..report.charts import Chart, Panel
from ..scenario import make_scenario
from ..studies import pollux
from ..studies.trials import by_policy
from .base import Figure, Lab, Outside, Point, mean, relative, samples

_POLLUX = Outside(
    f"{pollux.FOLDER}/workloads/workload-*.csv",
    "simulator/, with its results-jobload, on the branch osdi21-artifact of "
    "github.com/petuum/adaptdl",
    (
        f"{pollux.FOLDER}/workloads*/workload-*.csv",
        f"{pollux.FOLDER}/results-jobload/*/summary.json",
    ),
)
_TIMINGS = 3


def methods(lab: Lab) -> Iterator[Point]:
    for scenario in SCENARIOS:
        names = runnable_policies(make_scenario(scenario))
        policies = {name: lab.networks.policy(name, scenario) for name in names}
        runs = by_policy(lab.trials(scenario, 0.25).run(policies))
        order = sorted(runs, key=lambda name: runs[name]["mean_jct"].mean())
        for name in order:
            best = (order[0], runs[order[0]])
            yield relative((scenario, "", name), runs[name], best, as_ratio=True)


def published(lab: Lab) -> Iterator[Point]:
    table = pollux.beside_published(lab.data / pollux.FOLDER)
    for (name, load), rows in table.groupby(["policy", "load"], sort=False):
        ours, theirs, x = (
            samples(rows["mean_jct"]),
            samples(rows["published"]),
            f"{name}, load {load}",
        )
        yield mean(("Mean JCT", "published", x), theirs, "value")
        yield mean(("Mean JCT", "ours", x), ours, "value")
    for (name, load), rows in table.groupby(["policy", "load"], sort=False):
        ours, theirs = samples(rows["mean_jct"]), ("published", samples(rows["published"]))
        yield relative(
            ("Paired by workload", "ours", f"{name}, load {load}"), ours, theirs, "value"
        )


def throughput(lab: Lab) -> Iterator[Point]:
    for name in ("srtf", "optimus", "dars"):
        for batch in (4**n for n in range(9) if 4**n <= 4 * lab.replicas):
            run = Comparison("pollux", [name], replicas=batch, seed=lab.seed, job_replicas=1)
            _, *timed = (run.run() for _ in range(1 + _TIMINGS))
            rates = (each.replicas["decisions"].sum() / each.run["run_seconds"] for each in timed)
            yield mean(("", name, batch), samples(rates), "value", 1e3)


FIGURES = {
    "methods": Figure(
        "Every method on each scenario that it can run",
        methods,
        Chart(dict.fromkeys(SCENARIOS, Panel("", "mean JCT over the best's", "dots", "y", 1)), 3),
        "Heuristics are tuned for each scenario. Bars are paired 95% intervals over replicas.",
    ),
    "pollux_published": Figure(
        "Against the Pollux authors' published simulations",
        published,
        Chart(
            {
                "Mean JCT": Panel("", "mean JCT (s)", "dots"),
                "Paired by workload": Panel("", "ours against theirs (%)", "dots", level=0),
            }
        ),
        "Their results are from Qiao et al., OSDI 2021. Bars are 95% intervals over workloads.",
        _POLLUX,
    ),
    "throughput": Figure(
        "Throughput against batch size",
        throughput,
        Chart(
            {"": Panel("replicas of pollux", "decisions a second (thousands)", log="x", level=0)}
        ),
        "On all cores or devices, without compiling. Bars are 95% intervals over three timings.",
        is_timed=True,
    ),
}
