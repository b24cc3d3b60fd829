"""Splits the lines that `sacct` prints into records.

It quotes nothing, so a job's name, folder or command may hold the delimiter or a line break.
The fields that have a known shape show where such a field ends.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...errors import InputError
from .sacct_fields import DATES, ELAPSED, GPUS, IDS, field_name

Split = Callable[[str], list[str]]
Line = tuple[int, str]

_MAX_RECORD_LINES = 1000
_FREE_TEXT = re.compile(
    r"jobname|.*comment|constraints|submitline|workdir|nodelist|flags|extra|licenses|container"
    r"|wckey|std(in|out|err)|field\d+"
)
_SHAPES = {
    name: re.compile(shape)
    for names, shape in [
        (IDS, r"\d+(?:[_.+,][\w.+\[\]%,-]*)?"),
        (DATES, r".*\d:\d\d.*|\d[\dT./-]*\+?|Unknown|None|"),
        ((*ELAPSED, "suspended"), r"[\d:.-]*\+?|INVALID"),
        (("state",), r"[A-Z_]+\+?( by \d+\+?)?|"),
        (("alloctres", "reqtres"), r"([\w/:.-]+=[^,]*(,|$))*"),
    ]
    for name in names
}
_COUNTED = {*IDS, *GPUS, *DATES, *ELAPSED, "suspended"}
_TIMESTAMP = re.compile(r"\s*\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\s*")


def _fits(name: str, cell: str) -> bool:
    return name not in _SHAPES or bool(_SHAPES[name].fullmatch(cell.strip()))


@dataclass(frozen=True)
class RowLayout:
    header: Sequence[str]  # ends with an empty name if each line ends with the delimiter
    delimiter: str
    split: Split

    @cached_property
    def names(self) -> Sequence[str]:
        return self.header[:-1] if self.header[-1] == "" else self.header

    @cached_property
    def id_at(self) -> int:
        return next(self.names.index(name) for name in IDS if name in self.names)

    def fitted(self, cells: list[str]) -> list[str] | None:
        """Gives any extra cells to fields of free text, so that the other fields look right.

        None if there is no such way, or if two ways give a job different numbers.
        """
        names, extra = self.names, len(cells) - len(self.names)
        if extra < 0 or self._holds_two_records(cells):
            return None
        # For each field, how many of the extra cells may lie before it.
        shifts: list[Sequence[int]] = [[0]]
        for at, name in enumerate(names):
            if _FREE_TEXT.fullmatch(name):
                shifts.append(range(shifts[-1][0], extra + 1))
            else:
                shifts.append([shift for shift in shifts[-1] if _fits(name, cells[at + shift])])
            if not shifts[-1]:
                return None
        ends = [shift for shift in shifts[-1] if not any(cells[len(names) + shift :])]
        if not ends:
            return None
        early, late = (self._joined(cells, shifts, ends[0], pick) for pick in (min, max))
        agree = all(
            a == b for name, a, b in zip(names, early, late, strict=True) if name in _COUNTED
        )
        return late if agree else None

    def _holds_two_records(self, cells: list[str]) -> bool:
        dates = sum(name in DATES for name in self.names)
        is_long = len(cells) >= 2 * len(self.names) - 1
        return is_long and sum(bool(_TIMESTAMP.fullmatch(cell)) for cell in cells) > dates

    def _joined(
        self,
        cells: list[str],
        shifts: Sequence[Sequence[int]],
        end: int,
        pick: Callable[[list[int]], int],
    ) -> list[str]:
        row = []
        for at in reversed(range(len(self.names))):
            is_free = _FREE_TEXT.fullmatch(self.names[at])
            start = pick([shift for shift in shifts[at] if shift <= end]) if is_free else end
            row.append(self.delimiter.join(cells[at + start : at + end + 1]))
            end = start
        return row[::-1]

    def may_begin_record(self, cells: list[str]) -> bool:
        """Checks the cells up to the first field that could hold a line break."""
        for name, cell in zip(self.names, cells, strict=False):
            if name not in _SHAPES:
                return True
            if not _fits(name, cell.strip('"')):
                return False
        return False

    def is_stray_text(self, cells: list[str]) -> bool:
        """Tells whether a line is only more of the free text at one end of a record."""
        has_id = len(cells) > max(self.id_at, 1) and _fits("jobid", cells[self.id_at])
        if has_id and sum(map(bool, cells)) > 1:
            return False
        if len(cells) > 1 and any(map(_TIMESTAMP.fullmatch, cells)):
            return False
        return any(_FREE_TEXT.fullmatch(self.names[at]) for at in (0, -1))


def rows_of(
    path: Path, lines: Iterator[Line], layout: RowLayout, notes: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line and its cells."""
    least, most, id_at = len(layout.names), len(layout.header), layout.id_at
    delimiter, blank = layout.delimiter, layout.delimiter + " \t-"
    irregular: list[Line] = []
    stray: list[int] = []
    for number, line in lines:
        cells = layout.split(line)
        is_whole = least <= len(cells) <= most and not any(cells[least:])
        if is_whole and cells[id_at].lstrip()[:1].isdigit():
            if irregular:
                yield from _mended(path, irregular, layout, stray)
                irregular = []
            yield number, cells
            continue
        is_comment = line.startswith(("#", "```")) and (delimiter == " " or delimiter not in line)
        # Files that were joined repeat their header.
        is_header = len(cells) > id_at and field_name(cells[id_at]) == layout.names[id_at]
        if line.strip(blank) and not is_comment and not is_header:
            irregular.append((number, line))
    yield from _mended(path, irregular, layout, stray)
    if stray:
        notes.append(
            f"{len(stray):,} lines, from line {stray[0]}, are taken for more of the text in a "
            "record's first or last field."
        )


def _mended(
    path: Path, lines: Sequence[Line], layout: RowLayout, stray: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """Makes records of the lines between two ordinary ones. Adds those left over to `stray`."""
    at = 0
    while at < len(lines):
        number, cells = lines[at][0], layout.split(lines[at][1])
        row, used = _record(lines[at : at + _MAX_RECORD_LINES], layout)
        if row is not None:
            yield number, row
        elif layout.is_stray_text(cells):
            stray.append(number)
        elif len(cells) >= len(layout.names) and not any(cells[len(layout.names) :]):
            yield number, cells  # a row of totals, or a bad cell that a later check will name
        else:
            raise InputError(
                f"{path}, line {number}: the record does not have {len(layout.names)} fields"
                + (" in line with the header's" if layout.delimiter == " " else "")
            )
        at += used


def _record(lines: Sequence[Line], layout: RowLayout) -> tuple[list[str] | None, int]:
    """Joins the first of `lines` until they make a record. Gives it, and how many were used."""
    text = ""
    for used, (_, line) in enumerate(lines, 1):
        if text and layout.fitted(layout.split(line)):
            break  # a record that is cut short must not swallow the next one
        text = f"{text} {line}" if text else line
        cells = layout.split(text)
        if not layout.may_begin_record(cells):
            break
        if row := layout.fitted(cells):
            return row, used
    return None, 1
