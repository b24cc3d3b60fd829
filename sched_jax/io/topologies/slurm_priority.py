"""The settings in `slurm.conf` that the policy `slurm` has knobs for."""

import re
from pathlib import Path
from typing import Any

from .slurm import statements

_WEIGHTS = {
    "priorityweightage": "weight_age",
    "priorityweightjobsize": "weight_job_size",
    "priorityweightfairshare": "weight_fairshare",
    "priorityweightqos": "weight_qos",
}
_TIMES = {"prioritymaxage": "max_age", "prioritydecayhalflife": "decay_half_life"}
_NOT_MODELLED = (
    "priorityweightpartition",
    "priorityweightassoc",
    "priorityweighttres",
    "preempttype",
)
_FOR_EVER = 1e12


def _seconds(text: str) -> float | None:
    """Reads Slurm's minutes, minutes:seconds, hours:minutes:seconds or days-hours[:minutes...]."""
    if not re.fullmatch(r"([0-9]{1,6}-)?[0-9]{1,9}(:[0-9]{1,2}){0,2}", text):
        return None
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400.0 * int(days or 0) + sum(p * unit for p, unit in zip(parts, units, strict=False))


def slurm_knobs(path: Path, text: str, notes: list[str]) -> dict[str, Any]:
    """Reads the knobs, and adds a note on each setting that bears on them but cannot be used."""
    words = (word for _, line in statements(path, text) for word in line)
    given = {
        key: value for key, _, value in (w.lower().replace('"', "").partition("=") for w in words)
    }
    knobs: dict[str, Any] = {}
    if "builtin" in given.get("schedulertype", ""):
        knobs["backfill"] = False
    if window := re.search(r"bf_window=([0-9]{1,6})\b", given.get("schedulerparameters", "")):
        knobs["bf_window"] = 60.0 * int(window[1])
    unused = [key for key in _NOT_MODELLED if not re.fullmatch("0*|.*none", given.get(key, ""))]
    if "basic" not in given.get("prioritytype", ""):
        if given.get("priorityfavorsmall") in ("yes", "true", "1"):
            knobs["favor_small"] = True
        for key in sorted(given.keys() & {*_WEIGHTS, *_TIMES}):
            if key in _WEIGHTS and re.fullmatch("[0-9]{1,9}", given[key]):
                knobs[_WEIGHTS[key]] = float(given[key])
            elif key in _TIMES and (seconds := _seconds(given[key])) is not None:
                knobs[_TIMES[key]] = seconds or _FOR_EVER  # Slurm's 0 means no decay
            else:
                unused.append(key)
    if unused:
        notes.append(f"The policy slurm leaves out these of {path.name}: {', '.join(unused)}.")
    return knobs
