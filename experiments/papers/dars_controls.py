"""Finds the checkpoints of DARS that were trained as controls, and tabulates their results."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from sched_jax.errors import InputError
from sched_jax.learn.checkpoints import CHECKPOINT_FILE, read_weights
from sched_jax.registry import make_policy
from sched_jax.report import markdown
from sched_jax.report.stats import MEMBER, against
from sched_jax.report.table import change
from sched_jax.run.trainings import find_trainings
from sched_jax.sim.interface import Policy

from .experiment import Setup

_USUAL = {"steps": 4, "order": "queue", "topology": True}


def find_controls(folder: Path, scenario: str) -> dict[str, list[Policy]]:
    """Groups a scenario's networks by how they were trained, the usual way first."""
    found = {}
    for group in find_trainings(folder).values():
        header, _ = read_weights(group[0].path, "config")
        config, knobs = header["config"], _USUAL | header["knobs"]
        is_wanted = header["policy"] == "dars" and knobs["space"] == "allocation"
        if is_wanted and config["scenario"] == scenario:
            method, episodes = config["train"]["method"], config["train"]["episodes"]
            unusual = [f"`{k}={markdown.knob(knobs[k])}`" for k in _USUAL if knobs[k] != _USUAL[k]]
            label = ", ".join([f"`{method}`, {episodes:,} episodes", *unusual])
            found[method != "ppo", -episodes, len(unusual), label] = group
    if not found:
        raise InputError(f"controls={folder}: holds no {CHECKPOINT_FILE} for {scenario}")
    return {
        key[-1]: [make_policy("dars", scenario, checkpoint=own.path) for own in found[key]]
        for key in sorted(found)
    }


def controls_section(
    setup: Setup, scenario: str, rival: str, groups: Mapping[str, list[Policy]]
) -> list[str]:
    setup = setup.divided(4)
    rule, rows, first = setup.run(scenario, [rival])[rival], [], None
    for label, policies in groups.items():
        runs = [setup.run(scenario, {"dars": policy})["dars"] for policy in policies]
        pooled = pd.concat(run.assign(**{MEMBER: number}) for number, run in enumerate(runs))
        first = pooled if first is None else first
        by_seed = ", ".join(f"{against(rule, run)['change']:+.1%}" for run in runs)
        from_first = "" if first is pooled else change(against(first, pooled))
        rows.append([label, by_seed, change(against(rule, pooled)), from_first])
    return [
        "## Controls",
        f"Mean JCT against `{rival}`, on {setup.replicas} replicas. The intervals include the "
        "chance in training.",
        markdown.table(["training", "by seed", "mean", "against the first row"], rows, 2),
    ]
