"""The nodes that Slurm's `sinfo` lists, in columns that are aligned or delimited."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...cluster.layout import PartitionTimes
from ...errors import InputError
from ..cells import TOTAL
from ..table import HEADER_WITHIN_LINES, normal
from ..text import lines_of
from .description import Description
from .node_columns import describes_node
from .slurm import expand_hosts, gpus_in_gres, gres_items, seconds_in
from .slurm_nodes import Entry, Node, count_in, described_nodes

_COMMAND = "sinfo -N -o '%N|%c|%m|%G'"
_HOSTS = ("NODELIST", "HOSTNAMES", "NODE_ADDR")
_FEATURES = ("AVAIL_FEATURES", "FEATURES", "ACTIVE_FEATURES")
_OWN_COLUMNS = {"GRES", "PARTITION", "STATE", "NODES", "MEMORY", "AVAIL_FEATURES", "CPUS(A/I/O/T)"}


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str
    names: list[str]
    host: str  # the column that names the nodes


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    cells: list[str] = []
    try:
        pieces = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    for piece in pieces:
        # sinfo quotes nothing, so a comma may be one inside n[1,3] or (S:0,1).
        if delimiter == "," and cells and re.search(r"[\[(][\dS:,-]*$", cells[-1][-4096:]):
            cells[-1] += f",{piece}"
        else:
            cells.append(piece)
    return [cell.strip() for cell in cells]


def _header(text: str) -> _Header | None:
    for number, line in enumerate(itertools.islice(lines_of(text), HEADER_WITHIN_LINES), 1):
        if line.lstrip().startswith("#") or not any(host in line.upper() for host in _HOSTS):
            continue
        line = line.rstrip("\n")
        for delimiter in "|\t;, ":
            cells = _cells(line.upper() if "gres" in line.lower() else line, delimiter)
            # With a column such as gpus or rack, this is a table that someone made.
            is_table = any(describes_node(normal(name)) for name in {*cells} - {"CPUS", "GRES"})
            if {*_HOSTS} & {*cells} and _OWN_COLUMNS & {*cells} and not is_table:
                names = [cell.upper() for cell in cells]
                host = next(name for name in _HOSTS if name in names)
                return _Header(number, line.upper(), delimiter, names, host)
    return None


def _fills_column(cell: str, name: str, line: str, header: _Header) -> bool:
    """Whether a cell takes all the width of a padded column, where a longer one would be cut."""
    gap = re.escape(header.delimiter)
    left = re.search(rf"(?<![^{gap}]){name}  +?(?={gap}\S|$)", header.text)
    right = re.search(rf"(?:^|\S{gap})(  +{name})(?![^{gap}])", header.text)
    if left and len(left[0]) == len(cell):
        return True
    # The spaces before a heading may pad the column before it, so the cell's place must match too.
    return bool(right and line[slice(*right.span(1))] == cell)


def is_sinfo(text: str) -> bool:
    return _header(text) is not None


def read_sinfo(path: Path, text: str) -> Description:
    """Reads any layout that names the nodes. They have GPUs only if it has the column GRES."""
    header = _header(text)
    assert header is not None
    if "JOBID" in header.names:
        raise InputError(f"{path}: holds jobs; give it as trace=")
    doubts: dict[str, str] = {}
    described = described_nodes(path, "sinfo", _entries(path, text, header, doubts))
    if {"PARTITION", "TIMELIMIT"} <= {*header.names}:
        described.partition_times = _partition_times(path, text, header)
    for _, row, _ in _rows(path, text, header):
        if row.get("PARTITION", "").endswith("*"):
            described.default_partition = row["PARTITION"].rstrip("*")
    described.notes += doubts.values()
    if "GRES" not in header.names:
        described.lacks_gpus = f"has no column GRES, which {_COMMAND} prints"
    return described


def _rows(
    path: Path, text: str, header: _Header
) -> Iterator[tuple[str, dict[str, str], list[str]]]:
    """Yields where each row is, its cells by column, and the columns that they fill."""
    names = header.names
    for number, line in itertools.islice(enumerate(lines_of(text), 1), header.line, None):
        cells, where = _cells(line, header.delimiter), f"{path}, line {number}"
        is_blank = not line.strip("|\t;, \n") or line.lstrip().startswith("#")
        if is_blank or [cell.upper() for cell in cells] == names:
            continue
        is_aligned, surplus = header.delimiter == " ", len(cells) - len(names)
        if is_aligned and surplus > 0 and "REASON" in names:
            at = names.index("REASON")  # the one column whose cells have spaces
            cells[at : at + surplus + 1] = [""]
        if is_aligned and surplus == -1:  # as for a partition without nodes
            cells.insert(names.index(header.host), "")
        row = dict(reversed(list(zip(names, cells, strict=False))))
        if not row.get(header.host) and re.fullmatch("0(/0)*", _starting(row, "NODES")):
            continue
        if surplus < -(not names[-1]) or any(cells[len(names) :]):
            raise InputError(
                f"{where}: {len(names) + surplus} values under {len(names)} columns, as when "
                f"sinfo cuts a cell or a cell holds the delimiter; use {_COMMAND}"
            )
        keys = [key for key in (header.host, "GRES") if key in row]
        yield where, row, [key for key in keys if _fills_column(row[key], key, line, header)]


def _partition_times(path: Path, text: str, header: _Header) -> dict[str, PartitionTimes]:
    times = {}
    for _, row, _ in _rows(path, text, header):
        name, seconds = row["PARTITION"], seconds_in(row["TIMELIMIT"])
        if not name:
            continue
        times[name.rstrip("*")] = own = PartitionTimes(seconds or math.nan, math.nan)
        if name.endswith("*"):  # sinfo's mark on the default partition
            times[""] = own
    return times


def _starting(row: dict[str, str], name: str) -> str:
    """Finds a column's cell, also under its heading for counts by state."""
    return row.get(name) or row.get(f"{name}(A/I/O/T)", "")


def _entries(path: Path, text: str, header: _Header, doubts: dict[str, str]) -> Iterator[Entry]:
    """Yields the rows, and adds to `doubts` a note on each column that may not be exact."""
    host, seen = header.host, set()
    for where, row, full in _rows(path, text, header):
        hosts, count = row[host], _starting(row, "NODES").rpartition("/")[2]
        # Names that were cut alike look like one node that is listed twice.
        is_repeat = host in full and (hosts, row.get("PARTITION", "")) in seen
        seen.add((hosts, row.get("PARTITION", "")))
        if any(re.fullmatch(TOTAL, cell) for cell in (hosts, row[header.names[0]])):
            raise InputError(f"{where}: must name nodes, not a sum")
        is_open = hosts.count("[") != hosts.count("]") or hosts.endswith(",")
        names = [] if is_open else expand_hosts(hosts, where)
        if not hosts and row.get("GRES", "(null)") == "(null)":  # a partition without nodes
            continue
        if not names or is_repeat or (count.isdecimal() and count != str(len(names))):
            raise InputError(f"{where}: {host} is cut short, at {hosts[:80]!r}; use {_COMMAND}")
        if _is_cut(row.get("GRES", ""), "GRES" in full):
            raise InputError(
                f"{where}: GRES may be cut short, at {row['GRES'][:80]!r}; use {_COMMAND}"
            )
        for key in full:
            note = f"{key} fills its column, so sinfo may have cut it ({where}); use {_COMMAND}."
            doubts.setdefault(key, note)
        numbers = []
        for key in ("CPUS", "MEMORY"):
            if (cell := row.get(key, "")).endswith("+"):
                doubts[key] = f"{key} marked + is the least of several nodes'; use {_COMMAND}."
            numbers.append(count_in(cell.rstrip("+"), key, where) if key in row else math.nan)
        gpus = gpus_in_gres(row["GRES"], where) if "GRES" in row else None
        partitions = (row["PARTITION"].rstrip("*"),) if "PARTITION" in row else ()
        features = next((row[key] for key in _FEATURES if key in row), "")
        state = row.get("STATE", "")
        yield where, names, Node(gpus, numbers[0], numbers[1], state, partitions, features)


def _is_cut(gres: str, fills_column: bool) -> bool:
    """Whether a GRES cell ends before its count of GPUs, or in a number that may not be one."""
    name, *rest = gres_items(gres)[-1]
    if name != "gpu":
        return gres.endswith(",") or name in ("g", "gp")
    if not (rest and rest[-1].isdecimal()):
        return fills_column or bool(rest)
    # A 1 may be the start of 16, and 2080 is a type.
    return fills_column and bool(re.search(r":(1|\d{3,})$", gres))
