"""Finds the checkpoints of DARS that were trained as controls, and tabulates their results."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sched_jax.errors import InputError
from sched_jax.learn.checkpoints import CHECKPOINT_FILE, read_weights
from sched_jax.registry import make_policy
from sched_jax.report import markdown
from sched_jax.report.stats import against
from sched_jax.report.table import change
from sched_jax.sim.interface import Policy

from .experiment import Setup


def find_controls(folder: Path, scenario: str) -> dict[str, list[Policy]]:
    """Groups a scenario's networks by how they were trained, the usual way first."""
    found: dict[tuple[Any, ...], dict[int, Path]] = defaultdict(dict)
    for path in sorted(folder.rglob(CHECKPOINT_FILE)):
        header, _ = read_weights(path, "config")
        config, knobs = header["config"], header["knobs"]
        is_wanted = header["policy"] == "dars" and knobs["space"] == "allocation"
        if is_wanted and config["scenario"] == scenario:
            method, episodes = config["train"]["method"], config["train"]["episodes"]
            parts = [
                f"`{method}`, {episodes:,} episodes",
                f"`steps={knobs['steps']}`",
                *([] if knobs["topology"] else ["`topology=false`"]),
            ]
            order = (method != "ppo", -episodes, not knobs["topology"])
            found[*order, -knobs["steps"], ", ".join(parts)][config["seed"]] = path
    if not found:
        raise InputError(f"controls={folder}: holds no {CHECKPOINT_FILE} for {scenario}")
    return {
        key[-1]: [make_policy("dars", scenario, checkpoint=own[seed]) for seed in sorted(own)]
        for key, own in sorted(found.items())
    }


def controls_section(setup: Setup, scenario: str, groups: Mapping[str, list[Policy]]) -> list[str]:
    rule, rows, first = setup.run(scenario, ["waterfill"])["waterfill"], [], None
    for label, policies in groups.items():
        runs = [setup.run(scenario, {"dars": policy})["dars"] for policy in policies]
        pooled = pd.concat(runs).groupby("replica", as_index=False).mean(numeric_only=True)
        first = pooled if first is None else first
        by_seed = ", ".join(f"{against(rule, run)['change']:+.1%}" for run in runs)
        from_first = "" if first is pooled else change(against(first, pooled))
        rows.append([label, by_seed, change(against(rule, pooled)), from_first])
    return [
        "## Controls",
        "Mean JCT against `waterfill`. Intervals are over replicas, for the mean of the seeds; "
        "they leave out the variation between seeds, which the second column shows.",
        markdown.table(["training", "by seed", "mean", "against the first row"], rows, 2),
    ]
