"""Draws a table of points, with the columns `panel`, `series`, `x`, `y`, `low` and `high`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from .plots import new_figure, short, styles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_TICKS, _MOST_MARKERS = 8, 16
_INCHES_A_ROW = 0.17  # of dots


@dataclass(frozen=True)
class Panel:
    """One plot of a chart. The kind `dots` lists each `x` down the side, with `y` across."""

    x: str
    y: str
    kind: Literal["lines", "dots"] = "lines"
    log: str = ""  # the letters of the logarithmic axes
    level: float | None = None  # a value of `y` to rule


@dataclass(frozen=True)
class Chart:
    panels: dict[str, Panel]
    columns: int = 2

    def __call__(self, table: pd.DataFrame) -> "Figure":
        parts = {name: table[table["panel"] == name] for name in self.panels}
        listed = max(
            len(rows) + 2 * rows["x"].nunique() * (rows["series"].nunique() > 1)
            for name, rows in parts.items()
        ) * any(panel.kind == "dots" for panel in self.panels.values())
        columns = min(self.columns, len(parts))
        down = -(-len(parts) // columns)
        figure = new_figure(max(4.7 * columns, 7), down * max(3.2, _INCHES_A_ROW * listed + 1) + 1)
        style = dict(zip(table["series"].unique(), styles(), strict=False))
        handles: dict[str, Any] = {}
        for position, (name, panel) in enumerate(self.panels.items(), 1):
            axes = figure.add_subplot(down, columns, position)
            handles |= (_dots if panel.kind == "dots" else _lines)(axes, panel, parts[name], style)
            axes.set_title(name, fontsize="medium")
            axes.grid(alpha=0.3)
        if handles := {name: handle for name, handle in handles.items() if name}:
            place: dict[str, Any] = {
                "loc": "outside lower center",
                "ncols": min(len(handles), 1 + columns),
            }
            figure.legend(handles.values(), map(short, handles), handlelength=3, **place)
        return figure


def _errors(rows: pd.DataFrame, value: str, low: str, high: str) -> np.ndarray | None:
    if low not in rows or rows[low].isna().all():
        return None
    return np.asarray(np.abs(np.nan_to_num([rows[value] - rows[low], rows[high] - rows[value]])))


def _logarithmic(axes: "Axes", which: Literal["x", "y"]) -> None:
    from matplotlib.ticker import LogLocator

    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    decades = np.ptp(np.log10(axis.get_view_interval()))
    steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 0.9 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_ticks([], minor=True)


def _lines(axes: "Axes", panel: Panel, rows: pd.DataFrame, style: Any) -> dict[str, Any]:
    rows, handles = rows.astype({"x": float}), {}
    for name, own in rows.groupby("series", sort=False):
        errors = (_errors(own, "y", "low", "high"), _errors(own, "x", "x_low", "x_high"))
        look = style[name] | {"markersize": 5, "markevery": -(-len(own) // _MOST_MARKERS)}
        handles[str(name)] = axes.errorbar(own["x"], own["y"], *errors, capsize=3, **look)
    if "x" in panel.log:
        _logarithmic(axes, "x")
    if "y" in panel.log:
        _logarithmic(axes, "y")
    if (
        len(values := np.unique(rows["x"])) <= _MOST_TICKS
        and _errors(rows, "x", "x_low", "x_high") is None
    ):
        axes.set_xticks(values, [f"{value:,.10g}" for value in values])
    if panel.level is not None:
        axes.axhline(panel.level, color="0.4", linewidth=0.8)
    axes.set(xlabel=panel.x, ylabel=panel.y)
    return handles


def _dots(axes: "Axes", panel: Panel, rows: pd.DataFrame, style: Any) -> dict[str, Any]:
    names, series, handles = list(rows["x"].unique()), rows.groupby("series", sort=False), {}
    for at, (name, own) in enumerate(series):
        down = own["x"].map(names.index) + 0.6 * ((at + 0.5) / len(series) - 0.5)
        look = style[name] | {"linestyle": "none", "markersize": 5}
        errors = _errors(own, "y", "low", "high")
        handles[str(name)] = axes.errorbar(own["y"], down, xerr=errors, capsize=2, **look)
    axes.set_yticks(range(len(names)), [short(str(name)) for name in names], fontsize="small")
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=panel.y, ylabel=panel.x)
    if panel.level is not None:
        axes.axvline(panel.level, color="0.4", linewidth=0.8)
    if "y" in panel.log:
        _logarithmic(axes, "x")
    return handles
