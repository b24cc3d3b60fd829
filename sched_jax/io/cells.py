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
_CTIME = r"(?i)^[a-z]{3} ([a-z]{3}) +(\d\d?) (\d\d:[\d:]+) (\d{4})$"  # Mon Mar  3 09:00:00 2025
_COMPACT = r"^(20\d\d)(0[1-9]|1[0-2])([0-3]\d)[T_-]?([0-2]\d)([0-5]\d)([0-5]\d)$"


def _grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})"


def decimal_mark(columns: Sequence[pd.Series]) -> str | None:
    """Gives the table's decimal point or comma, if a number in it can be read only one way."""
    columns = [text[text.str.fullmatch(r"[^:=]*[.,]\d[^:=]*")] for text in columns]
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
    """Finds numbers such as 1,234, and 1.234 where semicolons hint at a decimal comma."""
    return text.str.fullmatch(_grouped(",." if delimiter == ";" else ","))


def numbers(text: pd.Series, mark: str) -> np.ndarray:
    thousands = (",", ".")[mark == ","] + _GROUPING[1:-1]
    grouped = text.str.fullmatch(_grouped(thousands) + rf"+(?:[{mark}]\d*)?")
    if grouped.any():
        text = text.where(~grouped, text.str.replace(f"[{thousands}]", "", regex=True))
    if mark == ",":
        text = text.str.replace(",", ".")
    valid = text.str.fullmatch(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
    return np.asarray(text.where(valid, "nan").to_numpy(object), np.float64)


def clock_times(text: pd.Series) -> np.ndarray:
    """Reads `02:03:04` or `1-02:03:04` as seconds."""
    if not text.str.contains(":", regex=False).any():
        return np.full(len(text), np.nan)
    codes, distinct = pd.factorize(text)
    parts = pd.Series(distinct).str.extract(_CLOCK).astype(float).fillna({0: 0})
    return np.asarray((parts.to_numpy() @ [86400.0, 3600, 60, 1])[codes])


def are_dates(text: pd.Series) -> bool:
    text = _sample(text)
    dated = text.str.match(r"\d{4}[-/]\d{1,2}[-/]\d") | text.str.match(_DAY_AND_MONTH)
    for pattern in (_NAMED_MONTH, _CTIME, _COMPACT):
        dated |= text.str.match(pattern)
    return bool(dated.mean() >= 0.5)


def _sample(text: pd.Series) -> pd.Series:
    return text.iloc[:: len(text) // 1000 + 1]


def dates(text: pd.Series) -> list[np.ndarray]:
    """Reads dates as seconds since 1970, once for each possible order of day and month.

    The order that reads most rows comes first. Times without a zone are taken as UTC.
    """
    text = text.str.replace(r"\s*UTC$", "Z", regex=True)
    for pattern, spelling in [
        (_CTIME, r"\2 \1 \4 \3"),
        (_COMPACT, r"\1-\2-\3 \4:\5:\6"),
        (r"^(\d+[-/.]\d+[-/.]\d+)[-_](\d\d?:)", r"\1 \2"),  # 2025/03/03-09:00:00
    ]:
        if _sample(text[text.str.contains(r"\d")]).str.match(pattern).any():
            text = text.str.replace(pattern, spelling, regex=True)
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
    hours: np.ndarray | float = 0
    if text.str.endswith(("m", "M")).any():
        half = text.str.extract(r"(?i) (\d\d?):[\d:.]+\s*([ap])m$")
        hours = 12 * (floats(half[1].str.lower() == "p") - floats(half[0] == "12"))
        text = text.str.replace(r"(?i)\s*[ap]m$", "", regex=True)
    parsed = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    return np.asarray(since_1970(parsed) + 3600 * hours)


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
