"""Delimited tables, with errors that name the file, line and column."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..workload.jobs import MAX_JOBS
from . import cells
from .text import read_text

_DELIMITERS = ",;\t| "
_HEADER_WITHIN_LINES = 200


@dataclass(frozen=True)
class Table:
    path: Path
    layout: str  # which of the layouts that were looked for
    columns: dict[str, list[str]]
    lines: np.ndarray  # in the file, of each row
    delimiter: str

    def text(self, column: str) -> pd.Series:
        """A column that the file lacks reads as empty cells."""
        return pd.Series(self.columns.get(column, [""] * len(self.lines)), dtype=str)

    def reject(self, bad: Any, column: str, reason: str) -> None:
        rows = np.flatnonzero(bad)
        if len(rows):
            value = self.text(column)[rows[0]]
            more = f" ({len(rows) - 1:,} more rows too)" if len(rows) > 1 else ""
            raise InputError(
                f"{self.path}, line {self.lines[rows[0]]}: {column} {reason}, "
                f"but is {repr(value[:60]) if value else 'empty'}{more}"
            )

    def numbers(
        self,
        column: str,
        *,
        low: float = 0,
        high: float = 1e15,
        whole: bool = False,
        optional: bool = False,
        clock: bool = False,
    ) -> np.ndarray:
        """Empty cells of an `optional` column give NaN. `clock` also takes `1-02:03:04`."""
        if optional and column not in self.columns:
            return np.full(len(self.lines), np.nan)
        text = self.text(column)
        if self._decimal_mark is None:
            self.reject(
                cells.ambiguous_numbers(text, self.delimiter),
                column,
                "must be written without thousands separators, and decimals with a point and "
                "not three digits; this one reads two ways",
            )
        values = cells.numbers(text, self._decimal_mark or ".")
        if clock:
            values = np.where(np.isnan(values), cells.clock_times(text), values)
        self.reject(np.isnan(values) & ((text != "") | (not optional)), column, "must be a number")
        self.reject(values < 0, column, "must not be negative")
        self.reject((values < low) | (values > high), column, f"must be from {low:g} to {high:g}")
        if whole:
            self.reject(values % 1 > 0, column, "must be a whole number")
        return values

    def instants(self, column: str) -> np.ndarray:
        """Seconds, from a column of numbers or of dates."""
        text = self.text(column)
        if not cells.are_dates(text):
            return self.numbers(column, clock=True)
        readings = cells.dates(text)
        self.reject(np.isnan(readings[0]), column, "must be a date such as 2024-01-31 08:00:00")
        for other in readings[1:]:
            if not np.isnan(other).any():
                reason = "must be written year first (2024-01-31) if day and month can be swapped"
                self.reject(other != readings[0], column, reason)
        return readings[0]

    @cached_property
    def _decimal_mark(self) -> str | None:
        return cells.decimal_mark([self.text(column) for column in self.columns])


def _normal(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("GPUs", "Gpus"))
    return re.sub(r"[\W_]+", "_", words).strip("_").lower()


def _reader(lines: Any, delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=delimiter != " ")


def _find_header(
    path: Path, lines: list[str], layouts: Mapping[str, Sequence[str]]
) -> tuple[int, str, str, list[str]]:
    """The line, delimiter and layout with the fewest columns missing, and the column names."""
    closest: tuple[float, int, str, list[str]] = (0, 0, next(iter(layouts)), [])
    for (number, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        try:
            names = [_normal(name) for name in next(_reader([line.strip("\r\n")], delimiter), [])]
        except csv.Error:
            continue
        for layout, required in layouts.items():
            share = sum(column in names for column in required) / len(required)
            if share == 1:
                return number, delimiter, layout, names
            if share > closest[0]:
                closest = (share, number, layout, names)
    share, number, layout, names = closest
    if share < 0.5:
        known = "; or ".join(",".join(required) for required in layouts.values())
        raise InputError(f"{path}: no header line with the columns {known}")
    missing = ", ".join(column for column in layouts[layout] if column not in names)
    raise InputError(
        f"{path}, line {number + 1}: missing column {missing} "
        f"(a {layout} table has {', '.join(layouts[layout])})"
    )


def _rows(
    path: Path, reader: Any, header_line: int, names: list[str]
) -> Iterator[tuple[int, list[str]]]:
    named = max(i for i, name in enumerate(names) if name) + 1
    line = header_line + 1
    try:
        for raw in reader:
            row = [cell.strip() for cell in raw]
            is_comment = bool(row) and row[0].startswith(("#", "```")) and not any(row[named - 1 :])
            if any(row) and not is_comment and not _repeats(row, names):
                if len(row) < named or any(row[len(names) :]):
                    raise InputError(
                        f"{path}, line {line}: {len(row)} values under {len(names)} columns"
                    )
                yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: broken quoting ({error})") from error


def _repeats(row: list[str], names: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    return not row[-1][:1].isdigit() and all(
        _normal(cell) == name for cell, name in zip(row, names, strict=False)
    )


def read_table(path: Path, layouts: Mapping[str, Sequence[str]]) -> Table:
    """Reads the table under the first line that has all the columns of one of `layouts`."""
    stream = io.StringIO(read_text(path), newline=None)
    head = list(itertools.islice(stream, _HEADER_WITHIN_LINES))
    number, delimiter, layout, names = _find_header(path, head, layouts)
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path}, line {number + 1}: column {name} appears twice")
    reader = _reader(itertools.chain(head[number + 1 :], stream), delimiter)
    columns: dict[str, list[str]] = {name: [] for name in names if name}
    targets = [(names.index(name), values) for name, values in columns.items()]
    lines = []
    for line, row in _rows(path, reader, number + 1, names):
        lines.append(line)
        for position, values in targets:
            values.append(row[position])
        if len(lines) > MAX_JOBS:
            raise InputError(f"{path}: more than the limit of {MAX_JOBS:,} rows")
    if not lines:
        raise InputError(f"{path}: the file has a header but no rows")
    return Table(path, layout, columns, np.array(lines), delimiter)
