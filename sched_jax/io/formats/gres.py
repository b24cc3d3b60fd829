"""Counts a Slurm job's GPUs from its trackable (TRES) or generic (GRES) resources."""

import re

import numpy as np
import pandas as pd

from ..table import Table

ALLOCATED, REQUESTED = ("alloctres", "allocgres"), "reqtres"
# Before 20.11, Slurm may print the numeric id of "gpu" or "mps" in AllocGRES.
_NUMERIC_IDS = {"7696487": "gpu", "7565421": "mps"}
_RESOURCE = re.compile(r"(?:gres[/:])?([^:=]*)(?::(.*?))??(?:[:=]([\d.]+[KMG]?|(?<==).*))?")
_MIG = re.compile(r"\dg\.\d+gb")


def _count(cell: str, is_sorted: bool) -> tuple[float, bool]:
    """Gives the GPUs in a list, or NaN, and whether they are only shards or MPS shares."""
    if cell.endswith("+"):
        # What was cut off is safe to lose if the GPUs are known to come before it.
        has_passed = is_sorted and re.search(r"(^|,)[h-z][^,]*$", cell)
        if not has_passed and not re.search(r"gres/gpu=\d+,", cell):
            return np.nan, False
        cell = cell.rpartition(",")[0]
    if cell and not re.search(r"[=:]|^gpu$|^\(null\)$", cell):
        return np.nan, False
    counts: dict[tuple[str, bool], list[str]] = {}
    for item in re.sub(r"\(.*?\)|\s", "", cell).split(","):
        if found := _RESOURCE.fullmatch(item):
            name, is_typed = _NUMERIC_IDS.get(found[1], found[1]), bool(found[2])
            counts.setdefault((name, is_typed), []).append("1" if found[3] is None else found[3])

    def total(name: str) -> float:
        plain, typed = counts.get((name, False), []), counts.get((name, True), [])
        # TRES lists the same GPUs with their type and without; GRES lists each GPU once.
        numbers = (plain or typed) if "=" in cell else plain + typed
        is_valid = all(re.fullmatch("[0-9]{1,9}", number) for number in numbers)
        return sum(map(float, numbers)) if is_valid else np.nan

    if (gpus := total("gpu")) == 0 and (total("shard") or total("mps")):
        return max(1, total("node")), True
    return gpus, False


def _counts(table: Table, field: str) -> np.ndarray:
    """Gives, for each row, its GPUs, whether it shares them, and whether they are MIG slices."""
    codes, distinct = pd.factorize(table.text(field).mask(table.is_missing(field), ""))
    # Newer releases sort the list by name. Older ones put the GPUs after memory and nodes.
    is_sorted = bool(distinct.str.contains(r"^billing=|gres/.*,mem=").any())
    counts = [(*_count(cell, is_sorted), bool(_MIG.search(cell))) for cell in distinct]
    return np.asarray(np.array(counts, np.float64).reshape(-1, 3)[codes])


def gpu_types_of(table: Table, notes: list[str]) -> pd.Series:
    """Gives the types of GPU that each job asked for, or else got, with `|` between them."""
    fields = [field for field in (REQUESTED, *ALLOCATED) if field in table.columns]
    codes, distinct = pd.factorize(table.text(fields[0]))
    # A name is whole only if its count follows.
    named = [re.findall(r"(?:^|,)(?:gres[/:])?gpu:([^:=,]+)[:=]\d", cell) for cell in distinct]
    types = np.array(["|".join(dict.fromkeys(own)) for own in named], object)
    if fields[0] != REQUESTED and len({*types} - {""}) > 1:
        notes.append(
            "Each job keeps the type of GPU that it got. With the field ReqTRES, only the jobs "
            "that asked for a type do."
        )
    return pd.Series(types[codes], dtype=str)


def amounts_of(table: Table, resource: str) -> np.ndarray:
    """Gives how many of a resource, such as `node` or `cpu`, each job had, or NaN."""
    field = "alloctres" if "alloctres" in table.columns else REQUESTED
    codes, distinct = pd.factorize(table.text(field))
    found = (re.search(rf"(?:^|,){resource}=([0-9]{{1,9}})(?:,|$)", cell) for cell in distinct)
    return np.asarray(np.take([float(each[1]) if each else np.nan for each in found], codes))


def gpus_of(table: Table, notes: list[str]) -> np.ndarray:
    """Takes each job's GPUs from the first field that shows any."""
    first, *others = [field for field in ALLOCATED if field in table.columns] or [REQUESTED]
    counts = _counts(table, first)
    for field in others:  # a site may keep GPUs out of AllocTRES
        further = _counts(table, field)
        counts = np.where(~(counts[:, :1] > 0) & (further[:, :1] != 0), further, counts)
    gpus, shared, sliced = counts.T
    for field in (first, *others) if np.isnan(gpus).any() else ():
        is_odd = np.isnan(gpus) & np.isnan(_counts(table, field)[:, 0])
        table.reject(is_odd, field, "must be a whole list of resources (sacct -P cuts none off)")
    if first == REQUESTED:
        notes.append("GPU counts are those requested: the file has no AllocTRES.")
    if count := int(shared.sum()):
        notes.append(
            f"{count:,} jobs share GPUs by shards or MPS, and get a whole one on each node."
        )
    if count := int(sliced.sum()):
        notes.append(f"{count:,} jobs ran on MIG slices, and each slice counts as a whole GPU.")
    return np.asarray(gpus)
