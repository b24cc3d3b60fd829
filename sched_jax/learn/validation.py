"""Compares a network with a teacher, on episodes that training never meets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ..errors import InputError
from ..sim.interface import Policy
from .episodes import Episodes, Totals, stacked
from .goals import costly_bytes
from .trainer import Trainer
from .unfinished import check_faults, validation_losses


def _costs(totals: Totals) -> Float[np.ndarray, "episodes 3"]:
    sent = costly_bytes(totals.cross_rack_bytes, totals.cross_node_bytes)
    return np.stack([totals.mean_jct, -totals.utility - 1e-6, sent + 1], axis=1)


def validator(
    trainer: Trainer, episodes: Episodes, teacher: Policy, count: int, seed: int
) -> Callable[[Any], dict[str, float]]:
    """Makes a function that compares some parameters with the teacher, on the same episodes.

    It gives the difference in loss, and the change in each metric where that is the goal.
    """
    plans, goal = dataclasses.replace(trainer, seed=seed).draw(jax.random.key(seed), count, 1)
    plans, window = plans.replace(load_factor=np.ones(count, np.float32)), trainer.sim.window
    theirs = episodes.run(plans.replace(policy=stacked(teacher, count)))
    if theirs.finished.mean() < 0.5:
        raise InputError(
            f"most episodes have more than train.window={window} jobs present at once, "
            f"even under {trainer.recipe.teacher}; raise it, or lower the load"
        )
    for_utility, weighted = np.asarray(goal.for_utility) > 0, np.asarray(goal.bandwidth_weight) > 0
    where = {
        "mean_jct": ~for_utility & (~weighted | weighted.all()),
        "utility": for_utility,
        "cross_rack_bytes": weighted,
    }
    # Each metric counts by its change from the teacher's mean, as it does in a report.
    weights = np.asarray(goal.weights()) / np.abs(_costs(theirs)[theirs.finished].mean(axis=0))

    def validate(params: Any) -> dict[str, float]:
        policies = trainer.goals.told(stacked(trainer.policy.replace(params=params), count), goal)
        ours: Totals = episodes.run(plans.replace(policy=policies))
        check_faults(ours)
        excess = (weights * (_costs(ours) - _costs(theirs))).sum(axis=1)
        row = {"loss": validation_losses(excess, ours)[theirs.finished].mean()}
        for metric, rows in where.items():
            rows = rows & ours.finished & theirs.finished
            if base := getattr(theirs, metric)[rows].sum():
                row[metric] = getattr(ours, metric)[rows].sum() / base - 1
        row["finished"] = ours.finished[theirs.finished].mean()
        return {key: round(float(value), 5) for key, value in row.items()}

    return validate
