"""Matrices of links: between a node's GPUs, from `nvidia-smi topo -m`, or between nodes."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ...cluster.spec import MAX_MEASURED_NODES
from ...errors import InputError, to_python
from .. import cells
from ..text import lines_of
from .description import Description

# Assumed, in one direction: an NVLink, and PCIe from the nearest to the farthest.
_NVLINK_GBPS = 200
_PCIE_GBPS = {"PIX": 100, "PXB": 100, "PHB": 80, "NODE": 64, "SYS": 48, "SOC": 48}
_GPU_ROW = re.compile(r"(?i)GPU\d+")
_NO_ENTRY = ("", "-", "x", "nan", "n/a", "na", "inf")


def _gpu_rows(text: str) -> list[tuple[int, list[str]]]:
    plain = (re.sub(r"\x1b\[[\d;]*m", "", line).upper() for line in lines_of(text))
    split = enumerate((re.findall(r'[^\s,;|"]+', line) for line in plain), 1)
    return [
        (number, words[1:])
        for number, words in split
        if len(words) > 1
        and _GPU_ROW.fullmatch(words[0])
        and not re.match("GPU|CPU|NIC|MLX", words[1])
    ]


def is_nvidia_smi(text: str) -> bool:
    return any(words[0] == "X" for _, words in _gpu_rows(text[:65_536]))


def read_nvidia_smi(path: Path, text: str) -> Description:
    """The node's bandwidth is the narrowest link of the widest tree that joins its GPUs."""
    rows = _gpu_rows(text)
    gbps, pairs = np.zeros((len(rows), len(rows))), Counter[str]()
    for own, (number, words) in enumerate(rows):
        links = words[: len(rows)]
        more = words[len(rows) : len(rows) + 1] if own == len(rows) - 1 else []
        if len(links) < len(rows) or links[own] != "X" or any(w.startswith("NV") for w in more):
            raise InputError(
                f"{path}, line {number}: expected links to {len(rows)} GPUs, with X for its own"
            )
        for other, link in enumerate(links[:own]):
            bonded = re.fullmatch("NV([1-9][0-9]?)", link)
            if not (bonded or link in _PCIE_GBPS) or link != rows[other][1][own]:
                raise InputError(
                    f"{path}, line {number}: {link[:20]!r} is unknown, or differs from its mirror"
                )
            gbps[own, other] = _NVLINK_GBPS * int(bonded[1]) if bonded else _PCIE_GBPS[link]
            pairs[link] += 1
    keys: dict[str, float] = {"gpus_per_node": len(rows)}
    if len(rows) > 1:
        from scipy.sparse.csgraph import minimum_spanning_tree  # slow to import

        keys["inside_node_gbps"] = float(-minimum_spanning_tree(-gbps).data.max())
    return Description(path, "nvidia_smi", keys, counts=dict(pairs))


def _grid(text: str) -> tuple[pd.DataFrame, str]:
    """The widest run of rows, by line, without titles, comments and blank rows."""
    lines = {
        n: line.strip("\n") for n, line in enumerate(lines_of(text), 1) if line.strip(",; \t\n")
    }
    lines = {number: line for number, line in lines.items() if not line.startswith("#")}
    last = list(lines.values())[-1] if lines else ""
    delimiter = next((mark for mark in "\t;," if mark in last), " ")
    rows = {
        number: line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter))
        for number, line in lines.items()
    }
    rows = {number: [cell.strip() for cell in row] for number, row in rows.items()}
    while len(rows) > 2 and sum(map(bool, next(iter(rows.values())))) < 2:
        del rows[next(iter(rows))]
    if delimiter == " " and rows and len(head := next(iter(rows.values()))) < len(last.split()):
        head.insert(0, "")
    cells = itertools.zip_longest(*rows.values(), fillvalue="")
    grid = pd.DataFrame(dict(enumerate(cells)), list(rows), dtype=str)
    return grid.loc[:, (grid != "").any()], delimiter


def read_bandwidths(path: Path, text: str) -> Description | None:
    """In Gb/s, with or without the nodes' names. None if the file is no square of numbers."""
    if max(text.count("\n"), text.count("\r")) > 4 * MAX_MEASURED_NODES:
        return None
    try:
        grid, delimiter = _grid(text)
    except csv.Error:
        return None
    if min(grid.shape) < 2 or abs(grid.shape[0] - grid.shape[1]) > 1:
        return None
    top, side = grid.iloc[0].tolist(), grid.iloc[:, 0].tolist()
    names = None
    if grid.shape[0] != grid.shape[1]:
        has_top = grid.shape[0] > grid.shape[1]
        names, grid = (top, grid.iloc[1:]) if has_top else (side, grid.iloc[:, 1:])
    elif _are_names(top[1:], side[1:], top[0]):
        top, rows = [name.lower() for name in top], [name.lower() for name in side[1:]]
        if sorted(top[1:]) != sorted(rows):
            return None
        names, grid = side[1:], grid.iloc[1:, [top.index(name, 1) for name in rows]]
    flat = pd.Series(grid.to_numpy().ravel(), dtype=str)
    mark = cells.decimal_mark([flat])
    values = cells.numbers(flat, mark or ".").reshape(grid.shape)
    is_own = np.eye(len(grid), dtype=bool)
    if len(grid) < 2 or np.isnan(values[~is_own]).mean() >= 0.5:
        return None
    _check_size(path, len(grid))
    is_blank = flat.str.lower().isin(_NO_ENTRY).to_numpy().reshape(grid.shape)
    bad = _bad_entries(values, is_blank)
    if mark is None:
        bad |= cells.ambiguous_numbers(flat, delimiter).to_numpy().reshape(grid.shape)
    for row, column in np.argwhere(bad)[:1]:
        raise InputError(
            f"{path}, line {grid.index[row]}: a bandwidth must be a positive number of Gb/s that "
            f"reads one way, but is {grid.iat[row, column][:40]!r}"
        )
    return _described(path, values, names)


def bandwidths_from_array(key: str, matrix: Any) -> Description:
    """Reads an array, nested list or data frame of Gb/s. NaN or infinity is an empty cell."""
    names = None
    if isinstance(matrix, pd.DataFrame):
        names, matrix = _labelled(key, matrix)
    if isinstance(matrix, list | tuple) or getattr(matrix, "ndim", 0):
        _check_size(key, len(matrix))
    rows = to_python(key, matrix)
    try:
        values = np.array(rows, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{key} must be rows of numbers, all of one length") from error
    if values.ndim != 2 or not 2 <= len(values) == values.shape[1]:
        raise InputError(
            f"{key} must be a square matrix with a row for each of 2 or more nodes, "
            f"but its shape is {values.shape}"
        )
    is_blank = np.isnan(values) | np.isposinf(values)
    entries = np.where(is_blank, np.nan, values)
    for row, column in np.argwhere(_bad_entries(entries, is_blank))[:1]:
        raise InputError(
            f"{key}[{row}][{column}] must be from 0.001 to 1e9 Gb/s, not {values[row, column]:g}"
            + ("; the diagonal is given for all nodes or for none" if row == column else "")
        )
    return _described(key, entries, names)


def _labelled(key: str, frame: pd.DataFrame) -> tuple[list[str] | None, np.ndarray]:
    """The nodes' names, if the frame has any, and its cells with the columns in that order."""
    axes = [list(map(str, axis)) for axis in frame.axes if not isinstance(axis, pd.RangeIndex)]
    values = frame.astype(object).where(frame.notna(), np.nan).to_numpy()
    if len(axes) == 2:
        side, top = ([name.lower() for name in axis] for axis in axes)
        if sorted(side) != sorted(top):
            raise InputError(f"{key}: its index and its columns must name the same nodes")
        values = values[:, [top.index(name) for name in side]]
    return next(iter(axes), None), values


def _check_size(source: Path | str, num_nodes: int) -> None:
    if num_nodes > MAX_MEASURED_NODES:
        raise InputError(f"{source}: a measured matrix has at most {MAX_MEASURED_NODES:,} nodes")


def _bad_entries(
    values: Float[np.ndarray, "nodes nodes"], is_blank: Bool[np.ndarray, "nodes nodes"]
) -> Bool[np.ndarray, "nodes nodes"]:
    """An entry may be left out on the diagonal, or where its mirror is given."""
    is_own = np.eye(len(values), dtype=bool)
    bad = ~((values >= 1e-3) & (values <= 1e9)) & ~(is_blank & (is_own | ~is_blank.T))
    bad &= ~(is_own & (values == 0))
    if (values[is_own] > 0).any():  # the bandwidth inside nodes is given for all, or for none
        bad |= is_own & ~(values > 0)
    return np.asarray(bad)


def _described(
    source: Path | str, values: Float[np.ndarray, "nodes nodes"], names: list[str] | None
) -> Description:
    if names is not None and len(set(names)) < len(names):
        raise InputError(f"{source}: names a node twice")
    # A ring sends both ways, so the narrower direction counts.
    matrix = pd.DataFrame(np.fmin(values, values.T), names, names)
    return Description(source, "bandwidth_matrix", measured_gbps=matrix)


def _are_names(top: list[str], side: list[str], corner: str) -> bool:
    """A symmetric matrix's first row and column are alike too, so numbers must count up."""
    numbers = cells.numbers(pd.Series(top, dtype=str), ",")
    if np.isnan(numbers).all() and np.isnan(cells.numbers(pd.Series(top, dtype=str), ".")).all():
        return any(name.lower() not in _NO_ENTRY for name in top)
    counts_up = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return bool(counts_up and top == side and not corner[:1].isdigit())
