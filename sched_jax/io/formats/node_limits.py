"""The columns of a table that say on which nodes a job may run, and on how many."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..table import Table
from .records import LEVELS, NODE_LIMITS, NODE_TEXT

_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "exclusive", "node"), 1.0)
# A job that is exclusive by `user` or `mcs` shares its nodes with some others.
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "n", "user", "mcs"), 0.0)


def node_limits(table: Table, names: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    """Reads those that `names` has a column for. A cell that cannot be read gets a note."""
    columns: dict[str, Any] = {}
    for key in [key for key in NODE_LIMITS if key in names]:
        text = table.text(names[key]).mask(table.is_missing(names[key]), "")
        if key in (*NODE_TEXT, *LEVELS):
            columns[key] = text.replace("(null)", "").array
            continue
        if key == "exclusive":
            values = text.str.lower().map(_FLAGS)
        else:
            values = pd.to_numeric(text.str.extract(r"^([0-9]{1,9})(?:[.,]0+)?$")[0])
        columns[key] = np.asarray(values, np.float64)
        if (is_odd := np.isnan(columns[key]) & np.asarray(text != "")).any():
            notes.append(
                f"{is_odd.sum():,} cells of {names[key]} cannot be read and are left out, such as "
                f"{text[is_odd].iloc[0][:40]!r} in {table.row_name} {table.lines[is_odd][0]}."
            )
    return columns
