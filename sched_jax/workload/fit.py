"""Fits profiles to measured step times and step counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.optimize import least_squares

from ..cluster.spec import BYTES_PER_GIGABIT
from .profile import Profile

HELD_OUT_SHARE = 0.3
_FITTED = (
    "compute_fixed",
    "compute_per_sample",
    "gradient_bytes",
    "latency_per_gpu",
    "latency_per_node",
    "overlap",
)
_BOUNDS = np.log([[1e-9] * 5 + [1.0], [1e4, 1e4, 1e13, 1e2, 1e2, 10.0]])


def _log_errors(log_values: Array, rows: dict[str, Array]) -> Array:
    """Through the engine's own formula, so that the fit and the simulation cannot drift apart."""
    one = jnp.float32(1)
    unused = dict.fromkeys(["min_batch", "max_batch", "least_steps", "noise_scale"], one)
    fitted = dict(zip(_FITTED, jnp.exp(log_values), strict=True))
    profile = Profile(**fitted, **unused, max_local_batch=rows["local_batch"], gpu_speed=one)
    step = profile.step(rows["local_batch"] * rows["gpus"], rows["gpus"], rows["nodes"], one)
    return jnp.log(step.seconds(rows["bandwidth"]) / rows["step_time"])


def fit_step_times(
    measured: pd.DataFrame, *, inside_node_gbps: float, nic_gbps: float
) -> tuple[dict[str, float], float]:
    """Fits rows of `gpus`, `nodes`, `local_batch` and `step_time`.

    Returns the parameters from all rows, and the mean relative error on a random 30% of the rows
    of a fit to the others.
    """
    gbps = np.where(measured["nodes"] > 1, min(nic_gbps, inside_node_gbps), inside_node_gbps)
    measured = measured.assign(bandwidth=gbps * BYTES_PER_GIGABIT)
    rows = {key: jnp.asarray(measured[key].to_numpy(np.float32)) for key in measured}
    errors, jacobian = jax.jit(_log_errors), jax.jit(jax.jacfwd(_log_errors))
    fastest = measured["step_time"].min()
    per_sample = (measured["step_time"] / measured["local_batch"]).min()
    guess = [fastest / 2, per_sample / 2, fastest * gbps.min() * 5e7, fastest / 50, fastest / 50, 2]

    def fit(use: np.ndarray) -> Any:
        return least_squares(
            lambda x: np.asarray(errors(x.astype(np.float32), rows), np.float64)[use],
            np.clip(np.log(guess), *_BOUNDS),
            lambda x: np.asarray(jacobian(x.astype(np.float32), rows), np.float64)[use],
            bounds=tuple(_BOUNDS),
            loss="soft_l1",  # a few measurements are far off
            f_scale=0.1,
        ).x

    shuffled = np.random.default_rng(0).permutation(len(measured))
    held_out, seen = np.split(shuffled, [round(HELD_OUT_SHARE * len(measured))])
    missed = np.expm1(np.asarray(errors(fit(seen).astype(np.float32), rows))[held_out])
    values = np.exp(fit(shuffled)).tolist()
    return dict(zip(_FITTED, values, strict=True)), float(np.abs(missed).mean())


def fit_steps(batch: np.ndarray, steps: np.ndarray) -> tuple[dict[str, float], float]:
    """Fits `steps = least_steps * (1 + noise_scale / batch)`; also gives the worst error."""

    def log_errors(log_values: np.ndarray) -> Any:
        return log_values[0] + np.log1p(np.exp(log_values[1]) / batch) - np.log(steps)

    best = least_squares(log_errors, np.log([steps.min(), batch.max()]), bounds=(0, 25)).x
    values = dict(zip(["least_steps", "noise_scale"], np.exp(best).tolist(), strict=True))
    return values, float(np.abs(np.expm1(log_errors(best))).max())
