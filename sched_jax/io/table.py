"""Delimited tables, with errors that name the file, line and column."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..workload.jobs import MAX_JOBS
from . import cells
from .text import lines_of, read_text

_DELIMITERS = ",;\t| "
HEADER_WITHIN_LINES = 200
_TITLE_LINES = 8  # above a table without a header
_ROWS_A_CHUNK = 65_536
_NO_VALUE = ["", "-", "Unknown", "None", "INVALID", "N/A", "#N/A", "NA", "NaT", "NaN", "NULL"]
_NO_VALUE += [word.lower() for word in _NO_VALUE]


@dataclass(frozen=True)
class Table:
    """Columns of text or, from a data frame, also of numbers and times."""

    path: Path
    layout: str  # which of the layouts that were looked for
    columns: dict[str, pd.Series]
    lines: np.ndarray  # in the file, of each row
    delimiter: str
    row_name: str = "line"  # what `lines` counts

    def text(self, column: str) -> pd.Series:
        """Gives a column as text. One that the file lacks reads as empty cells."""
        found = self.columns.get(column)
        if found is None:
            return pd.Series("", range(len(self.lines)), dtype=str)
        return cells.spelled(found) if self.is_typed(column) else found

    def is_typed(self, column: str) -> bool:
        return self._kind(column) in "iufMm"

    def _kind(self, column: str) -> str:
        return str(self.columns[column].dtype.kind) if column in self.columns else "O"

    def is_missing(self, column: str) -> np.ndarray:
        """Finds the cells that are empty, or hold a word such as `Unknown`."""
        if self.is_typed(column):
            return np.asarray(self.columns[column].isna())
        return np.asarray(self.text(column).isin(_NO_VALUE))

    def has_dates(self, column: str) -> bool:
        if self.is_typed(column):
            return self._kind(column) == "M"
        return cells.are_dates(self.text(column)[~self.is_missing(column)])

    def with_text(self, column: str, text: pd.Series) -> "Table":
        return dataclasses.replace(self, columns=self.columns | {column: text})

    def where(self, rows: np.ndarray) -> "Table":
        columns = {name: text[rows].reset_index(drop=True) for name, text in self.columns.items()}
        return dataclasses.replace(self, columns=columns, lines=self.lines[rows])

    def reject(self, bad: Any, column: str, reason: str) -> None:
        rows = np.flatnonzero(bad)
        if len(rows):
            value = self.text(column)[rows[0]]
            more = f" ({len(rows) - 1:,} more rows too)" if len(rows) > 1 else ""
            raise InputError(
                f"{self.path}, {self.row_name} {self.lines[rows[0]]}: {column} {reason}, "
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
        unit: float = 1,
    ) -> np.ndarray:
        """Reads a column of numbers, and refuses any that is out of range.

        Empty cells of an `optional` column give NaN. With `clock`, `1-02:03:04` is read as
        seconds. Plain numbers are multiplied by `unit`.
        """
        if optional and column not in self.columns:
            return np.full(len(self.lines), np.nan)
        values = self.parsed(column, clock=clock, unit=unit)
        if (unread := np.isnan(values)).any():
            is_wrong = unread & ~self.is_missing(column) if optional else unread
            self.reject(is_wrong, column, "must be a number")
        self.reject((values < 0) & (low >= 0), column, "must not be negative")
        self.reject((values < low) | (values > high), column, f"must be from {low:g} to {high:g}")
        if whole:
            self.reject(values % 1 > 0, column, "must be a whole number")
        return np.asarray(values)

    def parsed(self, column: str, *, clock: bool = False, unit: float = 1) -> np.ndarray:
        """Reads a column's numbers without checking their range. Any other cell gives NaN."""
        if self._kind(column) == "m" and clock:
            return cells.floats(self.columns[column].dt.total_seconds())
        if self._kind(column) in "iuf":
            return np.asarray(cells.floats(self.columns[column]) * unit)
        text = self.text(column)
        if self._decimal_mark is None:
            self.reject(
                cells.ambiguous_numbers(text, self.delimiter),
                column,
                "must be written without thousands separators, and decimals with a point and "
                "not three digits; this one reads two ways",
            )
        values: np.ndarray = cells.numbers(text, self._decimal_mark or ".") * unit
        return np.where(np.isnan(values), cells.clock_times(text), values) if clock else values

    def instants(self, column: str, *, optional: bool = False, unit: float = 1) -> np.ndarray:
        """Reads a column of numbers or of dates as seconds."""
        if not self.has_dates(column):
            return self.numbers(column, optional=optional, clock=True, unit=unit)
        if self.is_typed(column):
            readings = [cells.since_1970(pd.to_datetime(self.columns[column], utc=True))]
        else:
            readings = cells.dates(self.text(column))
        is_needed = ~(self.is_missing(column) & optional)
        reason = "must be a date such as 2024-01-31 08:00:00"
        self.reject(np.isnan(readings[0]) & is_needed, column, reason)
        for other in readings[1:]:
            if not np.isnan(other[is_needed]).any():
                reason = "must be written year first (2024-01-31) if day and month can be swapped"
                self.reject((other != readings[0]) & is_needed, column, reason)
        return readings[0]

    @cached_property
    def _decimal_mark(self) -> str | None:
        return cells.decimal_mark([self.text(c) for c in self.columns if not self.is_typed(c)])


def normal(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("GPUs", "Gpus"))
    return re.sub(r"[\W_]+", "_", words).strip("_").lower()


def _reader(lines: Any, delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=delimiter != " ")


def _readings(line: str) -> Iterator[tuple[str, list[str]]]:
    """Splits a line at each delimiter in turn."""
    for delimiter in _DELIMITERS:
        try:
            text = " ".join(line.split()) if delimiter == " " else line.strip("\n")
            yield delimiter, [cell.strip() for cell in next(_reader([text], delimiter), [])]
        except csv.Error:
            continue


def closest_layout(
    path: Path,
    lines: Iterable[Iterable[tuple[str, list[str]]]],
    layouts: Mapping[str, Sequence[str]],
    advice: str = "",
    has_lines: bool = True,
) -> tuple[int, str, str, list[str]]:
    """Finds the first line that has all the columns of a layout, or says which are missing.

    Gives the line's index, its delimiter, the layout and the names of the line's columns.
    """
    closest: tuple[float, int, str, list[str]] = (0, 0, next(iter(layouts)), [])
    for number, readings in enumerate(lines):
        for (delimiter, names), (layout, required) in itertools.product(readings, layouts.items()):
            share = sum(column in names for column in required) / len(required)
            if share == 1:
                return number, delimiter, layout, names
            if share > closest[0]:
                closest = (share, number, layout, names)
    share, number, layout, names = closest
    advice = advice and f". {advice}"
    if share < 0.5:
        wanted = ",".join(next(iter(layouts.values())))
        others = ", or those of another known format" if len(layouts) > 1 else ""
        lacks = "no header line with" if has_lines else "does not have"
        raise InputError(f"{path}: {lacks} the columns {wanted}{others}{advice}")
    missing = ", ".join(column for column in layouts[layout] if column not in names)
    where = f"{path}, line {number + 1}" if has_lines else path
    raise InputError(
        f"{where}: missing column {missing} "
        f"(the {layout} format has {', '.join(layouts[layout])}){advice}"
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
                if header_line + reader.line_num > line and _swallows_a_row(row, reader, named):
                    raise csv.Error("a quoted cell holds the rows below it")
                yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: broken quoting ({error})") from error


def _swallows_a_row(row: list[str], reader: Any, width: int) -> bool:
    """Whether two stray quotes have made one valid cell of the rows between them."""
    lines = (line for cell in row for line in cell.split("\n")[1:])
    split = (line.split(reader.dialect.delimiter) for line in lines)
    return any(len(row) == width and sum(c[:1].isdigit() for c in row) >= 3 for row in split)


def _repeats(row: list[str], names: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    return not row[-1][:1].isdigit() and all(
        normal(cell) == name for cell, name in zip(row, names, strict=False)
    )


def gathered(
    path: Path,
    layout: str,
    names: Sequence[str],
    rows: Iterator[tuple[int, list[str]]],
    delimiter: str,
) -> Table:
    """Keeps the columns that have a name, a chunk at a time so that memory stays small."""
    chunks: dict[int, list[pd.Series]] = {at: [] for at, name in enumerate(names) if name}
    lines: list[int] = []
    while chunk := list(itertools.islice(rows, _ROWS_A_CHUNK)):
        lines += [line for line, _ in chunk]
        if len(lines) > MAX_JOBS:
            raise InputError(f"{path}: more than the limit of {MAX_JOBS:,} rows")
        for at, parts in chunks.items():
            parts.append(pd.Series([row[at].strip() for _, row in chunk], dtype=str))
    if not lines:
        raise InputError(f"{path}: the file has a header but no rows")
    columns = {names[at]: pd.concat(parts, ignore_index=True) for at, parts in chunks.items()}
    return Table(path, layout, columns, np.array(lines), delimiter)


def _below(
    path: Path, lines: Iterable[str], first: int, layout: str, names: list[str], delimiter: str
) -> Table:
    if delimiter == " ":
        lines = (line.replace("\t", " ") for line in lines)
    rows = _rows(path, _reader(lines, delimiter), first, names)
    return gathered(path, layout, names, rows, delimiter)


def _as_names(lines: Iterable[str]) -> Iterator[list[tuple[str, list[str]]]]:
    for line in lines:
        yield [(delimiter, [normal(cell) for cell in row]) for delimiter, row in _readings(line)]


def has_header(text: str, layouts: Mapping[str, Sequence[str]]) -> bool:
    """Tells whether a line near the top has all the columns of one of `layouts`."""
    readings = itertools.chain(*_as_names(itertools.islice(lines_of(text), _TITLE_LINES)))
    return any(set(names) >= set(wanted) for _, names in readings for wanted in layouts.values())


def read_table(path: Path, layouts: Mapping[str, Sequence[str]]) -> Table:
    return parse_table(path, read_text(path), layouts)


def parse_table(
    path: Path,
    text: str,
    layouts: Mapping[str, Sequence[str]],
    fields: Sequence[str] = (),
    advice: str = "",
) -> Table:
    """Reads the table under the first line that has all the columns of one of `layouts`.

    `fields` stands in for that line, in a file that has none.
    """
    if fields:
        names = [normal(name) for name in fields]
        layout = closest_layout(path, [[("", names)]], layouts, advice)[2]
        table = positional_table(path, text, names, lambda row: True)
        if table is None:
            raise InputError(f"{path}: no line has the {len(names)} values that read.fields names")
        return dataclasses.replace(table, layout=layout)
    lines = lines_of(text)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    number, delimiter, layout, names = closest_layout(path, _as_names(head), layouts, advice)
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path}, line {number + 1}: column {name} appears twice")
    below = itertools.chain(head[number + 1 :], lines)
    return _below(path, below, number + 1, layout, names, delimiter)


def _is_like_a_row(line: str, delimiter: str, width: int) -> bool:
    row = dict(_readings(line)).get(delimiter, line.split(delimiter))
    numbers = sum(cell[:1].isdigit() for cell in row)
    if delimiter != " " and 2 * sum(map(bool, row)) > width:  # it has most of a row's cells
        return numbers >= (1 if len(row) >= width else 2)
    return numbers >= min(width // 2, 3)


def positional_table(
    path: Path,
    text: str,
    names: Sequence[str],
    fits: Callable[[list[str]], bool],
    comment: str = "#",
    may_have_more: bool = False,
) -> Table | None:
    """Reads a table from the first row that `fits`. Gives None if no row near the top does.

    With `may_have_more`, rows that are split at spaces may go on after the named columns.
    """
    lines = ("\n" if line.lstrip().startswith(comment) else line for line in lines_of(text))
    titles: list[tuple[int, str]] = []
    for number, line in enumerate(lines):
        if not line.strip():
            continue
        for delimiter, row in _readings(line):
            is_trimmed = may_have_more and delimiter in " \t"
            has_more = any(row[len(names) :]) and not is_trimmed
            if len(row) >= len(names) and not has_more and fits(row[: len(names)]):
                for at, title in titles:  # a damaged first row must not pass for a title
                    if _is_like_a_row(title, delimiter, len(names)):
                        raise InputError(f"{path}, line {at + 1}: is not a row like those below it")
                below: Iterator[str] = itertools.chain([line], lines)
                if is_trimmed and any(row[len(names) :]):
                    below = (delimiter.join(each.split()[: len(names)]) for each in below)
                return _below(path, below, number, "", list(names), delimiter)
        titles.append((number, line))
        if len(titles) >= _TITLE_LINES:
            break
    return None
