"""A page that plays replica 0 over time, for some policies side by side."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..sim.timeline import MAX_GPUS

_FRAMES = 240
_LISTED = 24  # of the waiting jobs, which are drawn one by one
_LOADS = ["nic_mean", "nic_max", "uplink_mean", "uplink_max"]


class History(NamedTuple):
    """The tables of one policy's replica 0, and the record of its run."""

    run: Mapping[str, Any]
    jobs: pd.DataFrame
    allocation: pd.DataFrame
    links: pd.DataFrame

    @staticmethod
    def of(policy: str, run: Mapping[str, Any], *tables: pd.DataFrame) -> "History":
        jobs, allocation, links = (table[table["policy"] == policy] for table in tables)
        return History(run, jobs[jobs["replica"] == 0], allocation, links)


class ReplayPage(str):
    """A whole HTML page, which a notebook shows as a player."""

    def _repr_html_(self) -> str:
        frame = f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self)}"'
        return f'{frame} title="ReplayPage" style="width: 100%; height: 30rem; border: 0"></iframe>'

    def __repr__(self) -> str:
        return "<a replay, which needs HTML to show>"


def _text_of(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def script_source() -> str:
    """Names the player's script by its hash, so that a page's security policy allows no other."""
    digest = hashlib.sha256(_text_of("replay.js").encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def player(histories: Mapping[str, History]) -> str:
    """Gives the HTML of a player. The users' text is only in its data, and is drawn as text."""
    end = max(float(history.jobs["end_time"].max()) for history in histories.values())
    times = (np.arange(_FRAMES) + 0.5) * end / _FRAMES
    panels = [{"label": label, **_panel(history, times)} for label, history in histories.items()]
    data = json.dumps({"times": times.round(1).tolist(), "panels": panels}, separators=(",", ":"))
    element = f'<div id="replay" data-replay="{html.escape(data)}"></div>'
    return f"{element}<script>{_text_of('replay.js')}</script>"


def page(histories: Mapping[str, History]) -> ReplayPage:
    policy = f"default-src 'none'; script-src {script_source()}"
    return ReplayPage(
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>ReplayPage</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">{player(histories)}</html>'
    )


def _panel(history: History, times: np.ndarray) -> dict[str, Any]:
    run, jobs, spells, links = history
    # Results of earlier releases lack the racks, so their GPUs are drawn as a single node.
    held_gpus = int(spells["gpu"].max()) + 1 if len(spells) else 1
    racks = run.get("racks") or [[held_gpus]]
    count = max(sum(map(sum, racks)), held_gpus)
    shared = spells["shared"].fillna(0).to_numpy() if "shared" in spells else np.zeros(len(spells))
    sees_all = run["workload"]["gpus"] <= MAX_GPUS
    submit, start, end, gpus = (
        jobs[key].to_numpy() for key in ("submit_time", "start_time", "end_time", "num_gpus")
    )
    loads = np.vstack([links[_LOADS].to_numpy().round(2), np.zeros(len(_LOADS))])
    gpu, job, begins, ends = (spells[key].to_numpy() for key in ("gpu", "job", "start", "end"))
    frames = []
    for time, row in zip(times, np.searchsorted(links["time"], times), strict=True):
        holders = np.full(count, -1)
        held = (begins <= time) & (time < ends)
        holders[gpu[held]] = job[held]
        present = np.flatnonzero((submit <= time) & (time < end))
        is_listed = sees_all & (gpus[present] >= 1)  # a small job is in no GPU's spell
        waiting = present[np.where(is_listed, ~np.isin(present, holders), start[present] > time)]
        firsts = np.flatnonzero(np.diff(holders, prepend=-2))
        frames.append(
            {
                "runs": np.c_[holders[firsts], np.diff(firsts, append=len(holders))].tolist(),
                "queue": [[int(own), gpus[own].item()] for own in waiting[:_LISTED]],
                "counts": [len(present) - len(waiting), len(waiting), int((end <= time).sum())],
                "loads": loads[row].tolist(),
            }
        )
        if len(rows := np.flatnonzero(held & (shared > 0))):
            frames[-1]["shared"] = [[int(gpu[at]), float(shared[at])] for at in rows]
    return {"racks": racks, "frames": frames}
