"""Compares a network with a teacher, on episodes that training never meets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from ..errors import InputError
from .driver import Course, Driver
from .episodes import Totals, stacked
from .goals import costly_bytes
from .unfinished import check_faults, validation_losses

Validate = Callable[[Any], dict[str, float]]


def _costs(totals: Totals) -> Float[np.ndarray, "episodes 3"]:
    sent = costly_bytes(totals.cross_rack_bytes, totals.cross_node_bytes)
    return np.stack([totals.mean_jct, -totals.utility - 1e-6, sent + 1], axis=1)


def validator(driver: Driver, count: int, seed: int) -> Validate:
    """Makes a function that compares some parameters with the teachers, on the same episodes.

    It gives the difference in loss, and the change in each metric where that is the goal. With
    several courses these are means, and each course's change in mean JCT follows.
    """
    each = {course.name: _course_validator(course, count, seed) for course in driver.courses}

    def validate(params: Any) -> dict[str, float]:
        rows = pd.DataFrame([own(params) for own in each.values()], list(each), dtype=float)
        shares = pd.Series(driver.shares, rows.index)
        row = dict(rows.mul(shares, axis=0).sum(min_count=1) / (shares @ rows.notna()))
        row["loss"] = shares @ rows["loss"]  # which must show a NaN
        if len(each) > 1 and "mean_jct" in rows:
            row |= dict(rows["mean_jct"].dropna().add_prefix("mean_jct/"))
        return {str(key): round(float(value), 5) for key, value in row.items()}

    return validate


def _course_validator(course: Course, count: int, seed: int) -> Validate:
    trainer, episodes, teacher = course.trainer, course.episodes, course.teacher
    plans, goal = dataclasses.replace(trainer, seed=seed).draw(jax.random.key(seed), count, 1)
    plans, window = plans.replace(load_factor=np.ones(count, np.float32)), trainer.sim.window
    theirs = episodes.run(plans.replace(policy=stacked(teacher, count)))
    if theirs.finished.mean() < 0.5:
        raise InputError(
            f"most episodes{course.name and ' of '}{course.name} have more than "
            f"train.window={window} jobs present at once, even under "
            f"{trainer.recipe.teacher}; raise it, or lower the load"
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
        return row

    return validate
