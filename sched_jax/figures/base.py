"""What a figure is, what it is given, and the rows of its table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

import pandas as pd

from ..report.stats import against, summarise
from ..studies.trials import Trials
from .networks import Shipped

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Picture

Point = dict[str, Any]


@dataclass(frozen=True)
class Lab:
    replicas: int
    seed: int
    networks: Shipped = field(default_factory=Shipped)
    data: Path = Path()

    def trials(self, scenario: str, share: float = 1) -> Trials:
        """`share` of the replicas: more where they cost little, fewer where they cost much."""
        return Trials(scenario, max(round(share * self.replicas), 2), self.seed)


@dataclass(frozen=True)
class Outside:
    """Data that does not ship."""

    pattern: str  # of its files, inside `data=`
    origin: str
    also_reads: tuple[str, ...] = ()  # patterns of further files that the figure depends on


@dataclass(frozen=True)
class Figure:
    title: str
    compute: Callable[[Lab], Iterable[Point]]
    draw: Callable[[pd.DataFrame], "Picture"]
    note: str = "Bars are 95% intervals over replicas."
    needs: Outside | None = None
    reads_a_log: bool = False  # of training, unless the budget retrains
    is_timed: bool = False


def samples(values: Any) -> pd.DataFrame:
    """Any numbers as the replicas of a metric, `value`."""
    return pd.DataFrame({"value": list(values)}).rename_axis("replica").reset_index()


def interval(rows: pd.DataFrame, metric: str, unit: float = 1) -> tuple[float, float, float]:
    row = summarise(rows[["replica", metric]].assign(policy="")).iloc[0]
    return row["mean"] / unit, row["ci_low"] / unit, row["ci_high"] / unit


def exact(panel: str, series: str, x: object, y: SupportsFloat) -> Point:
    return {"panel": panel, "series": series, "x": x, "y": float(y)}


def mean(
    at: tuple[str, str, object],
    rows: pd.DataFrame,
    metric: str = "mean_jct",
    unit: float = 1,
    versus: tuple[str, pd.DataFrame] | None = None,
) -> Point:
    """`at` is the panel, series and x. `versus` adds the paired change from the named rows."""
    middle, low, high = interval(rows, metric, unit)
    point = exact(*at, middle) | {"low": low, "high": high, "samples": len(rows)}
    if versus is None:
        return point
    paired = against(versus[1][["replica", metric]], rows[["replica", metric]], metric)
    return point | {"versus": versus[0], **paired[["change", "change_low", "change_high"]]}


def relative(
    at: tuple[str, str, object],
    rows: pd.DataFrame,
    versus: tuple[str, pd.DataFrame],
    metric: str = "mean_jct",
    *,
    as_ratio: bool = False,
) -> Point:
    """The paired change is the point: in per cent, or as a ratio."""
    point = mean(at, rows, metric, versus=versus)
    changes = {"y": point["change"], "low": point["change_low"], "high": point["change_high"]}
    return point | {key: 1 + value if as_ratio else 100 * value for key, value in changes.items()}


def plain(label: str) -> str:
    """Without Markdown's marks."""
    return label.replace("`", "")
