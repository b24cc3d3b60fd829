"""The table of results, for a terminal."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..errors import printable
from .stats import BOUND, GAP, MEMBER, summarise


def _number(value: float) -> str:
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 4)}f}"


def _scaled(unit: float) -> Callable[[float], str]:
    return lambda value: _number(value / unit)


METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "mean_jct": ("mean JCT (s)", _number),
    "p99_jct": ("p99 JCT (s)", _number),
    "mean_wait": ("wait (s)", _number),
    "makespan": ("makespan (s)", _number),
    "gpu_utilization": ("GPU use (%)", _scaled(0.01)),
    "restarts": ("restarts/job", _number),
    "utility": ("utility", _number),
    "cross_rack_bytes": ("cross-rack TB", _scaled(1e12)),
    "cross_block_bytes": ("cross-block TB", _scaled(1e12)),
    **{f"cross_level_{n}_bytes": (f"cross-level-{n} TB", _scaled(1e12)) for n in range(3, 9)},
    "over_limit": ("over limit (%)", _scaled(0.01)),
    "deadline_misses": ("deadlines missed (%)", _scaled(0.01)),
    "jain_index": ("Jain's index", _number),
    "lost_gpu_time": ("lost GPU-hours", _scaled(3600)),
    "job_failures": ("job failures", _number),
    "peak_allocation": ("most GPUs allocated (%)", _scaled(0.01)),
    "gpu_fragments": ("GPUs in fragments (%)", _scaled(0.01)),
    "energy_kwh": ("energy (kWh)", _number),
    "gpu_share": ("GPU time (%)", _scaled(0.01)),
}
_MOST_COLUMNS = 3  # of further metrics in one table
GAP_HEADING = "above the bound (%)"
_GROUPS = (
    ("p99_jct", "mean_wait", "makespan"),
    ("utility", "gpu_utilization", "restarts", "cross_rack_bytes"),
)


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of plain text; nothing in them is read as markup, wrapped or cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="right" if position else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    stream = io.StringIO()
    Console(file=stream, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def with_interval(row: Any, show: Callable[[float], str] = _number) -> str:
    half = row["ci_high"] - row["mean"]
    return show(row["mean"]) + ("" if math.isnan(half) else f" ± {show(half)}")


def look_of(metric: str) -> tuple[str, Callable[[float], str]]:
    """Gives a metric's heading and number format. A user's own metric goes by its name."""
    return METRICS.get(metric, (metric, _number))


def mean_of(replicas: pd.DataFrame, metric: str = "mean_jct") -> str:
    mean = summarise(replicas.filter(["policy", "replica", MEMBER, metric])).iloc[0]
    return with_interval(mean, look_of(metric)[1])


def gap(row: Any) -> str:
    return with_interval(row, lambda share: f"{100 * share:,.1f}")


def change(row: Any) -> str:
    if math.isnan(row["change_low"]):
        return f"{row['change']:+.1%}"
    return f"{row['change']:+.1%} [{row['change_low']:+.1%}, {row['change_high']:+.1%}]"


def title_of(run: Mapping[str, Any]) -> str:
    config, facts = run["config"], run["workload"]
    load = "" if facts["offered_load"] is None else f", offered load {facts['offered_load']:.2f}"
    in_span = facts.get("load_in_span")  # older runs lack it
    if load and in_span is not None:
        load += f" ({in_span:.2f} while jobs arrive)"
    for key, ends in config.get("vary", {}).items():
        load += f", {key} from {' to '.join(f'{end:g}' for end in ends)}"
    replicas = f"{config['replicas']:,} replica{'s' * (config['replicas'] > 1)}"
    return (
        f"{config['trace'] or config['scenario']}: {replicas} of {facts['jobs']:,} jobs on "
        f"{facts['gpus']:,} GPUs{load}, knowledge={config['knowledge']}"
    )


def render(
    run: Mapping[str, Any], summary: pd.DataFrame, paired: pd.DataFrame, more: Sequence[str] = ()
) -> str:
    config = run["config"]
    policies = list(summary["policy"].unique())
    means, changes = (table.set_index(["policy", "metric"]) for table in (summary, paired))

    def cell(policy: str, metric: str) -> str:
        return with_interval(means.loc[policy, metric], look_of(metric)[1])

    header = ["policy", METRICS["mean_jct"][0]]
    rows = [[policy, cell(policy, "mean_jct")] for policy in policies]
    if len(policies) > 1:
        header.append(f"against {policies[0]}, paired")
        for row in rows:
            row.append("" if row[0] == policies[0] else change(changes.loc[row[0], "mean_jct"]))
    notes = list(run["notes"])
    if config.get("bound"):
        header.append(GAP_HEADING)
        for row in rows:
            row.append(gap(means.loc[row[0], GAP]))
        notes.insert(0, f"The lower bound on mean JCT is {cell(policies[0], BOUND)} s.")
    tables = [grid(header, rows)]
    further = tuple(config.get("metrics", ()))
    groups = (further[at : at + _MOST_COLUMNS] for at in range(0, len(further), _MOST_COLUMNS))
    for metrics in (*_GROUPS, *groups):
        rows = [[policy, *(cell(policy, metric) for metric in metrics)] for policy in policies]
        tables.append(grid(["policy", *(look_of(metric)[0] for metric in metrics)], rows))

    footer = "Means over replicas, with 95% intervals."
    if config["replicas"] == 1:
        footer = "One replica gives no intervals; set replicas=N for them."
    elif config["trace"] and not config["resample"]:
        footer = "Every replica is the same trace, so the intervals say nothing about other jobs."
    if len(policies) < len(config["policies"]):
        footer += " Where a row pools several trainings, they include the chance in training."
    timing = f"Compiled in {run['compile_seconds']:.1f} s, ran in {run['run_seconds']:.1f} s."
    ending = "\n".join(map(printable, [*notes, footer, timing]))
    return "\n\n".join([printable(title_of(run)), *tables, *more, ending])
