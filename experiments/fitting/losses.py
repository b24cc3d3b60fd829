"""How well the online fit of a loss curve does on real training logs."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sched_jax.backend.compiler import guarded_jit
from sched_jax.errors import InputError
from sched_jax.estimate.convergence import fit_curve
from sched_jax.io.text import read_text
from sched_jax.workload.curves import MAX_EPOCHS, THRESHOLD

_SEEN_SHARES = (0.25, 0.5, 0.75, 1.0)
_fit_curve = guarded_jit(fit_curve)


def read_losses(path: Path) -> Float[np.ndarray, " epochs"]:
    """Reads a training log, and gives each epoch's loss as a share of the first's."""
    steps = np.array(re.findall(r"trl:([\d.]+)", read_text(path)), float)
    if len(steps) < MAX_EPOCHS:
        raise InputError(f"{path}: too few training losses (trl:VALUE)")
    losses = np.array([part.mean() for part in np.array_split(steps, MAX_EPOCHS)])
    return np.asarray(losses / losses[0])


def convergence_errors(path: Path) -> dict[str, dict[str, float]]:
    """Gives the fit's errors on a log, by the share of the way to convergence that it has seen.

    The run is cut into equal epochs. It has converged at the first whose loss falls by less than
    the scenarios' threshold. `epochs` is the signed relative error of the prediction of that
    epoch, and `loss` the mean relative error of the predicted losses to the end of the run.
    """
    losses = read_losses(path)
    converged = int(np.argmax(-np.diff(losses) < THRESHOLD)) + 1
    errors = {}
    for share in _SEEN_SHARES:
        points = max(round(share * converged), 3) + 1
        curve = _fit_curve(jnp.asarray(losses, jnp.float32), jnp.int32(points))
        missed = np.asarray(curve.loss(jnp.arange(MAX_EPOCHS)))[points:] / losses[points:] - 1
        errors[f"{share:.0%}"] = {
            "epochs": round(float(curve.epochs) / converged - 1, 3),
            "loss": round(float(np.abs(missed).mean()), 3),
        }
    return errors
