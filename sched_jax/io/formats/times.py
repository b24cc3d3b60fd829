"""When jobs were submitted and how long they ran, from the times that a log gives."""

import numpy as np

from ...errors import InputError
from ...workload.jobs import MAX_SECONDS
from ..table import Table
from .records import SECONDS_IN

_HOUR, _DAY = 3600.0, 86_400.0
_DAY_NUMBERS = (3e4, 6e4)  # a spreadsheet's dates from 1982 to 2064
_MOST_DAYS = 3660  # that a log spans
_NO_LIMIT = ("unlimited", "infinite", "inf", "partition_limit", "partition+")
_LATEST_EPOCH = 1e11  # in seconds, the year 5138


def instants(
    table: Table, column: str, unit: str | None, notes: list[str] | None = None
) -> np.ndarray:
    """Reads a column of times as seconds, with NaN for those that are not known.

    Unless the user gave a `unit`, plain numbers that look like another unit are refused. Formats
    that usually count in seconds pass `notes`: their whole numbers are read so, with a note.
    """
    seconds = table.instants(column, optional=True, unit=SECONDS_IN[unit or "s"])
    known = seconds[~np.isnan(seconds)]
    if not len(known):
        return seconds
    if np.median(known) > 1e9:  # among real dates, the start of 1970 is a time that was never set
        seconds = np.where(np.abs(seconds) < _DAY, np.nan, seconds)
    if unit is None and not table.has_dates(column):
        _check_unit(table, column, seconds, notes)
    return seconds


def _check_unit(table: Table, column: str, seconds: np.ndarray, notes: list[str] | None) -> None:
    first, last = np.nanmin(seconds), np.nanmax(seconds)
    are_days = _DAY_NUMBERS[0] <= first and last <= min(_DAY_NUMBERS[1], first + _MOST_DAYS)
    if are_days and (first < last or first % 1) and not table.text(column).str.contains(":").any():
        if notes is not None and not (seconds % 1 > 0).any():
            notes.append(
                f"{column} is read as seconds, but could be a spreadsheet's day numbers. If it "
                "is, save the column as dates."
            )
            return
        table.reject(
            seconds > 0,
            column,
            "must be a date, not a spreadsheet's day number (save the column as dates, or give "
            "read.time_unit=s if these are seconds)",
        )
    if first > _LATEST_EPOCH:
        table.reject(
            seconds > 0, column, "must be in seconds, or in read.time_unit, such as ms or us"
        )


def run_times(
    table: Table, column: str, start: np.ndarray, end: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Subtracts `start` from `end`, which is the table's `column`.

    Local clocks go back an hour on an autumn night, so a short job may end before it starts.
    """
    seconds = end - start
    at_night = (start + _HOUR) % _DAY < 5 * _HOUR
    is_shifted = (seconds < 0) & (seconds > -_HOUR) & at_night
    if is_shifted.any() and table.has_dates(column):
        is_shifted &= (
            ~table.text(column).str.contains(r"(?:Z|UTC|:\d\d ?[-+]\d\d:?\d*)$").to_numpy()
        )
        if count := int(is_shifted.sum()):
            notes.append(
                f"{count:,} jobs end less than an hour before they start, at night. That is taken "
                "for a clock change, and an hour is added."
            )
        return np.asarray(seconds + _HOUR * is_shifted)
    return np.asarray(seconds)


def lengths(table: Table, column: str, unit: float, notes: list[str]) -> np.ndarray:
    """Reads a column of limits, which a replay can do without. Those that are not known are NaN."""
    if column not in table.columns:
        return np.full(len(table.lines), np.nan)
    if not table.is_typed(column):
        text = table.text(column)
        table = table.with_text(column, text.mask(text.str.lower().isin(_NO_LIMIT), ""))
    try:
        seconds = table.numbers(column, low=-1, high=np.inf, optional=True, clock=True, unit=unit)
    except InputError as error:
        notes.append(f"The column {column} is not used: {error}")
        return np.full(len(table.lines), np.nan)
    return np.where((seconds > 0) & (seconds <= MAX_SECONDS), seconds, np.nan)


def since(
    table: Table, column: str, submit: np.ndarray, unit: str | None, notes: list[str]
) -> np.ndarray:
    """Reads a column of times, which a replay can do without, as seconds after each submission."""
    if column not in table.columns:
        return np.full(len(table.lines), np.nan)
    try:
        seconds = instants(table, column, unit, []) - submit
    except InputError as error:
        notes.append(f"The column {column} is not used: {error}")
        return np.full(len(table.lines), np.nan)
    return np.where((seconds >= 0) & (seconds <= MAX_SECONDS), seconds, np.nan)
