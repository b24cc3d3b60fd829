"""Scores the episodes that a full window or a stall cut short, so that this never pays."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..errors import PolicyError
from ..sim.state import Fault
from .episodes import Totals

_PENALTY = 3.0  # in training, where losses are logarithms or multiples of a typical one
_CEILING = 10.0  # in validation, in multiples of the teacher's mean


def ranked_last(losses: Float[Any, "*groups rivals"], totals: Totals) -> Array:
    """Makes an unfinished episode lose to its rivals, and the more so the fewer jobs it ended."""
    finished, share = (jnp.reshape(x, losses.shape) for x in (totals.finished, totals.ended_share))
    worst = jnp.max(losses, axis=-1, keepdims=True, initial=-100, where=jnp.isfinite(losses))
    return jnp.where(finished, losses, worst + _PENALTY * (2 - share))


def validation_losses(excess: Float[np.ndarray, " episodes"], totals: Totals) -> np.ndarray:
    """Does the same on one scale for all validations, below whose ceiling finished ones stay."""
    knee = _CEILING / 2
    squeezed = np.where(excess > knee, _CEILING - knee**2 / np.maximum(excess, knee), excess)
    return np.where(totals.finished, squeezed, _CEILING * (2 - totals.ended_share))


def check_faults(totals: Totals) -> None:
    """Stops at an infeasible decision. A policy that only stalls can learn better."""
    for fault in set(np.asarray(totals.fault).tolist()) - {Fault.NONE, Fault.STALLED}:
        raise PolicyError(
            f"a training episode ended with the fault {Fault(fault).name.lower()}; "
            "every option that is allowed must give a feasible decision"
        )
