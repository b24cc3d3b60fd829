"""Tables from a run's jobs: by tenant, and against the waits that a log recorded."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from .stats import summarise
from .table import look_of, with_interval

REAL = "real (the log)"
_MOST_TENANTS = 12  # that are shown, by their GPU time
_CLOSE = 0.1  # of the real wait, or a minute if that is more


class Breakdown(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def jct_of(jobs: pd.DataFrame) -> pd.Series:
    """Gives each job's JCT as the metrics count it: a killed job must still run in full."""
    return jobs["end_time"] - jobs["submit_time"] + jobs.get("killed", 0) * jobs["duration"]


def by_tenant(jobs: pd.DataFrame) -> pd.DataFrame:
    """Gives each tenant's mean wait and JCT, and its share of the GPU time, in each replica."""
    jobs = jobs.assign(jct=jct_of(jobs))
    groups = jobs.groupby(["policy", "replica", "tenant"], observed=True, sort=False)
    table = groups.agg(
        jobs=("jct", "size"),
        mean_wait=("wait", "mean"),
        mean_jct=("jct", "mean"),
        gpu_share=("gpu_time", "sum"),
    )
    table["gpu_share"] /= table.groupby(["policy", "replica"], observed=True)[
        "gpu_share"
    ].transform("sum")
    return table.reset_index().astype({"policy": str, "tenant": str})


def _tenants(jobs: pd.DataFrame) -> Breakdown:
    table, metrics = by_tenant(jobs), ["mean_wait", "mean_jct", "gpu_share"]
    largest = table.groupby("tenant")["gpu_share"].sum().nlargest(_MOST_TENANTS).index
    rows = []
    for tenant in sorted(largest):
        own = table.loc[table["tenant"] == tenant, ["policy", "replica", *metrics]]
        for policy, means in summarise(own).groupby("policy", sort=False):
            cells = (with_interval(row, look_of(row["metric"])[1]) for _, row in means.iterrows())
            rows.append([tenant, policy, *cells])
    some = f", the {_MOST_TENANTS} largest" * (table["tenant"].nunique() > _MOST_TENANTS)
    return Breakdown(
        f"By tenant{some}", ["tenant", "policy", *(look_of(m)[0] for m in metrics)], rows
    )


def waits(jobs: pd.DataFrame) -> pd.DataFrame:
    """Gives the waits to first start in the trace itself: the log's, and then each policy's."""
    jobs = jobs[(jobs["replica"] == 0) & jobs["real_wait"].notna()]
    policies = {str(name): rows for name, rows in jobs.groupby("policy", observed=True, sort=False)}
    columns = {
        name: (rows["start_time"] - rows["submit_time"]).to_numpy()
        for name, rows in policies.items()
    }
    first = next(iter(policies.values()))
    table = pd.DataFrame({REAL: first["real_wait"].to_numpy()} | columns)
    return table.set_index(first["num_gpus"].to_numpy())


def _real_waits(jobs: pd.DataFrame) -> Breakdown:
    table, show = waits(jobs), look_of("mean_wait")[1]
    is_small, real = table.index <= pd.Series(table.index).median(), table[REAL]
    parts = {
        f"mean, up to {table.index[is_small].max():g} GPUs": is_small,
        "mean, larger": ~is_small,
    }
    parts = parts if not is_small.all() else {}
    rows = []
    for name, own in table.items():
        numbers = [
            own.mean(),
            own.median(),
            own.quantile(0.9),
            *(own[at].mean() for at in parts.values()),
        ]
        is_close = (own - real).abs() <= (_CLOSE * real).clip(lower=60)
        rows.append(
            [str(name), *map(show, numbers), "" if name == REAL else f"{is_close.mean():.0%}"]
        )
    header = ["", "mean", "median", "p90", *parts, "within 10% or a minute"]
    return Breakdown(
        f"Real and replayed waits (s) to the start of {len(table):,} jobs", header, rows
    )


def has_breakdowns(run: Mapping[str, Any]) -> bool:
    return bool(run["workload"].keys() & {"tenants", "real_waits"})


def breakdowns(jobs: pd.DataFrame) -> Iterator[Breakdown]:
    if "real_wait" in jobs:
        yield _real_waits(jobs)
    if "tenant" in jobs:
        yield _tenants(jobs)
