"""Numbers and dates as spreadsheets and logs spell them. A cell that is neither gives NaN."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

TOTAL = r"(?i)(grand )?(total|sum)s?:?"  # in the first cell of a spreadsheet's last row
_GROUPING = "[ '\u00a0\u202f\u2019]"
_CLOCK = r"^(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)$"
_DAY_AND_MONTH = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = r"(?i)(?:\d\d?[ -])?[a-z]{3,9}\.?[ -](?:\d\d?,? )?\d{4}"


def _grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})"


def decimal_mark(columns: Sequence[pd.Series]) -> str | None:
    """Point or comma, if the table has a number that can be read only one way."""
    for mark, other in (".,", ",."):
        whole = rf"[\d{other}{_GROUPING[1:-1]}]"
        for text in columns:
            decimal = text.str.fullmatch(rf"[-+]?(?:\d{whole}*)?[{mark}]\d+(?:[eE][-+]?\d+)?")
            if (decimal & ~text.str.fullmatch(_grouped(mark))).any():
                return mark
            if text.str.fullmatch(_grouped(other) + "{2,}").any():
                return mark
    return None


def ambiguous_numbers(text: pd.Series, delimiter: str) -> pd.Series:
    """Such as 1,234; and 1.234 where semicolons hint that the point may group thousands."""
    return text.str.fullmatch(_grouped(",." if delimiter == ";" else ","))


def numbers(text: pd.Series, mark: str) -> np.ndarray:
    thousands = (",", ".")[mark == ","] + _GROUPING[1:-1]
    grouped = text.str.fullmatch(_grouped(thousands) + rf"+(?:[{mark}]\d*)?")
    text = text.where(~grouped, text.str.replace(f"[{thousands}]", "", regex=True))
    if mark == ",":
        text = text.str.replace(",", ".")
    valid = text.str.fullmatch(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
    return np.asarray(text.where(valid, "nan").to_numpy(object), np.float64)


def clock_times(text: pd.Series) -> np.ndarray:
    """Seconds from `02:03:04` or `1-02:03:04`."""
    if not text.str.contains(":", regex=False).any():
        return np.full(len(text), np.nan)
    parts = text.str.extract(_CLOCK).astype(float).fillna({0: 0})
    return np.asarray(parts.to_numpy() @ [86400.0, 3600, 60, 1])


def are_dates(text: pd.Series) -> bool:
    dated = text.str.match(r"\d{4}[-/]\d{1,2}[-/]\d") | text.str.match(_DAY_AND_MONTH)
    return bool((dated | text.str.match(_NAMED_MONTH)).mean() >= 0.5)


def dates(text: pd.Series) -> list[np.ndarray]:
    """Seconds since 1970 under each order of day and month, the one that reads most rows first.

    Times without a zone are taken as UTC.
    """
    text = text.str.replace(r"\s*UTC$", "Z", regex=True)
    if text.str.match(_NAMED_MONTH).any():
        for number, name in enumerate(_MONTHS, 1):
            month, iso = rf"{name}[a-z]*\.?", rf"\2-{number}-\1"
            text = text.str.replace(rf"(?i)^(\d\d?)[ -]{month}[ -](\d{{4}})", iso, regex=True)
            text = text.str.replace(rf"(?i)^{month} (\d\d?),? (\d{{4}}),?", iso, regex=True)
    spellings = [text]
    if text.str.match(_DAY_AND_MONTH).any():
        text = text.str.replace(r"^(\d\d?[./-]\d\d?[./-])(\d\d)\b", r"\g<1>20\2", regex=True)
        orders = (r"\3-\2-\1", r"\3-\1-\2")
        spellings = [text.str.replace(_DAY_AND_MONTH, order, regex=True) for order in orders]
    return sorted(map(_year_first, spellings), key=lambda seconds: int(np.isnan(seconds).sum()))


def _year_first(text: pd.Series) -> np.ndarray:
    half = text.str.extract(r"(?i) (\d\d?):[\d:.]+\s*([ap])m$")
    hours = 12 * (half[1].str.lower() == "p").astype(int) - 12 * (half[0] == "12").astype(int)
    text = text.str.replace(r"(?i)\s*[ap]m$", "", regex=True)
    parsed = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    return since_1970(parsed) + 3600 * floats(hours)


def since_1970(times: pd.Series) -> np.ndarray:
    return floats((times - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds())


def floats(column: pd.Series) -> np.ndarray:
    return np.array(column.to_numpy(np.float64, na_value=np.nan))


def spelled(column: pd.Series) -> pd.Series:
    """Writes typed cells as text, for names and messages. The number 7.0 is written as 7."""
    if column.dtype.kind == "f":
        given = floats(column.dropna())
        if (np.abs(given) < 2**53).all() and (given % 1 == 0).all():
            column = pd.Series(floats(column), column.index).astype("Int64")
    return column.astype(str).where(column.notna(), "")
