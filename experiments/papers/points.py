"""The rows of a figure's table. Each is placed by `at`: its panel, its series and its x."""

from typing import Any, SupportsFloat

import pandas as pd

from sched_jax.report.stats import against, summarise

Point = dict[str, Any]
At = tuple[str, str, object]
Baseline = tuple[str, pd.DataFrame]  # its name and its replicas


def samples(values: Any) -> pd.DataFrame:
    """Presents any numbers as the replicas of a metric named `value`."""
    return pd.DataFrame({"value": list(values)}).rename_axis("replica").reset_index()


def exact(at: At, y: SupportsFloat) -> Point:
    return {"panel": at[0], "series": at[1], "x": at[2], "y": float(y)}


def mean(
    at: At, rows: pd.DataFrame, metric: str, unit: float = 1, versus: Baseline | None = None
) -> Point:
    """Gives a metric's mean and 95% interval. `versus` adds the paired change from a baseline."""
    rows = rows[["replica", metric]]
    found = summarise(rows.assign(policy="")).iloc[0][["mean", "ci_low", "ci_high"]] / unit
    point = exact(at, found["mean"])
    point |= {"low": found["ci_low"], "high": found["ci_high"], "samples": len(rows)}
    if versus is None:
        return point
    paired = against(versus[1][["replica", metric]], rows, metric)
    return point | {"versus": versus[0], **paired[["change", "change_low", "change_high"]]}


def relative(
    at: At, rows: pd.DataFrame, versus: Baseline, metric: str = "mean_jct", *, ratio: bool = False
) -> Point:
    """Gives the paired change from a baseline, in per cent or as a ratio."""
    point = mean(at, rows, metric, versus=versus)
    changes = {"y": point["change"], "low": point["change_low"], "high": point["change_high"]}
    return point | {key: 1 + value if ratio else 100 * value for key, value in changes.items()}
