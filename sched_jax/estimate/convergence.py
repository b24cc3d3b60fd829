"""Optimus's fit of a loss curve, in closed form over a grid of floors."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ..backend.rows import first_true, get_row
from ..workload.curves import Curve

MIN_POINTS = 4  # the initial loss and three epochs
# Floors to try, as shares of the lowest loss so far; denser near it, where late fits end up.
_FLOORS = (1 - np.geomspace(0.02, 1, 24)).astype(np.float32)


def fit_curve(losses: Float[Array, " epochs"], points: Int[Array, ""]) -> Curve:
    """Fits the first `points` losses, those of epochs 0, 1, ..., and ignores the rest.

    For a given floor, `1 / (loss - floor)` is linear in the epoch.
    """
    epoch = jnp.arange(len(losses), dtype=jnp.float32)[:, None]
    seen = epoch < points
    losses = jnp.where(seen, losses[:, None], 1)
    floor = jnp.where(seen, losses, jnp.inf).min() * _FLOORS
    height = losses - floor
    # Weighting by the fourth power turns errors of the reciprocal into errors of the loss.
    weight = jnp.where(seen, height**4, 0)

    def mean(values: Array) -> Array:
        return (weight * values).sum(axis=0) / weight.sum(axis=0)

    centred = epoch - mean(epoch)
    slope = jnp.maximum(mean(centred / height) / mean(centred**2), 1e-6)
    intercept = jnp.maximum(mean(1 / height) - slope * mean(epoch), 1e-6)
    curves = Curve(floor, 1 / intercept, slope / intercept)
    error = jnp.where(seen, (curves.loss(epoch) - losses) ** 2, 0).sum(axis=0)
    return get_row(curves, first_true(error == error.min()))
