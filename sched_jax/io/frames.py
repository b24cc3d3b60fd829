"""Makes a table of a data frame, so that it is checked as a CSV file is."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError
from ..workload.jobs import MAX_JOBS
from .table import Table


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Turns an index that has a name, such as `job_id`, back into a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def frame_table(path: Path, frame: pd.DataFrame, layout: str, names: Sequence[str]) -> Table:
    """Keeps the columns to which `names` gives a name. Numbers and times keep their types.

    Errors name a row by its label if the labels are whole numbers, or else by its position.
    """
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path}: column {name} appears twice")
    if len(frame) > MAX_JOBS:
        raise InputError(f"{path}: more than the limit of {MAX_JOBS:,} rows")
    if frame.empty:
        raise InputError(f"{path}: has columns but no rows")
    has_numbers = frame.index.dtype.kind in "iu" and frame.index.is_unique
    rows = np.asarray(frame.index) if has_numbers else np.arange(len(frame))
    columns = {
        name: _typed_or_text(frame.iloc[:, at].reset_index(drop=True))
        for at, name in enumerate(names)
        if name
    }
    return Table(path, layout, columns, rows, ",", "row")


def _typed_or_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iufMm":
        return column
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object)
        match pd.api.types.infer_dtype(column.dropna()):
            case "integer":
                return _typed_integers(column)
            case "floating" | "mixed-integer-float" | "decimal":
                return column.where(column.notna(), np.nan).astype(float)
            case "datetime" | "datetime64" | "date":
                return pd.to_datetime(column, utc=True, errors="coerce")
            case "timedelta" | "timedelta64":
                return pd.to_timedelta(column)
            case "bytes":
                column = column.str.decode("utf-8", "replace")
    return _text(column)


def _typed_integers(column: pd.Series) -> pd.Series:
    return column.astype("Int64") if column.dropna().abs().max() < 2**63 else _text(column)


def _text(column: pd.Series) -> pd.Series:
    return column.astype(str).where(column.notna(), "").str.strip()
