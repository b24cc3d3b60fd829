"""Brings what earlier releases stored up to date. No other module knows their forms."""

from collections.abc import Mapping
from typing import Any

# Each knob that came after the first release, with the value that policies acted on until then.
_LATER_KNOBS = {
    "mapper": "heavy_edge",
    "by_arrival": False,
    "migrations": 0,
    "migration_cost": 60.0,
    "moves": 1,
    "measure_every": 1,
    "forgetting": 0.005,
    "objective": "max_min",
    "replan": 0.0,
}


def migrate_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys that the `run.json` of an earlier release lacks."""
    filled = dict(run)
    if isinstance(config := run.get("config"), dict):
        filled["config"] = config | {"trace": config.get("trace")}
    if isinstance(workload := run.get("workload"), dict):
        filled["workload"] = workload | {"offered_load": workload.get("offered_load")}
    return filled


def migrate_settings(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the settings that came after a run was stored. `defaults` has them by section."""
    filled = dict(stored)
    for key, own in stored.items():
        if key == "policies" and isinstance(own, dict):
            filled[key] = {label: _LATER_KNOBS | knobs for label, knobs in own.items()}
        elif isinstance(own, dict) and isinstance(defaults.get(key), dict):
            # Links were shared by the additive rule before there was a choice.
            filled[key] = (
                defaults[key] | ({"sharing": "additive"} if key == "physics" else {}) | own
            )
    return filled
