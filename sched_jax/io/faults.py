"""Reads a record of node faults: InfiniteHBD's JSON, or a table with a row for each fault."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from ..errors import InputError, check_number
from ..workload.jobs import MAX_SECONDS
from .formats.json_lists import is_json, objects
from .table import parse_table
from .text import read_text

MAX_FAULTS = 40_000
_MAX_BYTES = 64 * 2**20
_DAY = 86_400.0


def read_faults(path: Path) -> pd.DataFrame:
    """Gives a row for each fault, with its `node` as text and its `start` and `end` in seconds."""
    text = read_text(path, _MAX_BYTES)
    faults = _from_events(path, text) if is_json(text) else _from_table(path, text)
    if not 0 < len(faults) <= MAX_FAULTS:
        raise InputError(f"{path}: must hold 1 to {MAX_FAULTS:,} faults, not {len(faults):,}")
    return faults


def _from_table(path: Path, text: str) -> pd.DataFrame:
    table = parse_table(path, text, {"faults": ("node", "start", "end")})
    start, end = (table.numbers(key, high=MAX_SECONDS, clock=True) for key in ("start", "end"))
    table.reject(table.text("node") == "", "node", "must be given")
    table.reject(end < start, "end", "must not be before start")
    return pd.DataFrame({"node": table.text("node"), "start": start, "end": end})


def _from_events(path: Path, text: str) -> pd.DataFrame:
    """Pairs the events of each node. A fault that never ends lasts to the end of the record."""
    events = []
    for line, event in objects(path, text):
        where = f"{path}, line {line}"
        if not {"node_id", "event_time", "event_type"} <= event.keys():
            raise InputError(f"{where}: an event needs node_id, event_time and event_type")
        if event["event_type"] not in ("fault_start", "fault_end"):
            raise InputError(f"{where}: event_type must be fault_start or fault_end")
        days = check_number(f"{where}: event_time", event["event_time"], 0, MAX_SECONDS / _DAY)
        events.append(
            (_DAY * days, event["event_type"] == "fault_end", str(event["node_id"]), where)
        )
    faults, begun = [], defaultdict[str, list[float]](list)
    for time, is_end, node, where in sorted(events):
        if not is_end:
            begun[node].append(time)
        elif begun[node]:
            faults.append((node, begun[node].pop(0), time))
        else:
            raise InputError(f"{where}: a fault ends that has not begun")
    faults += [(node, start, max(events)[0]) for node in begun for start in begun[node]]
    return pd.DataFrame(faults, columns=["node", "start", "end"])
