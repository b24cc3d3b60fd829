"""Finds the header and the delimiter of the text that `sacct` prints, and makes a table of it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ..table import HEADER_WITHIN_LINES, Table, gathered
from ..text import lines_of
from .records import ReadSpec
from .sacct_fields import field_name, is_header, kept_fields
from .sacct_rows import RowLayout, Split, rows_of

_SAMPLE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d.*cpu=\d|cpu=\d.*\d{4}-\d\d-\d\dT\d\d:")


def _header_of(line: str) -> tuple[list[str], str]:
    separators = Counter(re.findall(r'(?<=\w)"? *([^\w\s"%]+|\t)', line))
    delimiter = separators.most_common(1)[0][0] if separators else " "
    return [
        field_name(cell) for cell in line.split(None if delimiter == " " else delimiter)
    ], delimiter


def is_sacct(path: Path, text: str, spec: ReadSpec) -> bool:
    if spec.fields:
        return is_header([field_name(field) for field in spec.fields])
    head = list(itertools.islice(lines_of(text), HEADER_WITHIN_LINES))
    if any(is_header(_header_of(line)[0]) for line in head):
        return True
    if _SAMPLE.search(head[0][:4000]):
        raise InputError(
            f"{path}: looks like sacct's output without a header; name its fields, in order, with "
            "read.fields=[JobID,User,Submit,...]"
        )
    return False


def _delimiter_of(lines: Sequence[str]) -> str:
    """Finds the delimiter of a file without a header: the commonest mark that no field holds."""
    sample = "\n".join(lines)
    counts = Counter(re.findall(r"[^\w \n\r.,:=/\[\]+%\"-]", sample))
    if not counts or counts.most_common(1)[0][1] < 2 * len(lines):
        return ","
    mark, count = counts.most_common(1)[0]
    pairs = (a + b for other in counts if other != mark for a, b in ((mark, other), (other, mark)))
    return str(next((pair for pair in pairs if sample.count(pair) > 0.9 * count), mark))


def _rejoined(cells: list[str]) -> list[str]:
    """Joins again the lists of resources that a comma as the delimiter has cut apart."""
    joined: list[str] = []
    keys: list[str] = []
    for cell in cells:
        key = cell.partition("=")[0] if re.fullmatch(r"[\w/:.-]+=[^,]*", cell) else None
        if key and keys and key not in keys and key != "billing":
            joined[-1] += f",{cell}"
            keys.append(key)
        else:
            joined.append(cell)
            keys = [key] if key else []
    return joined


def _by_width(ruler: str) -> Split:
    starts = [found.start() for found in re.finditer("-+", ruler)]
    spans = list(itertools.pairwise([*starts, None]))
    gaps = re.compile(
        "".join(f".{{{b - a - 1}}} " for a, b in itertools.pairwise([0, *starts[1:]]))
    )

    def split(line: str) -> list[str]:
        if not line.isascii():  # sacct pads to a number of bytes, not of letters
            padded = line.encode().ljust(len(ruler))
            if gaps.match(padded.decode("latin-1")):
                return [padded[start:end].decode(errors="replace") for start, end in spans]
        if not gaps.match(line.ljust(len(ruler))):
            return [line]
        return [line[start:end] for start, end in spans]

    return split


def _splitter(delimiter: str, ruler: str) -> Split:
    if delimiter == " ":
        return _by_width(ruler)
    if len(delimiter) > 1:
        return lambda line: line.split(delimiter)

    def split(line: str) -> list[str]:
        # As a spreadsheet saves it; sacct itself quotes nothing.
        quoted = (delimiter in ",;\t" and '"' in line) or line.startswith('"')
        quoted &= line.count('"') % 2 == 0
        cells = line.split(delimiter)
        with suppress(csv.Error):  # a field past its limit of size
            cells = next(csv.reader([line], delimiter=delimiter)) if quoted else cells
        return _rejoined(cells) if delimiter == "," else cells

    return split


def read_table(path: Path, text: str, spec: ReadSpec, notes: list[str]) -> Table:
    lines = enumerate((line.rstrip("\n") for line in lines_of(text)), 1)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    start = next((n for n, line in head if is_header(_header_of(line)[0])), 0)
    body = [line for _, line in head[start:] if line.strip()]
    if start:
        names, delimiter = _header_of(head[start - 1][1])
    else:
        names, delimiter = [field_name(field) for field in spec.fields], _delimiter_of(body)
    ruler = body[0] if body else ""
    if delimiter == " " and (ruler.strip("- ") or len(ruler.split()) != len(names)):
        raise InputError(
            f"{path}, line {start + 1}: expected the dashes that give the columns' widths"
        )
    split = _splitter(delimiter, ruler)
    if not start:
        width = Counter(len(split(line)) for line in body).most_common(1)[0][0]
        if width < len(names):
            raise InputError(
                f"{path}: read.fields names {len(names)} fields, but records have {width}"
            )
        names += [f"field{at}" for at in range(len(names), width)]
    kept = kept_fields(path, names)
    layout = RowLayout(names, delimiter, split)
    rows = rows_of(path, itertools.chain(head[start:], lines), layout, notes)
    return gathered(path, "sacct", kept, rows, delimiter)
